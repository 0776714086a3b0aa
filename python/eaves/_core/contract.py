"""What torch's `scaled_dot_product_attention` accepts, and what that means in `attention`'s options.

The native fast path remembers the answers, so they must depend on nothing but the arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

# An array's dtype, its rank, and its heads: the size of axis -3, or 1.
Form: TypeAlias = tuple[str, int, int]


class Translation(NamedTuple):
    """A call in `attention`'s terms.

    Attributes:
        options: Those that the flags stand for.
        mask_option: The option that takes `attn_mask`.
        query_heads: The number of heads to which the query must first be broadcast, if any.
    """

    options: dict[str, Any]
    mask_option: str
    query_heads: int | None


def translate(
    forms: Sequence[Form], mask_dtype: str | None, is_causal: bool, enable_gqa: bool
) -> Translation:
    """Checks a call on query, key and value of these forms. Other sizes are left to `attention`."""
    (dtype, k_dtype, v_dtype), ranks, heads = zip(*forms, strict=True)
    if not dtype == k_dtype == v_dtype:
        raise TypeError(f"query, key and value must share a dtype, but got {dtype}, {k_dtype} and {v_dtype}")
    for name, rank in zip(("query", "key", "value"), ranks, strict=True):
        if rank < 2:
            raise ValueError(f"{name} has shape of rank {rank}; it must have at least 2 axes")
    if is_causal and mask_dtype is not None:
        raise ValueError("attn_mask must be None when is_causal is True")
    return Translation(
        {"causal": True, "q_offset": 0} if is_causal else {},
        "mask" if mask_dtype is None else _mask_option(mask_dtype, dtype),
        None if enable_gqa else _query_heads(heads),
    )


def _mask_option(dtype: str, query_dtype: str) -> str:
    if dtype not in ("bool", "f32", query_dtype):
        raise TypeError(f"attn_mask is {dtype}; it must be bool, f32 or query's dtype, {query_dtype}")
    return "mask" if dtype == "bool" else "bias"


def _query_heads(counts: Sequence[int]) -> int | None:
    """Without enable_gqa the heads are a batch axis like any other, so even query's may broadcast."""
    stepped = [count for count in counts if count != 1]
    if any(count != stepped[0] for count in stepped):
        raise ValueError(
            f"query, key and value have {counts[0]}, {counts[1]} and {counts[2]} heads; "
            "without enable_gqa they must be equal or 1"
        )
    return stepped[0] if stepped and counts[0] == 1 else None
