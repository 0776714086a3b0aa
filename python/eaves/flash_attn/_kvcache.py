"""flash-attn's decoding step, which appends to the caller's cache and attends to it."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from eaves._torch import ragged
from eaves._torch.checks import require
from eaves._torch.ragged import PAGED, check_axes, integers
from eaves.flash_attn._conventions import (
    BATCHED,
    batched_lse,
    fit_window,
    has_window,
    translate,
    without_gradient,
)
from eaves.flash_attn._rotary import rotate


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches in place, and attends to those. There are no gradients.

    The arguments not listed are those of `flash_attn_func`.

    Args:
        q: `[B, L, H, E]`.
        k_cache: `[rows, capacity, Hkv, E]`, or `[pages, page_size, Hkv, E]` with a `block_table`.
        v_cache: Likewise.
        k: `[B, n, Hkv, E]`, to be written from index `cache_seqlens` on.
        v: Likewise.
        rotary_cos: `[positions, rotary_dim / 2]`. k is rotated from position `cache_seqlens` on. So is q if
            the call is causal or has a window shorter than the capacity; otherwise every query is at that
            one position.
        rotary_sin: Likewise.
        cache_seqlens: An int or `[B]`: where each item's keys end before the call; by default the capacity.
            It is not advanced.
        cache_batch_idx: `[B]`: each item's row of the caches.
        cache_leftpad: `[B]`: where each item's keys begin.
        block_table: `[B, pages]`: each item's pages.
        rotary_interleaved: Whether a pair is two neighbours, or one channel from each half.
        num_splits: Has no effect.
        return_softmax_lse: Also return lse, `[B, H, L]`.

    Returns:
        `[B, L, H, Ev]`, or `(out, lse)`.

    Raises:
        ValueError, TypeError: An argument is wrong. The caches are as they were.
    """
    check_axes(BATCHED, q=q)
    check_axes(BATCHED if block_table is None else PAGED, k_cache=k_cache, v_cache=v_cache)
    if k_cache.shape[:3] != v_cache.shape[:3]:
        shapes = f"{list(k_cache.shape)} and {list(v_cache.shape)}"
        raise ValueError(f"k_cache and v_cache have shapes {shapes}; only their widths may differ")
    batch, page_size = q.shape[0], k_cache.shape[1]
    options = translate(batch, q.shape[2], softmax_scale, causal, window_size, softcap, alibi_slopes)
    table = _page_table(batch, k_cache.shape[0], cache_batch_idx, block_table)
    capacity = table.shape[1] * page_size
    added = _count_new(batch, k, v, k_cache, v_cache)
    if k is not None and cache_seqlens is None:
        raise ValueError("cache_seqlens must be given with k and v, to say where they go")
    rotary = rotary_cos is not None or rotary_sin is not None
    if rotary and k is None:
        raise ValueError("rotary_cos and rotary_sin need k and v")

    lengths = _lengths(batch, capacity if cache_seqlens is None else cache_seqlens)
    fits = (lengths >= 0) & (lengths <= capacity - added)
    require(fits, "cache_seqlens must not be negative, and with the new keys must fit in the cache")
    fit_window(options, capacity)
    options["page_table"] = table
    options["kv_lens"] = visible = lengths + added
    if cache_leftpad is not None:
        first = integers("cache_leftpad", cache_leftpad, ("batch",), batch)
        require((first >= 0) & (first <= lengths), "cache_leftpad must be from 0 to cache_seqlens")
        options["mask"] = torch.arange(capacity, device="cpu") >= first[:, None, None, None]
        visible = visible - first

    inputs = q, k_cache, v_cache, k, v
    with torch.no_grad():
        if k is None or v is None:
            out, lse = ragged.attend_batch(q, k_cache, v_cache, **options)
        else:
            positions = _following(lengths, added)
            if rotary:
                in_order = causal or has_window(options)
                q_positions = _following(lengths, q.shape[1] if in_order else 1)
                q = rotate(q, rotary_cos, rotary_sin, q_positions, rotary_interleaved)
                k = rotate(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
            pages = table.gather(1, positions // page_size)
            require(
                (pages >= 0) & (pages < k_cache.shape[0]), "block_table must name a page for each new key"
            )
            out, lse = _append_and_attend(q, k_cache, v_cache, k, v, (pages, positions % page_size), options)
    out = without_gradient(out.contiguous(), "flash_attn_with_kvcache", *inputs)
    return (out, batched_lse(lse, options, visible[:, None, None])) if return_softmax_lse else out


def _page_table(batch: int, rows: int, cache_batch_idx: Tensor | None, block_table: Tensor | None) -> Tensor:
    """A cache without pages is a pool with one page for each item, so choosing its rows copies nothing."""
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx must be None with a block_table")
        return integers("block_table", block_table, ("batch", "pages"), batch)
    if cache_batch_idx is None:
        if rows < batch:
            raise ValueError(f"k_cache has {rows} rows, but q has a batch of {batch}")
        return torch.arange(batch, device="cpu")[:, None]
    chosen = integers("cache_batch_idx", cache_batch_idx, ("batch",), batch)
    require((chosen >= 0) & (chosen < rows), "cache_batch_idx must name rows of the cache")
    return chosen[:, None]


def _count_new(batch: int, k: Any, v: Any, k_cache: Tensor, v_cache: Tensor) -> int:
    if k is None and v is None:
        return 0
    check_axes(BATCHED, k=k, v=v)
    count: int = k.shape[1]
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        shape = [batch, count, *cache.shape[2:]]
        if list(new.shape) != shape:
            raise ValueError(f"{name} has shape {list(new.shape)}; it must be {shape}")
        if new.dtype != cache.dtype:
            raise TypeError(f"{name} is {new.dtype}; it must be {name}_cache's dtype, {cache.dtype}")
    return count


def _lengths(batch: int, cache_seqlens: Any) -> Tensor:
    if isinstance(cache_seqlens, (int, Integral, torch.SymInt)):
        return torch.full((batch,), cache_seqlens, dtype=torch.int64, device="cpu")  # type: ignore[arg-type]
    return integers("cache_seqlens", cache_seqlens, ("batch",), batch)


def _following(lengths: Tensor, count: int) -> Tensor:
    return lengths[:, None] + torch.arange(count, device="cpu")


def _append_and_attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: tuple[Tensor, Tensor],
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """Puts the old contents back if the kernel refuses an option, lacks memory or is interrupted."""
    old_k, old_v = k_cache[slots], v_cache[slots]
    try:
        k_cache[slots], v_cache[slots] = k, v
        return ragged.attend_batch(q, k_cache, v_cache, **options)
    except BaseException:
        k_cache[slots], v_cache[slots] = old_k, old_v
        raise
