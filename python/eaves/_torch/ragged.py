"""Sequences of unequal lengths as GPU kernels take them, which `varlen_attn` and flash-attn both do.

Beyond `attention_varlen`, tokens may belong to no sequence, keys may lie in pages, and each sequence may have
ALiBi slopes of its own.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from eaves._core.attention import attention, attention_varlen
from eaves._torch.checks import require
from eaves._torch.context import autocast, is_traced

PACKED = ("tokens", "heads", "width")
PAGED = ("pages", "page_size", "heads", "width")
_PER_ITEM = ("q", "alibi_slopes", "kv_lens", "mask", "page_table")


def check_axes(axes: tuple[str, ...], **tensors: object) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, but got {type(x).__name__}")
        if x.dim() != len(axes):
            raise ValueError(f"{name} has shape {list(x.shape)}; it must be [{', '.join(axes)}]")
        if not x.is_cpu:
            raise ValueError(f"{name} is on {x.device}; it must be on the CPU")


def check_equal_heads(query: int, key: int, value: int) -> None:
    if not query == key == value:
        raise ValueError(
            f"query, key and value have {query}, {key} and {value} heads; "
            "without enable_gqa they must be equal"
        )


def integers(name: str, x: Any, axes: tuple[str, ...], batch: int | None = None) -> Tensor:
    """Checks a tensor of lengths or indices, and widens it so that sums cannot overflow."""
    check_axes(axes, **{name: x})
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {x.dtype}; it must be int32 or int64")
    if batch is not None and x.shape[0] != batch:
        raise ValueError(
            f"{name} has shape {list(x.shape)}; it must be [{', '.join([str(batch), *axes[1:]])}]"
        )
    wide: Tensor = x.long()
    return wide


def window(window_size: Any) -> tuple[int | None, int | None]:
    """The `window` option for sizes in which a negative number leaves a side open."""
    try:
        left, right = (x if isinstance(x, (int, torch.SymInt)) else operator.index(x) for x in window_size)
    except (TypeError, ValueError):
        raise TypeError(f"window_size must be two integers (left, right), but got {window_size!r}") from None
    return None if left < 0 else left, None if right < 0 else right  # type: ignore[return-value]


def attend_batch(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Out and lse of `attention` with the tokens before the heads, and with slopes `[H]` or `[B, H]`."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    slopes = options.get("alibi_slopes")
    if slopes is None or slopes.dim() == 1:
        out, lse = attention(q, k, v, return_lse=True, **options)
        return out.transpose(1, 2), lse
    # The kernel takes one set of slopes, so each item is a call.
    arguments = {"q": q, "k": k, "v": v, **options}
    names = _PER_ITEM if "page_table" in options else (*_PER_ITEM, "k", "v")
    parts = {name: arguments[name].split(1) for name in names if arguments.get(name) is not None}
    outs, lses = [], []
    for item in range(q.shape[0]):
        own = {**arguments, **{name: parts[name][item] for name in parts}, "alibi_slopes": slopes[item]}
        out, lse = attention(own.pop("q"), own.pop("k"), own.pop("v"), return_lse=True, **own)
        outs.append(out.transpose(1, 2))
        lses.append(lse)
    return torch.cat(outs), torch.cat(lses)


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, used: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """Out and lse, `[tokens, H]`, over the first `used[i]` keys of each sequence.

    Tokens may follow the last sequence. Such queries give zeros.
    """
    slopes = options.get("alibi_slopes")
    shared_slopes = slopes is None or slopes.dim() == 1
    whole = used is None and not is_traced(q, cu_q, cu_k) and cu_q[-1] == len(q) and cu_k[-1] == len(k)
    if not (whole and shared_slopes):
        cu_q, cu_k = _with_gaps(cu_q, cu_k, used, q.shape[0], k.shape[0])
    if slopes is None or shared_slopes:
        out, lse = attention_varlen(q, k, v, cu_q, cu_k, return_lse=True, **options)
        return out, lse
    pieces = [x.split(cu.diff().tolist())[::2] for x, cu in ((q, cu_q), (k, cu_k), (v, cu_k))]  # type: ignore[no-untyped-call]
    results = [
        attend_batch(*(x[None] for x in sequence), **{**options, "alibi_slopes": own})
        for *sequence, own in zip(*pieces, [*slopes, None], strict=True)
    ]
    return torch.cat([out[0] for out, _ in results]), torch.cat([lse[0].T for _, lse in results])


def _with_gaps(
    cu_q: Tensor, cu_k: Tensor, used: Tensor | None, queries: int, keys: int
) -> tuple[Tensor, Tensor]:
    """Boundaries that cover every token, found without reading any length, so that a graph can hold them.

    After each sequence comes one of its unused keys and no queries, and last one of the spare queries alone.
    """
    check_boundaries("queries", cu_q, queries)
    check_boundaries("keys", cu_k, keys)
    starts, ends = cu_k[:-1], cu_k[1:]
    if used is not None:
        require((used >= 0) & (used <= ends - starts), "seqused_k must be from 0 to each sequence's keys")
        ends = starts + used
    return (
        torch.cat([torch.stack([cu_q[:-1], cu_q[1:]], 1).flatten(), cu_q[-1:], cu_q.new_full((1,), queries)]),
        torch.cat([torch.stack([starts, ends], 1).flatten(), cu_k.new_full((2,), keys)]),
    )


def boundaries(name: str, cu: Any, batch: int | None = None) -> Tensor:
    """Checks the form of cumulative lengths."""
    wide = integers(name, cu, ("batch + 1",), None if batch is None else batch + 1)
    if wide.shape[0] < 2:
        raise ValueError(f"{name} has shape {list(wide.shape)}; it must have at least 2 entries")
    return wide


def check_boundaries(kind: str, cu: Tensor, tokens: int | None) -> None:
    holds = (cu[0] == 0) & (cu[1:] >= cu[:-1])
    rule = f"the cumulative lengths of the {kind} must start at 0 and never fall"
    if tokens is not None:
        holds, rule = holds & (cu[-1] <= tokens), f"{rule}, nor exceed the number of {kind}"
    require(holds, rule)


def attend_paged(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, lengths: Tensor, table: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """Out and lse of packed queries over `lengths[i]` keys in the pages `table[i]`, with no gradients."""
    function: Any = _paged_operator if is_traced(q, k, v, cu_q, lengths, table) else _attend_paged
    (q,) = autocast(q)
    scalars = options.get("causal", False), *options["window"], options["scale"], options.get("softcap")
    tensors = q.detach(), k.detach(), v.detach(), cu_q, lengths, table, options.get("alibi_slopes")
    out, lse = function(*tensors, *scalars)
    return out, lse


def _new_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    sums = torch.promote_types(q.dtype, torch.float32)
    return q.new_zeros(*q.shape[:2], v.shape[-1]), q.new_full(q.shape[:2], -torch.inf, dtype=sums)


def _attend_paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    lengths: Tensor,
    table: Tensor,
    slopes: Tensor | None,
    causal: bool,
    left: int | None,
    right: int | None,
    scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """Pages need a batch, so sequences with equally many queries share a call. No key is copied."""
    check_boundaries("queries", cu_q, len(q))
    out, lse = _new_results(q, k, v)
    options = {"causal": causal, "window": (left, right), "scale": scale, "softcap": softcap}
    counts = cu_q.diff()
    for count in set(counts.tolist()) - {0}:
        items = (counts == count).nonzero()[:, 0]
        rows = cu_q[items, None] + torch.arange(count, device="cpu")
        own = slopes if slopes is None or slopes.dim() == 1 else slopes[items]
        out[rows], sums = attend_batch(
            q[rows], k, v, page_table=table[items], kv_lens=lengths[items], alibi_slopes=own, **options
        )
        lse[rows] = sums.mT
    return out, lse


_paged_operator = torch.library.custom_op(
    "eaves::paged_varlen",
    _attend_paged,
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor cu_q, Tensor lengths, Tensor table, Tensor? slopes, "
    "bool causal, SymInt? left, SymInt? right, float? scale, float? softcap) -> (Tensor, Tensor)",
)
_paged_operator.register_fake(_new_results)
