"""From a simplified graph to the instructions of the core's `program`, which holds every number in a float.

All of a function's registers are f32, or all f64. An integer too large even for those is *packed*: its bits
lie in an f64.
"""

from collections.abc import Mapping, Sequence

import torch

from eaves.torch._flex.graph import COMPARISONS, F32, F64, INT
from eaves.torch._flex.ranges import BoundedGraph
from eaves.torch._flex.simplify import DOUBLE_LIMIT, SINGLE_LIMIT

Code = list[tuple[str, tuple[int, ...], float]]

_NAMES = {"detach": "copy", "at_least": "max", "at_most": "min"}
_LOADS = {torch.uint8: "load_u8", torch.int8: "load_i8", torch.int16: "load_i16"}
# Of f32 operands, these give an f32 even in f64 registers.
_EXACT = frozenset(
    {"score", "select", "min", "max", "at_least", "at_most", "abs", "floor", "round", "fmod", "detach"}
    | {"to_bf16", "to_f16"}
)
# The last instruction writes the result, which only one on vectors can do.
_MAY_BE_LAST = frozenset(
    {"add", "sub", "mul", "div", "min", "max", "select", "lt", "le", "eq", "tanh", "copy"}
)


def needs_double(graph: BoundedGraph, root: int) -> bool:
    needed = graph.needed_by([root])
    return any(graph.nodes[index].type == F64 or _largest(graph, index) >= SINGLE_LIMIT for index in needed)


def _largest(graph: BoundedGraph, index: int) -> float:
    """The size of the integers that a node must hold exactly."""
    op, operands, _, type = graph.nodes[index]
    if op == "constant" or (type != INT and op not in COMPARISONS):
        return 0
    # Rounding keeps the order, so a constant that is only compared with need not be exact.
    exact = (x for x in operands if op not in COMPARISONS or graph.value(x) is None)
    sizes = [graph.range(x).size for x in exact if graph.nodes[x].type == INT]
    return max([graph.range(index).size, *sizes])


def instructions(
    graph: BoundedGraph, roots: Sequence[int], dtypes: Mapping[float, torch.dtype], double: bool
) -> Code:
    """The last root is the result, and the others are scatters. `dtypes` has each table's type."""
    if len(roots) == 1 and graph.nodes[roots[0]].op in ("score", "gradient"):
        return []
    writer = _Writer(graph, dtypes, double)
    for index in graph.needed_by(roots):
        if graph.value(index) is None:
            writer.write(index)
    result, code = writer.plain(roots[-1]), writer.code
    is_in_place = result == len(code) - 1 and code[result][0] in _MAY_BE_LAST
    return code if is_in_place else [*code, ("copy", (result,), 0)]


class _Writer:
    def __init__(self, graph: BoundedGraph, dtypes: Mapping[float, torch.dtype], double: bool) -> None:
        self.graph, self.dtypes, self.double = graph, dtypes, double
        self.code: Code = []
        # The instruction that gives each node, in either form.
        self._plain, self._packed = dict[int, int](), dict[int, int]()

    def _emit(self, name: str, *operands: int, number: float = 0) -> int:
        self.code.append((name, operands, float(number)))
        return len(self.code) - 1

    def plain(self, node: int) -> int:
        if node not in self._plain:
            value = self.graph.value(node)
            is_constant = value is not None
            self._plain[node] = (
                self._emit("constant", number=value or 0)
                if is_constant
                else self._emit("unpack", self._packed[node])
            )
        return self._plain[node]

    def packed(self, node: int) -> int:
        if node not in self._packed:
            if (value := self.graph.value(node)) is None:
                self._packed[node] = self._emit("pack", self.plain(node))
            else:  # An instruction's number is an f64, so it comes in halves.
                parts = (*divmod(int(value), 2**32), 32)
                high, low, shift = (self._emit("pack", self._emit("constant", number=x)) for x in parts)
                self._packed[node] = self._emit(
                    "packed_or", self._emit("packed_shift_left", high, shift), low
                )
        return self._packed[node]

    def write(self, index: int) -> None:
        op, operands, _, type = self.graph.nodes[index]
        if op in ("floor_divide", "remainder") and type == INT and self.graph.range(operands[1]).has(0):
            self._emit("check_divisor", self.plain(operands[1]))
        if type == INT and op == "pow":
            op = "whole_pow"
        if _largest(self.graph, index) < DOUBLE_LIMIT or not self._write_packed(index, op):
            self._plain[index] = self._write_plain(index, op)

    def _write_packed(self, index: int, op: str) -> bool:
        """Whether it has such a form. The others read a large integer only roughly, which is enough."""
        _, operands, number, _ = self.graph.nodes[index]
        if op in COMPARISONS and all(self.graph.nodes[x].type == INT for x in operands):
            self._plain[index] = self._emit(f"packed_{op}", *map(self.packed, operands))
        elif op == "load" and self.dtypes[number] is torch.int64:
            self._packed[index] = self._emit("packed_load", *map(self.plain, operands), number=number)
        elif op == "select":
            self._packed[index] = self._emit(op, self.plain(operands[0]), *map(self.packed, operands[1:]))
        elif op == "detach":
            self._packed[index] = self.packed(operands[0])
        elif op in COMPARISONS or op in ("load", "wrap", "to_int"):
            return False
        else:
            self._packed[index] = self._emit(f"packed_{op}", *map(self.packed, operands))
        return True

    def _write_plain(self, index: int, op: str) -> int:
        _, operands, number, type = self.graph.nodes[index]
        rounds = self.double and type == F32 and op not in _EXACT
        if op == "cast":
            (source,) = operands
            if source in self._packed and type == F32:
                return self._emit("unpack_f32", self._packed[source])
            rounds &= self.graph.nodes[source].type != INT or self.graph.range(source).size >= SINGLE_LIMIT
            result = self.plain(source)
        elif op == "load":
            rounds &= self.dtypes[number] is torch.float64
            result = self._emit(
                _LOADS.get(self.dtypes[number], op), *map(self.plain, operands), number=number
            )
        elif op == "floor_divide":
            result = self._emit("floor", self._emit("div", *map(self.plain, operands)))
        else:
            result = self._emit(_NAMES.get(op, op), *map(self.plain, operands), number=number)
        return self._emit("to_f32", result) if rounds else result
