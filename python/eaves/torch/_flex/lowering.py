"""From a traced function and the tensors that it reads to what the core runs."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from eaves.torch._flex.derivative import differentiate
from eaves.torch._flex.graph import Node
from eaves.torch._flex.instructions import Code, instructions, needs_double
from eaves.torch._flex.ranges import ANY, TRUTH, BoundedGraph, Range
from eaves.torch._flex.simplify import Simplifier, before_steps
from eaves.torch._flex.terms import TYPES

# The core has no such types, but reads them from another of their size.
_CARRIERS = {torch.uint8: torch.bool, torch.int8: torch.bool, torch.int16: torch.float16}
# It cannot read these, and torch cannot find their extremes.
_WIDENED = {torch.uint16: torch.int32, torch.uint32: torch.int64}


class Captured(NamedTuple):
    """`Table` in the native `flex.rs`."""

    matrix: Tensor
    first_parameter: int
    shape: str


class Function(NamedTuple):
    """`Function` in the native `flex.rs`."""

    code: Code
    derivative: Code
    tables: list[Captured]
    is_double: bool
    keeps_denormals: bool


class _Table(NamedTuple):
    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    range: Range


def bind(
    nodes: tuple[Node, ...],
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    parameters: Mapping[int, int] | None,
) -> Function:
    """For scores of shape `sizes`. With `parameters`, it gets a derivative for the tensors there."""
    tables, matrices = list[_Table](), list[Captured]()
    for number, becomes_integer in _reads(nodes).items():
        matrix, shape = _as_matrix(tensors[number]), tuple(tensors[number].shape)
        bounds = _range_of(matrix) if becomes_integer or not matrix.is_floating_point() else ANY
        tables.append(_Table(number, shape, matrix.dtype, bounds))
        matrix = matrix.view(_CARRIERS[matrix.dtype]) if matrix.dtype in _CARRIERS else matrix
        matrices.append(Captured(matrix, (parameters or {}).get(number, 0), str(list(shape))))
    # Lengths change at each step of a generation, and a power of two seldom does.
    lengths = [1 << max(length - 1, 0).bit_length() for length in sizes[2:]]
    wanted = None if parameters is None else frozenset(parameters)
    is_double = tensors[0].dtype is torch.float64
    function = _lower(nodes, tuple(tables), (*sizes[:2], *lengths), wanted, is_double)
    return function._replace(tables=matrices)


@lru_cache(maxsize=256)
def _reads(nodes: tuple[Node, ...]) -> dict[int, bool]:
    """The tensors that it reads, and whether floats of theirs lead to an integer."""
    cut, found = before_steps(nodes, frozenset({"to_int"})), dict[int, bool]()
    for index, node in enumerate(nodes):
        if node.op == "load":
            found[int(node.number)] = found.get(int(node.number), False) or index in cut
    return found


def _as_matrix(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    tensor = tensor.to(_WIDENED.get(tensor.dtype, tensor.dtype)) if tensor.dtype in TYPES else tensor.float()
    return tensor.reshape(math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:]))


def _range_of(matrix: Tensor) -> Range:
    if matrix.dtype is torch.bool or not matrix.numel():
        return TRUTH
    if matrix.dtype in _CARRIERS:
        return Range(torch.iinfo(matrix.dtype).min, torch.iinfo(matrix.dtype).max)
    return Range(*(end.item() for end in matrix.aminmax())).coarse()


@lru_cache(maxsize=256)
def _lower(
    nodes: tuple[Node, ...],
    tables: tuple[_Table, ...],
    sizes: tuple[int, ...],
    wanted: frozenset[int] | None,
    is_double: bool,
) -> Function:
    """The function without its tensors, which the cache must not keep alive."""
    *_, queries, keys = sizes
    given: dict[str | float, Range] = {place: table.range for place, table in enumerate(tables)}
    given |= {
        name: Range(0, max(size - 1, 0))
        for name, size in zip(("item", "head", "query", "key"), sizes, strict=True)
    }
    graph = BoundedGraph({**given, "distance": Range(1 - keys, queries - 1)})
    places = {table.number: place for place, table in enumerate(tables)}
    numbered = [x._replace(number=places[int(x.number)]) if x.op == "load" else x for x in nodes]
    simple = Simplifier(graph, numbered, {place: table.shape for place, table in enumerate(tables)})

    dtypes: dict[float, torch.dtype] = {place: table.dtype for place, table in enumerate(tables)}
    double, derivative = is_double or needs_double(graph, simple.root), Code()
    if wanted is not None:
        scatters, result = differentiate(graph, simple.root, {places[n] for n in wanted if n in places})
        derivative = instructions(graph, [*scatters, result], dtypes, double)
    code = instructions(graph, [simple.root], dtypes, double)
    return Function(code, derivative, [], double, simple.compares_floats)
