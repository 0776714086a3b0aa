"""torch's `scaled_dot_product_attention`, with its contract translated into `attention`'s options."""

from __future__ import annotations

import re
import sys
from typing import Any, TypeVar

import numpy as np

from . import _native
from ._arrays import SHORT_NAMES, Array, as_numpy, is_compiling, is_tensor
from ._attention import run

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
    if out is not None:
        return out
    try:
        options = {"dropout_p": dropout_p, "scale": scale}
        result: ArrayT = _translate(query, key, value, attn_mask, is_causal, enable_gqa, options)
    except ValueError as error:
        raise DropInValueError(_in_torch_names(error)) from None
    except TypeError as error:
        raise DropInTypeError(_in_torch_names(error)) from None
    return result


def _in_torch_names(error: Exception) -> str:
    return re.sub(r"\b(q|k|v|mask|bias)\b", lambda word: _TORCH_NAMES[word[0]], str(error))


def _translate(
    q: Any, k: Any, v: Any, mask: Any, causal: bool, grouped: bool, options: dict[str, Any]
) -> Any:
    for name, flag in (("is_causal", causal), ("enable_gqa", grouped)):
        if not isinstance(flag, (bool, np.bool_)):
            raise TypeError(f"{name} must be a bool, but got {type(flag).__name__}")
    if causal and mask is not None:
        raise ValueError("attn_mask must be None when is_causal is True")
    if is_tensor(q):
        from . import _dispatch

        q, k, v = _dispatch.autocast(q, k, v)

    q_shape, dtype = _describe("query", q)
    k_shape, k_dtype = _describe("key", k)
    v_shape, v_dtype = _describe("value", v)
    if not dtype == k_dtype == v_dtype:
        raise TypeError(f"query, key and value must share a dtype, but got {dtype}, {k_dtype} and {v_dtype}")
    for name, shape in (("query", q_shape), ("key", k_shape), ("value", v_shape)):
        if len(shape) < 2:
            raise ValueError(f"{name} has shape {shape}; it must have at least 2 axes")

    if causal:
        options.update(causal=True, q_offset=0)
    elif _is_causal_bias(mask):
        options.update(causal=True, q_offset=_causal_offset(mask, q_shape[-2], k_shape[-2]))
    elif mask is not None:
        options.update(_mask_option(mask, dtype))
    if not grouped:
        q = _broadcast_heads(q, q_shape, k_shape, v_shape)
    return run(q, k, v, options)


def _describe(name: str, array: Any) -> tuple[list[int], str]:
    if not is_tensor(array):
        return _native.describe(name, array)
    if array.is_nested:
        raise TypeError(f"{name} is a nested tensor; it must be dense (see eaves.attention_varlen)")
    dtype = str(array.dtype).removeprefix("torch.")
    return list(array.shape), SHORT_NAMES.get(dtype, dtype)


def _mask_option(mask: Any, query_dtype: str) -> dict[str, Any]:
    dtype = _describe("attn_mask", mask)[1]
    if dtype == "bool":
        return {"mask": mask}
    if dtype not in ("f32", query_dtype) and is_tensor(mask):
        from . import _dispatch

        (mask,) = _dispatch.autocast(mask)
        dtype = _describe("attn_mask", mask)[1]
    if dtype not in ("f32", query_dtype):
        raise TypeError(f"attn_mask is {dtype}; it must be bool, f32 or query's dtype, {query_dtype}")
    return {"bias": mask}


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


def _broadcast_heads(q: Any, q_shape: list[int], k_shape: list[int], v_shape: list[int]) -> Any:
    """Without enable_gqa the heads are a batch axis like any other, so even query's may broadcast."""
    counts = [shape[-3] if len(shape) > 2 else 1 for shape in (q_shape, k_shape, v_shape)]
    stepped = [count for count in counts if count != 1]
    if any(count != stepped[0] for count in stepped):
        raise ValueError(
            f"query, key and value have {counts[0]}, {counts[1]} and {counts[2]} heads; "
            "without enable_gqa they must be equal or 1"
        )
    if counts[0] != 1 or not stepped:
        return q
    shape = [*q_shape[:-3], stepped[0], *q_shape[-2:]]
    return q.expand(shape) if is_tensor(q) else np.broadcast_to(as_numpy(q), shape)
