"""Linear attention as torch operators, for calls that a compiler records."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from eaves import _native
from eaves._torch import dispatch, operators


def must_record(**arguments: object) -> bool:
    """Whether a call must be an operator. One that needs a gradient is refused."""
    if wanted := dispatch.differentiated(arguments):
        raise ValueError(
            f"{wanted[0]} requires a gradient, but eaves's linear attention is for inference only; "
            "use torch.no_grad()"
        )
    return torch.compiler.is_dynamo_compiling() or _native.is_traced(list(arguments.values()))


def as_boundaries(cu_seqlens: Any) -> Tensor | None:
    return None if cu_seqlens is None else torch.as_tensor(cu_seqlens, device="cpu")


def _sequences(first: Tensor, cu_seqlens: Tensor | None) -> int:
    return first.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


@torch.library.custom_op("eaves::gated_delta_rule", mutates_args=())
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    state: Tensor | None,
    normalize_qk: bool,
    cu_seqlens: Tensor | None,
    threads: int | None,
) -> tuple[Tensor, Tensor]:
    return _native.gated_delta_rule((q, k, v, g, beta), scale, state, normalize_qk, cu_seqlens, threads)


@delta_rule.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    out = torch.empty_permuted(v.shape, operators.axis_order(q, 4), dtype=q.dtype, device=q.device)
    shape = _sequences(q, others[-2]), v.shape[1], q.shape[3], v.shape[3]
    return out, q.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("eaves::causal_conv1d", mutates_args=())
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    silu: bool,
    cu_seqlens: Tensor | None,
    threads: int | None,
) -> tuple[Tensor, Tensor]:
    return _native.causal_conv1d((x, weight), bias, (state, False), silu, cu_seqlens, threads)


@convolution.register_fake
def _(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor]:
    kept = weight.shape[1] - 1 if state is None else state.shape[1]
    return x.new_empty(x.shape), x.new_empty(_sequences(x, others[-2]), kept, x.shape[2])
