"""Block formats as torch operators. They take the bytes and the format's name, and have no derivative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eaves import _native
from eaves._core.blocks import Quantized, quantized_shape
from eaves._torch import operators
from eaves._torch.context import is_traced


def quantize(x: Any, format: str) -> Any:
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"x requires a gradient, but {format} has none; detach it or use torch.no_grad()")
    quantized_shape(x.shape, format)  # A tracer would wrap the error in its own.
    return (_quantize_operator if is_traced(x) else _quantize)(x, format)


def dequantize(data: Tensor, format: str) -> Any:
    return (_dequantize_operator if is_traced(data) else _dequantize)(data, format)


def _new_blocks(x: Tensor, format: str) -> Tensor:
    return x.new_empty(quantized_shape(x.shape, format), dtype=torch.uint8)


def _quantize(x: Tensor, format: str) -> Tensor:
    _native.describe("x", x)  # Refuses a tensor that `new_empty` would fail on with no word of why.
    data = _new_blocks(x, format)
    _native.convert(x, Quantized(data, format))
    return data


def _new_numbers(data: Tensor, format: str) -> Tensor:
    return data.new_empty(Quantized(data, format).shape, dtype=torch.float32)


def _dequantize(data: Tensor, format: str) -> Tensor:
    numbers = _new_numbers(data, format)
    _native.convert(Quantized(data, format), numbers)
    return numbers


def _with_blocks(formats: Sequence[str | None], operands: Sequence[Any]) -> list[Any]:
    q, k, v, *options = operands
    stored = [
        x if format is None else Quantized(x, format) for x, format in zip((k, v), formats, strict=True)
    ]
    return [q, *stored, *options]


def _forward(k_format: str | None, v_format: str | None, *operands: Any) -> Any:
    return operators.forward(*_with_blocks((k_format, v_format), operands))


def _fake_forward(k_format: str | None, v_format: str | None, *operands: Any) -> Any:
    return operators.fake_forward(*_with_blocks((k_format, v_format), operands))


_quantize_operator = torch.library.custom_op("eaves::quantize", _quantize, mutates_args=())
_quantize_operator.register_fake(_new_blocks)
_dequantize_operator = torch.library.custom_op("eaves::dequantize", _dequantize, mutates_args=())
_dequantize_operator.register_fake(_new_numbers)
attention = torch.library.custom_op(
    "eaves::block_attention",
    _forward,
    mutates_args=(),
    schema=f"(str? k_format, str? v_format, {operators.SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
attention.register_fake(_fake_forward)
