"""Keys and values in ggml's block formats."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from eaves import _native
from eaves._core import torch_layer
from eaves._core.arrays import BLOCK, BLOCK_BYTES, Array, as_kind_of, format_name, is_compiling, is_tensor
from eaves._core.pickles import Versioned


class Quantized(Versioned):
    """An array of numbers in a block format, which `attention` takes as k or v. Nothing is copied.

    Args:
        data: A uint8 array `[..., width / 32 * bytes]`, byte for byte as ggml stores such rows.
        format: ggml's name for it, such as `"q8_0"`, in which 32 numbers take 34 bytes.
    """

    def __init__(self, data: Array, format: str) -> None:
        self._data: Any = data
        self._format = format_name(format)
        shape, size = _byte_shape(data), BLOCK_BYTES[self._format]
        if not shape or shape[-1] % size:
            raise ValueError(
                f"data has shape {list(shape)}, but a row of {self._format} takes a multiple of {size} bytes"
            )

    @property
    def data(self) -> Any:
        """The array of bytes that was given."""
        return self._data

    @property
    def format(self) -> str:
        """The name of the block format, in lower case."""
        return self._format

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the numbers."""
        shape = _byte_shape(self._data)
        return (*shape[:-1], shape[-1] // BLOCK_BYTES[self._format] * BLOCK)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of `data`."""
        return math.prod(_byte_shape(self._data))

    def dequantize(self) -> Any:
        """The exact values, as an f32 array of `data`'s kind."""
        if is_tensor(self._data):
            return torch_layer.load().dequantize(self._data, self._format)
        values = np.empty(self.shape, np.float32)
        _native.convert(self, values)
        return _of_kind(self._data, values)

    def __repr__(self) -> str:
        return f"Quantized(shape={self.shape}, format={self._format!r})"


def quantize(x: Array, format: str) -> Quantized:
    """Rounds `x` to a block format as ggml does. Its last axis must be a multiple of 32 wide.

    The result's `data` is a new array of `x`'s kind. There is no gradient. A finite number that is too
    large for a block's f16 scale is a `ValueError`.
    """
    format = format_name(format)
    if is_tensor(x):
        return Quantized(torch_layer.load().quantize(x, format), format)
    data = np.empty(quantized_shape(_native.describe("x", x)[0], format), np.uint8)
    _native.convert(x, Quantized(data, format))
    return Quantized(_of_kind(x, data), format)


def quantized_shape(shape: Any, format: str) -> list[int]:
    """The shape of the bytes that hold numbers of this shape."""
    if not shape or shape[-1] % BLOCK:
        raise ValueError(
            f"x has shape {list(shape)}, but {format} needs a width that is a multiple of {BLOCK}"
        )
    return [*shape[:-1], shape[-1] // BLOCK * BLOCK_BYTES[format]]


def _of_kind(model: Array, result: Any) -> Any:
    return result if isinstance(model, np.ndarray) else as_kind_of(model, result)


def _byte_shape(data: Any) -> tuple[int, ...]:
    if is_tensor(data):  # It may be fake, and have no memory for the native module to find.
        if str(data.dtype) != "torch.uint8":
            raise TypeError(
                f"data is {data.dtype}, but must be uint8; eaves.quantize makes blocks of numbers"
            )
    elif not is_compiling():
        if not hasattr(data, "__dlpack__"):
            raise TypeError(f"data must be a uint8 tensor or array, but got {type(data).__name__}")
        return tuple(_native.byte_shape(data))
    return tuple(data.shape)
