"""Traces a call's functions, and runs it."""

import math
import numbers
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eaves._torch.context import autocast, differentiated
from eaves.torch._flex import operators
from eaves.torch._flex.call import Call
from eaves.torch._flex.graph import F32, F64, INT, Graph, Node, UnsupportedError, lacks
from eaves.torch._flex.symbol import Recorder, Symbol
from eaves.torch._flex.terms import Term
from eaves.torch._flex.values import Trace, Value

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
    tensors = [x.view_as(x) for x in autocast(*inputs)]
    q, k = tensors[:2]
    score_nodes, mask_nodes, bias = tuple[Node, ...](), tuple[Node, ...](), None
    hides_a_backward = False
    if score_mod is not None:
        root = _run(recorder := Recorder(trace := Trace(tensors)), score_mod, q)
        hides_a_backward = recorder.hides_a_backward
        root, dense = _split_bias(trace.graph, root, tensors, (*q.shape[:3], k.shape[2]))
        if dense is not None:
            bias = len(tensors)
            tensors.append(dense)
        score_nodes = () if trace.graph.nodes[root].op == "score" else trace.graph.extract(root)
    if mask_mod is not None:
        root = _run(Recorder(trace := Trace(tensors)), mask_mod, None)
        mask_nodes = () if trace.graph.value(root) else trace.graph.extract(root)

    # A tensor that nothing reads would cost a gradient of zeros.
    differentiable = {0, 1, 2, bias, *(node.number for node in score_nodes if node.op == "load")}
    tensors = [x if index in differentiable else x.detach() for index, x in enumerate(tensors)]
    if differentiated({f"tensor {index}": x for index, x in enumerate(tensors)}) and hides_a_backward:
        raise lacks("backward pass through an autograd.Function")
    lists = [x for x in block_lists if x is not None]
    call = Call(
        None if scale is None else float(scale),
        score_nodes,
        mask_nodes,
        bias,
        [int(size) for size in block_size],
        list(range(len(tensors), len(tensors) + len(lists))),
    )
    out, lse, stats = operators.attend([*tensors, *lists], call)
    return out, lse, stats[..., 0]


def _run(recorder: Recorder, function: Mod, q: Tensor | None) -> int:
    """The node of a score_mod's result, or without `q` of a mask_mod's."""
    trace, name = recorder.trace, "mask_mod" if q is None else "score_mod"
    graph, dtype = trace.graph, torch.bool
    arguments = [
        Symbol.of(Value(trace, torch.int64, (), 1 << axis, [graph.add(own, INT)]))
        for axis, own in enumerate(_AXES)
    ]
    if q is not None:
        dtype, type = (torch.float64, F64) if q.dtype is torch.float64 else (torch.float32, F32)
        # As in torch, the score gives q's type as its own, and yet has that of the sums.
        arguments.insert(
            0, Symbol.of(Value(trace, dtype, (), 0b1111, [graph.add("score", type)]), dtype=q.dtype)
        )
    without_autocast = (
        torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()
    )
    with without_autocast, recorder:
        result = function(*arguments)
    recorder.check_borrowed()
    result = recorder.lift(result)
    if isinstance(result, (numbers.Real, np.bool_)):
        return Term.of_number(graph, float(result), dtype).node
    if not isinstance(result, Value):
        raise TypeError(f"{name} must return one value, but returned {result!r}")
    if math.prod(result.shape) != 1:
        raise UnsupportedError(
            f"{name} returns a tensor of shape {list(result.shape)}; "
            "it must index a captured tensor, or reduce it, down to one element"
        )
    return result.terms(torch.float64 if result.dtype is torch.float64 and q is not None else dtype)[0].node


def _split_bias(
    graph: Graph, root: int, tensors: Sequence[Tensor], sizes: Sequence[int]
) -> tuple[int, Tensor | None]:
    """Splits off a last `+ tensor[b, h, q_idx, kv_idx]`, in any order. A bias is read by rows."""
    op, operands, _, type = graph.nodes[root]
    for rest, term in (operands, operands[::-1]) if op == "add" else ():
        # The core adds in the scores' type, where two large terms in f64 could not cancel.
        if type == F64 and graph.nodes[rest].op != "score" and tensors[0].dtype is not torch.float64:
            continue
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
