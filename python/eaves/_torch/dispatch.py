"""Calls that torch has to see: it casts them, differentiates them or records them as operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eaves import _native
from eaves._core.blocks import Quantized
from eaves._torch import block_operators, operators, seeds, versions
from eaves._torch.autograd import EagerAttention, OperatorAttention
from eaves._torch.checks import require
from eaves._torch.context import autocast_inputs, differentiated, is_traced

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# As in the core's api/merge.rs.
_COARSE, _NEGLIGIBLE = 0.125, 40


def attention(q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
    q, k, v = autocast_inputs(q, k, v, options)
    arguments = {"q": q, "k": k, "v": v, **options}
    formats = [x.format if isinstance(x, Quantized) else None for x in (k, v)]
    for name, x in (("k", k), ("v", v)):
        if isinstance(x, Quantized):
            arguments[name] = x.data
    wanted = differentiated(arguments)
    traced = is_traced(*arguments.values())
    if not wanted and not (traced and isinstance(q, Tensor)):
        return _native.forward(q, k, v, options, False)

    if wanted and any(formats):
        raise ValueError(
            f"{wanted[0]} requires a gradient, but a call with {formats[0] or formats[1]} keys or values "
            "has none; use torch.no_grad(), or dequantize them"
        )
    for name in ("q", "k", "v"):
        if not isinstance(arguments[name], Tensor):
            kind = type(arguments[name]).__name__
            raise TypeError(f"{name} must be a tensor in a call that torch records, but got {kind}")
    if wanted:
        _check_differentiable(wanted, arguments)
    target, return_lse = arguments.pop("out", None), arguments.pop("return_lse", False)
    if return_lse is not None and not isinstance(return_lse, (bool, np.bool_)):
        raise TypeError(f"return_lse must be a bool, but got {type(return_lse).__name__}")
    if target is not None:
        if not isinstance(target, Tensor):
            raise TypeError(
                f"out must be a tensor in a call that torch records, but got {type(target).__name__}"
            )
        arguments["out_dtype"] = target.dtype
    if traced and isinstance(arguments.get("seed"), Tensor):
        arguments["seed"] = seeds.keep_seed(arguments["seed"])

    operands = operators.pack(arguments)
    if any(formats):
        out, lse, _ = block_operators.attention(*formats, *operands)
    elif not traced:
        call = operators.TENSOR_OPTIONS, operators.scalar_options(operands), None
        out, lse = EagerAttention.apply(*operands[: len(operators.TENSORS)], call)
    elif not torch.compiler.is_dynamo_compiling() and versions.has_transform():
        out, lse, _ = OperatorAttention.apply(*operands)
    else:
        out, lse, _ = operators.attention(*operands)
    if target is not None:
        if target.shape != out.shape:
            raise ValueError(f"out has shape {list(target.shape)}; it must be {list(out.shape)}")
        out = target.copy_(out)
    return (out, lse) if return_lse else out


def _check_differentiable(wanted: list[str], arguments: Mapping[str, Any]) -> None:
    obstacles = {
        "out=": arguments.get("out") is not None,
        "page_table": arguments.get("page_table") is not None,
        "fp8 keys": arguments["k"].dtype in _FP8,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ValueError(
                f"{wanted[0]} requires a gradient, but a call with {obstacle} has none; use torch.no_grad()"
            )
    for name in wanted:
        if name not in operators.DIFFERENTIABLE:
            raise ValueError(f"{name} requires a gradient, but eaves has none for it; detach it")


def merge(outs: Sequence[Any], lses: Sequence[Any], sinks: Any) -> tuple[Any, Any]:
    """`eaves.merge` in torch's own operators, where it must be differentiated or recorded.

    Unlike an operator of our own, they work on any device and under every transform, compiled too.
    """
    parts = [*outs, *lses, sinks]
    if not (
        torch.compiler.is_dynamo_compiling()
        or differentiated({f"part {index}": part for index, part in enumerate(parts)})
        or is_traced(*parts)
    ):
        return _native.merge(outs, lses, sinks)
    shapes = [list(out.shape) for out in outs]
    rows = [list(lse.shape) for lse in lses]
    if not outs or any(shape != shapes[0] for shape in shapes) or rows != [shape[:-1] for shape in shapes]:
        raise ValueError(f"outs and lses have shapes {shapes} and {rows}; they must be [..., Ev] and [...]")

    logits = list(lses)
    if sinks is not None:
        per_head = torch.as_tensor(operators.as_tensor("sinks", sinks), dtype=lses[0].dtype)
        heads = rows[0][-2:-1]
        if per_head.ndim > 1 or [per_head.numel()] != (heads or [1]):
            raise ValueError(
                f"sinks has shape {list(per_head.shape)}; it must be {heads or [1]}, one per head"
            )
        logits.append(per_head.reshape(*heads, 1).expand_as(lses[0]))
    stacked = torch.stack(logits)
    _refuse_coarse(stacked.detach())
    is_empty = stacked.isneginf()
    sees_nothing = is_empty.all(0)
    stacked = stacked.masked_fill(sees_nothing, 0)
    weights = stacked.softmax(0)[: len(outs), ..., None]
    values = torch.stack(list(outs)).masked_fill(is_empty[: len(outs), ..., None], 0)
    return (weights * values).sum(0).to(outs[0].dtype), stacked.logsumexp(0).masked_fill(
        sees_nothing, -torch.inf
    )


def _refuse_coarse(logits: Tensor) -> None:
    """The core's check, on the lses and any sinks."""
    largest = logits.amax(0)
    spacing = largest.abs() * torch.finfo(torch.promote_types(logits.dtype, torch.float32)).eps
    leading = (logits >= largest - spacing - _NEGLIGIBLE).sum(0)
    require(
        ~((spacing >= _COARSE) & spacing.isfinite() & (leading > 1)),
        "lses are too coarse to weigh the parts; hide keys with a mask or -inf, not with a large finite bias",
    )
