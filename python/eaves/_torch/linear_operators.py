"""Linear attention as torch operators, for calls that a compiler records."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from eaves import _native
from eaves._torch import operators
from eaves._torch.context import differentiated, is_traced


def gated_delta_rule(**arguments: Any) -> tuple[Tensor, Tensor] | None:
    return _if_traced(_delta_rule, arguments)


def causal_conv1d(**arguments: Any) -> tuple[Tensor, Tensor] | None:
    return _if_traced(_convolution, arguments)


def _if_traced(operator: Any, arguments: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """The operator's results, or None if the call can go straight to the kernel. Gradients are refused."""
    if wanted := differentiated(arguments):
        raise ValueError(
            f"{wanted[0]} requires a gradient, but eaves's linear attention is for inference only; "
            "use torch.no_grad()"
        )
    if not is_traced(*arguments.values()):
        return None
    if arguments["cu_seqlens"] is not None:
        arguments["cu_seqlens"] = torch.as_tensor(arguments["cu_seqlens"], device="cpu")
    out, state = operator(**arguments)
    return out, state


def _sequences(first: Tensor, cu_seqlens: Tensor | None) -> int:
    return first.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


@torch.library.custom_op("eaves::gated_delta_rule", mutates_args=())
def _delta_rule(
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


@_delta_rule.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    out = torch.empty_permuted(v.shape, operators.axis_order(q, 4), dtype=q.dtype, device=q.device)
    *_, cu_seqlens, _threads = others
    shape = _sequences(q, cu_seqlens), v.shape[1], q.shape[3], v.shape[3]
    return out, q.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("eaves::causal_conv1d", mutates_args=())
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    silu: bool,
    cu_seqlens: Tensor | None,
    threads: int | None,
) -> tuple[Tensor, Tensor]:
    return _native.causal_conv1d((x, weight), bias, (state, False), silu, cu_seqlens, threads)


@_convolution.register_fake
def _(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor]:
    *_, cu_seqlens, _threads = others
    kept = weight.shape[1] - 1 if state is None else state.shape[1]
    return x.new_empty(x.shape), x.new_empty(_sequences(x, cu_seqlens), kept, x.shape[2])
