"""torch's `scaled_dot_product_attention`, with its contract translated into `attention`'s options."""

from __future__ import annotations

import re
import sys
from typing import Any, TypeVar

import numpy as np

from eaves import _native
from eaves._core import contract, torch_layer
from eaves._core.arrays import SHORT_NAMES, Array, as_numpy, is_compiling, is_tensor
from eaves._core.attention import run

ArrayT = TypeVar("ArrayT", bound=Array)

_TORCH_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask", "bias": "attn_mask"}


class DropInValueError(ValueError, RuntimeError):
    """A wrong shape or value. torch's callers expect a RuntimeError."""


class DropInTypeError(TypeError, RuntimeError):
    """A wrong type. torch's callers expect a RuntimeError."""


def scaled_dot_product_attention(
    query: ArrayT,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> ArrayT:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention` on the CPU.

    Args:
        query: `[..., L, E]`. The leading axes of query, key and value broadcast.
        key: `[..., S, E]`, in query's dtype.
        value: `[..., S, Ev]`, in query's dtype.
        attn_mask: Bool (True attends), a float to add, or one of torch's `CausalBias` objects.
        dropout_p: The probability of dropping a weight.
        is_causal: Query `i` sees keys 0 to `i`. It excludes `attn_mask`.
        scale: The factor on the scores; by default `1 / sqrt(E)`.
        enable_gqa: Lets key and value have fewer heads (axis -3) than query.

    Returns:
        `[..., L, Ev]`, with query's dtype and axis order in memory.

    Raises:
        ValueError, TypeError: An argument is wrong. Either is also a RuntimeError.
    """
    out: ArrayT | None = None
    if not is_compiling():
        out = _native.drop_in(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if out is None:
        options = {"dropout_p": dropout_p, "scale": scale}
        out = attend(query, key, value, attn_mask, is_causal, enable_gqa, options)
    return out


def attend(q: Any, k: Any, v: Any, mask: Any, causal: bool, grouped: bool, options: dict[str, Any]) -> Any:
    """The drop-in without its fast path. It completes `options`, with the seed if it draws one."""
    try:
        return run(*_translate(q, k, v, mask, causal, grouped, options), options)
    except ValueError as error:
        raise DropInValueError(_in_torch_names(error)) from None
    except TypeError as error:
        raise DropInTypeError(_in_torch_names(error)) from None


def _in_torch_names(error: Exception) -> str:
    return re.sub(r"\b(q|k|v|mask|bias)\b", lambda word: _TORCH_NAMES[word[0]], str(error))


def _translate(
    q: Any, k: Any, v: Any, mask: Any, causal: bool, grouped: bool, options: dict[str, Any]
) -> tuple[Any, Any, Any]:
    for name, flag in (("is_causal", causal), ("enable_gqa", grouped)):
        if not isinstance(flag, (bool, np.bool_)):
            raise TypeError(f"{name} must be a bool, but got {type(flag).__name__}")
    # A `CausalBias` stands for a bool mask, which is never built.
    structured = _is_causal_bias(mask)
    if is_tensor(q):
        autocast = torch_layer.load().autocast
        q, k, v = autocast(q, k, v)
        if is_tensor(mask) and not structured and _dtype_of_mask(mask) != "f32":
            (mask,) = autocast(mask)

    described = [_describe("query", q), _describe("key", k), _describe("value", v)]
    forms = [(dtype, len(shape), shape[-3] if len(shape) > 2 else 1) for shape, dtype in described]
    mask_dtype = None if mask is None else "bool" if structured else _dtype_of_mask(mask)
    flags, mask_option, heads = contract.translate(forms, mask_dtype, causal, grouped)

    (q_shape, _), (k_shape, _), _ = described
    options.update(flags)
    if structured:
        options.update(causal=True, q_offset=_causal_offset(mask, q_shape[-2], k_shape[-2]))
    elif mask is not None:
        options[mask_option] = mask
    if heads is not None:
        shape = [*q_shape[:-3], heads, *q_shape[-2:]]
        q = q.expand(shape) if is_tensor(q) else np.broadcast_to(as_numpy(q), shape)
    return q, k, v


def _describe(name: str, array: Any) -> tuple[list[int], str]:
    if not is_tensor(array):
        return _native.describe(name, array)
    if array.is_nested:
        raise TypeError(f"{name} is a nested tensor; it must be dense (see eaves.attention_varlen)")
    dtype = str(array.dtype).removeprefix("torch.")
    return list(array.shape), SHORT_NAMES.get(dtype, dtype)


def _dtype_of_mask(mask: Any) -> str:
    _, dtype = _describe("attn_mask", mask)
    return dtype


def _is_causal_bias(mask: object) -> bool:
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _causal_offset(bias: Any, queries: int, keys: int) -> int:
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return 0
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} x {bias.seq_len_kv}; it must be {queries} x {keys}"
        )
    return keys - queries
