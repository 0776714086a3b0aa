"""Traces a call's functions, and runs it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from eaves import _dispatch
from eaves.torch._flex import functions, operators  # noqa: F401  The first gives symbols their functions.
from eaves.torch._flex.graph import Graph, Node
from eaves.torch._flex.symbol import Kind, Symbol, Trace

Mod = Callable[..., Any]
_AXES = ("item", "head", "query", "key")


def attend(
    inputs: Sequence[Tensor],
    score_mod: Mod | None,
    mask_mod: Mod | None,
    block_lists: Sequence[Tensor | None],
    block_size: Sequence[int],
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Out, lse and each row's highest score. Tracing anew keeps what the functions capture current."""
    # q, k and v are never taken for captured tensors, whose gradients go another way.
    tensors = [x.view_as(x) for x in _dispatch.autocast(*inputs)]
    q, k = tensors[:2]
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    score_nodes, mask_nodes, bias = tuple[Node, ...](), tuple[Node, ...](), None
    if score_mod is not None:
        trace = Trace(tensors, dtype)
        root = _run(trace, "score_mod", score_mod, trace.apply("score", kind=Kind.FLOAT))
        root, dense = _split_bias(trace.graph, root, tensors, (*q.shape[:3], k.shape[2]))
        if dense is not None:
            bias = len(tensors)
            tensors.append(dense)
        score_nodes = () if trace.graph.nodes[root].op == "score" else tuple(trace.graph.extract([root]))
    if mask_mod is not None:
        trace = Trace(tensors, dtype)
        root = _run(trace, "mask_mod", mask_mod)
        mask_nodes = () if trace.graph.value(root) else tuple(trace.graph.extract([root]))

    # A tensor that nothing reads would cost a gradient of zeros.
    differentiable = {0, 1, 2, bias, *(node.number for node in score_nodes if node.op == "load")}
    tensors = [x if index in differentiable else x.detach() for index, x in enumerate(tensors)]
    _dispatch.differentiated({f"tensor {index}": x for index, x in enumerate(tensors)})
    lists = [x for x in block_lists if x is not None]
    call = operators.Call(
        None if scale is None else float(scale),
        score_nodes,
        mask_nodes,
        bias,
        [int(size) for size in block_size],
        list(range(len(tensors), len(tensors) + len(lists))),
    )
    out, lse, stats = operators.attend([*tensors, *lists], call)
    return out, lse, stats[..., 0]


def _run(trace: Trace, name: str, function: Mod, *score: Symbol) -> int:
    result = function(*score, *trace.indices())
    if result is None or isinstance(result, (tuple, list)):
        raise TypeError(f"{name} must return one value, but returned {result!r}")
    return trace.lift(result).node


def _split_bias(
    graph: Graph, root: int, tensors: Sequence[Tensor], sizes: Sequence[int]
) -> tuple[int, Tensor | None]:
    """Splits off a last `+ tensor[b, h, q_idx, kv_idx]`, in any order. A bias is read by rows."""
    op, operands, *_ = graph.nodes[root]
    for rest, term in (operands, operands[::-1]) if op == "add" else ():
        load = graph.nodes[term]
        names = [graph.nodes[index].op for index in load.operands]
        if (
            load.op != "load"
            or len(set(names)) < len(names)
            or not {"query", "key"} <= set(names) <= set(_AXES)
        ):
            continue
        tensor, lengths = tensors[int(load.number)], [sizes[_AXES.index(name)] for name in names]
        is_wide = tensor.is_floating_point() and tensor.element_size() > 1
        if is_wide and all(own >= length for own, length in zip(tensor.shape, lengths, strict=True)):
            used = tensor[tuple(slice(length) for length in lengths)]
            ordered = used.permute([names.index(name) for name in _AXES if name in names])
            return rest, ordered[tuple(slice(None) if name in names else None for name in _AXES)]
    return root, None
