"""flash-attn's functions for batches and for packed sequences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from eaves._core.attention import drops_weights
from eaves._torch import ragged
from eaves._torch.checks import require
from eaves._torch.context import is_traced
from eaves._torch.ragged import PACKED, PAGED, check_axes
from eaves.flash_attn._conventions import (
    BATCHED,
    batched_lse,
    fit_window,
    has_window,
    packed_lse,
    translate,
    without_gradient,
)

_ANY_LENGTH = 1 << 32


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a batch, with the last query lined up with the last key.

    Args:
        q: `[B, L, H, E]`.
        k: `[B, S, Hkv, E]`, where Hkv divides H.
        v: `[B, S, Hkv, Ev]`.
        dropout_p: The probability of dropping a weight.
        softmax_scale: The factor on the scores; by default `1 / sqrt(E)`.
        causal: Query `i` sees the keys up to `i + S - L`.
        window_size: Inclusive distances `(left, right)` from that key. -1, or at least S, leaves a side open.
        softcap: If positive, replaces a scaled score by `softcap * tanh(score / softcap)`.
        alibi_slopes: `[H]` or `[B, H]`. They get no gradient.
        deterministic: Has no effect, since results always are.
        return_attn_probs: Also return lse, `[B, H, L]`, and an empty tensor in place of the weights.
            flash-attn fills that only under dropout, which is an error here.

    Returns:
        `[B, L, H, Ev]`, or `(out, lse, empty)`. A row that sees no key is zero, and its lse is +inf.
    """
    check_axes(BATCHED, q=q, k=k, v=v)
    if not q.shape[0] == k.shape[0] == v.shape[0]:
        raise ValueError(f"q, k and v must share a batch size, but got {len(q)}, {len(k)} and {len(v)}")
    _refuse_weights(dropout_p, return_attn_probs)
    options = translate(q.shape[0], q.shape[2], softmax_scale, causal, window_size, softcap, alibi_slopes)
    if _needs_fitting(options, return_attn_probs, lambda: q.shape[1] > k.shape[1]):
        fit_window(options, k.shape[1])
    out, lse = ragged.attend_batch(q, k, v, dropout_p=dropout_p, **options)
    return _results(out, batched_lse(lse, options, k.shape[1]) if return_attn_probs else None)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v stacked as `[B, S, 2, Hkv, E]`."""
    k, v = _unstack("kv", kv, BATCHED)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with q, k and v stacked as `[B, L, 3, H, E]`."""
    q, k, v = _unstack("qkv", qkv, BATCHED)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over sequences packed as `[tokens, H, width]`, with lse as `[H, tokens]`.

    Sequence `i` owns the tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`. `max_seqlen_k` takes the
    place of S for the window, and `max_seqlen_q` is not read.

    With a `block_table`, `[B, pages]`, k and v are `[pages, page_size, Hkv, width]`, `cu_seqlens_k` gives
    only the lengths, and there are no gradients.
    """
    check_axes(PACKED, q=q)
    check_axes(PACKED if block_table is None else PAGED, k=k, v=v)
    cu_q = ragged.boundaries("cu_seqlens_q", cu_seqlens_q)
    batch = cu_q.shape[0] - 1
    cu_k = ragged.boundaries("cu_seqlens_k", cu_seqlens_k, batch)
    _refuse_weights(dropout_p, return_attn_probs)
    options = translate(batch, q.shape[1], softmax_scale, causal, window_size, softcap, alibi_slopes)
    if _needs_fitting(options, return_attn_probs, lambda: cu_seqlens_q is not cu_seqlens_k):
        fit_window(options, _most_keys(max_seqlen_k, cu_k))
    if block_table is None:
        out, lse = ragged.attend_packed(q, k, v, cu_q, cu_k, dropout_p=dropout_p, **options)
    else:
        if drops_weights({"dropout_p": dropout_p}):
            raise ValueError("dropout_p must be 0 with a block_table, which is for inference")
        table = ragged.integers("block_table", block_table, ("batch", "pages"), batch)
        ragged.check_boundaries("keys", cu_k, None)
        out, lse = ragged.attend_paged(q, k, v, cu_q, cu_k.diff(), table, **options)
        out = without_gradient(out, "a call with a block_table", q, k, v)
    return _results(out, packed_lse(lse, options, cu_q, cu_k) if return_attn_probs else None)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with k and v stacked as `[tokens, 2, Hkv, E]`."""
    k, v = _unstack("kv", kv, PACKED)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, return_attn_probs
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with q, k and v stacked as `[tokens, 3, H, E]`."""
    q, k, v = _unstack("qkv", qkv, PACKED)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, return_attn_probs
    )


def _unstack(name: str, stacked: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """One view for each letter of the name."""
    check_axes((*axes[:-2], str(len(name)), *axes[-2:]), **{name: stacked})
    if stacked.shape[-3] != len(name):
        raise ValueError(f"{name} has shape {list(stacked.shape)}; its axis -3 must have size {len(name)}")
    return stacked.unbind(-3)


def _refuse_weights(dropout_p: float, return_attn_probs: bool) -> None:
    if return_attn_probs and drops_weights({"dropout_p": dropout_p}):
        raise ValueError("eaves cannot honour return_attn_probs with dropout, as it never forms the weights")


def _needs_fitting(options: dict[str, Any], returns_lse: bool, may_lack_keys: Callable[[], bool]) -> bool:
    """Whether `fit_window` can change a result. It would tie a traced graph to its lengths."""
    if returns_lse and options["alibi_slopes"] is not None:
        return has_window(options)
    return has_window(options) and not options["causal"] and may_lack_keys()


def _most_keys(stated: Any, cu_k: Tensor) -> int:
    """`max_seqlen_k`, where that is no less than the truth."""
    if not is_traced(cu_k):
        return max(int(stated or 0), int(cu_k.diff().max()))
    most: Any = stated if isinstance(stated, (int, torch.SymInt)) and stated > 0 else _ANY_LENGTH
    require(cu_k.diff() <= most, "max_seqlen_k must be at least the length of each sequence's keys")
    return most  # type: ignore[no-any-return]


def _results(out: Tensor, lse: Tensor | None) -> Any:
    out = out.contiguous()
    return out if lse is None else (out, lse, out.new_empty(0))
