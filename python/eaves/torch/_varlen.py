"""torch's `varlen_attn`, for CPU tensors."""

from typing import Any, Protocol

import torch
from torch import Tensor

from eaves._torch import ragged
from eaves._torch.context import differentiated
from eaves._torch.ragged import PACKED, PAGED, check_axes


class AuxRequest(Protocol):
    """torch's class of that name, whose module takes seconds to import and is missing in older releases."""

    @property
    def lse(self) -> bool: ...


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: AuxRequest | None = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """`torch.nn.attention.varlen.varlen_attn` on the CPU, with gradients.

    Args:
        query: `[tokens, H, E]`.
        key: `[tokens, Hkv, E]`, or `[pages, page_size, Hkv, E]` with a `block_table`.
        value: Likewise.
        cu_seq_q: `[B + 1]`. Sequence `i` owns the queries from `cu_seq_q[i]` to `cu_seq_q[i + 1]`.
        cu_seq_k: The same for keys. With a `block_table` it is not read.
        max_q: Not read.
        max_k: Not read.
        return_aux: If its `lse` is true, also return each row's log-sum-exp, `[H, tokens]`.
        scale: The positive factor on the scores; by default `1 / sqrt(E)`.
        window_size: Inclusive distances `(left, right)`, with a sequence's last query at its last key.
            -1 leaves a side open, so `(-1, 0)` is causal.
        enable_gqa: Allows any Hkv that divides H.
        seqused_k: `[B]`. Only so many of each sequence's keys count.
        block_table: `[B, pages]`. It needs `seqused_k`, and allows no gradients.
        num_splits: Has no effect: a sequence's bits never depend on the batch.

    Returns:
        `[tokens, H, Ev]`, or `(out, lse)`. A row that sees no key is zero.
    """
    check_axes(PACKED, query=query)
    check_axes(PACKED if block_table is None else PAGED, key=key, value=value)
    if not enable_gqa:
        ragged.check_equal_heads(query.shape[1], key.shape[-2], value.shape[-2])
    if scale is not None and not scale > 0:
        raise ValueError(f"scale must be greater than 0, but got {scale}")
    if return_aux is not None and not hasattr(return_aux, "lse"):
        raise TypeError(f"return_aux must be an AuxRequest, but got {type(return_aux).__name__}")
    cu_q = ragged.boundaries("cu_seq_q", cu_seq_q)
    batch = cu_q.shape[0] - 1
    used = None if seqused_k is None else ragged.integers("seqused_k", seqused_k, ("batch",), batch)
    options: dict[str, Any] = {"scale": scale, "window": ragged.window(window_size)}

    with torch.autocast("cpu", enabled=False):  # Autocast leaves torch's function alone.
        if block_table is None:
            cu_k = ragged.boundaries("cu_seq_k", cu_seq_k, batch)
            out, lse = ragged.attend_packed(query, key, value, cu_q, cu_k, used, **options)
        else:
            if used is None:
                raise ValueError("block_table needs seqused_k")
            for name in differentiated({"query": query, "key": key, "value": value}):
                raise RuntimeError(
                    f"{name} requires a gradient, but block_table is inference-only; use torch.no_grad()"
                )
            table = ragged.integers("block_table", block_table, ("batch", "pages"), batch)
            out, lse = ragged.attend_paged(query, key, value, cu_q, used, table, **options)
    return (out, lse.T.contiguous()) if return_aux is not None and return_aux.lse else out
