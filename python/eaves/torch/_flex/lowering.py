"""From a traced function and the tensors that it reads to what the core runs."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from eaves.torch._flex.derivative import differentiate
from eaves.torch._flex.graph import Graph, Node, UnsupportedError

_Code = list[tuple[str, tuple[int, ...], float]]
_READABLE = (
    torch.bool,
    torch.int32,
    torch.int64,
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.float16,
)
# The last instruction writes the result, which only one on vectors can do.
_MAY_BE_LAST = frozenset({"add", "sub", "mul", "div", "min", "max", "select", "lt", "le", "eq", "tanh"})
# Below these, integers and the floors of their quotients are exact in f32 and in f64.
_SINGLE_LIMIT, _DOUBLE_LIMIT = 2**23, 2**52


class Function(NamedTuple):
    """`Function` in the native `flex.rs`."""

    code: _Code
    derivative: _Code
    # Each as a matrix, with its first index among the parameters, and its shape for messages.
    tables: list[tuple[Tensor, int, str]]
    double: bool


def bind(
    nodes: tuple[Node, ...],
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    parameters: Mapping[int, int] | None,
) -> Function:
    """For scores of shape `sizes`. With `parameters`, it gets a derivative for the tensors there."""
    numbers = sorted({int(node.number) for node in nodes if node.op == "load"})
    shapes = tuple((number, tuple(tensors[number].shape)) for number in numbers)
    lowered, code, derivative = _lower(nodes, shapes, None if parameters is None else frozenset(parameters))
    matrices = [_as_matrix(tensors[number]) for number in numbers]
    largest = _largest_integer(lowered, matrices, sizes)
    if not largest < _DOUBLE_LIMIT:
        raise UnsupportedError(
            f"integers in a score_mod or mask_mod may reach {largest:.3g}, but must stay below 2**52"
        )
    tables = [
        (matrix, (parameters or {}).get(number, 0), str(list(shape)))
        for matrix, (number, shape) in zip(matrices, shapes, strict=True)
    ]
    return Function(code, derivative, tables, largest >= _SINGLE_LIMIT or tensors[0].dtype is torch.float64)


def _as_matrix(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.dtype not in _READABLE:
        tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
    return tensor.reshape(math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:]))


@lru_cache(maxsize=256)
def _lower(
    nodes: tuple[Node, ...], shapes: tuple[tuple[int, tuple[int, ...]], ...], wanted: frozenset[int] | None
) -> tuple[list[Node], _Code, _Code]:
    """Gives each load a checked row and column, and numbers its tensor among `shapes`."""
    graph, new = Graph(), list[int]()
    tables = {number: table for table, (number, _) in enumerate(shapes)}
    for op, old, number, whole in nodes:
        operands = [new[operand] for operand in old]
        if op == "load":
            number = tables[int(number)]
            operands = _row_and_column(graph, operands, shapes[number][1])
        new.append(graph.add(op, *operands, number=number, whole=whole))
    function, derivative = graph.extract([new[-1]]), []
    if wanted is not None:
        scatters, result = differentiate(graph, new[-1], {tables[n] for n in wanted if n in tables})
        if scatters and result < scatters[-1]:
            result = graph.add("copy", result)
        derivative = _instructions(graph.extract([*scatters, result]))
    return function, _instructions(function), derivative


def _row_and_column(graph: Graph, indices: Sequence[int], shape: Sequence[int]) -> list[int]:
    checked = [
        graph.add("wrap", index, graph.constant(size), whole=True)
        for index, size in zip(indices, shape, strict=True)
    ]
    row = graph.constant(0)
    for axis, index in enumerate(checked[:-1]):
        step = graph.constant(math.prod(shape[axis + 1 : -1]))
        row = graph.add("add", row, graph.add("mul", index, step), whole=True)
    return [row, checked[-1] if checked else row]


def _instructions(nodes: Sequence[Node]) -> _Code:
    if len(nodes) == 1 and nodes[0].op in ("score", "gradient"):
        return []
    code = [("copy" if op == "detach" else op, operands, number) for op, operands, number, _ in nodes]
    return code if code[-1][0] in {*_MAY_BE_LAST, "copy"} else [*code, ("copy", (len(code) - 1,), 0)]


def _largest_integer(nodes: Sequence[Node], matrices: Sequence[Tensor], sizes: Sequence[int]) -> float:
    """A bound on the magnitudes of all integers. One that is cut from a float is no more exact than that."""
    inputs = dict(zip(("item", "head", "query", "key", "distance"), (*sizes, max(sizes[2:])), strict=True))
    bounds, largest = list[float](), 0.0
    for op, operands, number, whole in nodes:
        of = [bounds[operand] for operand in operands]
        bound: float = inputs.get(op, 1)
        if op == "constant":
            bound = abs(number) if math.isfinite(number) else 1
        elif op == "load" and whole and (matrix := matrices[int(number)]).numel():
            bound = max(abs(int(end)) for end in matrix.aminmax())
        elif op in ("add", "sub", "or", "xor", "and"):
            bound = of[0] + of[1]
        elif op == "mul":
            bound = of[0] * of[1]
        elif op == "pow" and whole:
            bound = 2 ** min(math.log2(max(of[0], 1)) * of[1], 1000)
        elif op in ("div", "abs", "floor", "round", "detach"):
            bound = of[0]
        elif op in ("remainder", "wrap"):
            bound = of[1]
        elif op in ("min", "max", "select"):
            bound = max(of[-2:])
        bounds.append(bound)
        # A constant that is only compared with, or added to a score, need not be exact.
        largest = max(largest, bound) if whole and op != "constant" else largest
    return largest
