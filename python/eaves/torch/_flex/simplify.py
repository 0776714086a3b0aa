"""Rewrites a traced function for the ranges of one call, so that it does less for each score.

Integers stay exact. So do floats on their way to a step, such as a comparison, where the last bit can decide.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from eaves.torch._flex.graph import (
    COMPARISONS,
    DISTANCE,
    F32,
    HEAD,
    INT,
    KEY,
    QUERY,
    SCORE,
    WRAPS,
    Node,
)
from eaves.torch._flex.ranges import BoundedGraph

# Below these, integers and the floors of their quotients are exact in f32 and in f64.
SINGLE_LIMIT, DOUBLE_LIMIT = 2**23, 2**52
_STEPS = frozenset({*COMPARISONS, "floor", "round", "fmod", "to_int", "to_bf16", "to_f16"})
_LOGS = frozenset({"log", "log2", "log10"})
_FOLDED = {"add": lambda a, b: a + b, "sub": lambda a, b: a - b, "mul": lambda a, b: a * b}


def before_steps(nodes: Sequence[Node], steps: frozenset[str] = _STEPS) -> set[int]:
    """The floats that lead to one of these operations."""
    found = set[int]()
    for index in reversed(range(len(nodes))):
        op, operands, is_smooth, _ = nodes[index]
        if index in found or (op in steps and not is_smooth):
            found.update(operand for operand in operands if nodes[operand].type != INT)
    return found


class _Linear(NamedTuple):
    """An integer as `query * q_idx + key * kv_idx + rest`, where the node `rest` has neither index."""

    query: int
    key: int
    rest: int


class Simplifier:
    """Adds `nodes` to `graph`, up to `root`. A load gets a checked row and column for its table's shape."""

    def __init__(
        self, graph: BoundedGraph, nodes: Sequence[Node], shapes: Mapping[float, Sequence[int]]
    ) -> None:
        self.graph, self._linear = graph, dict[int, _Linear]()
        self._minds_zeros = any(_tells_zeros_apart(node, nodes) for node in nodes)
        sharp, new = before_steps(nodes), list[int]()
        # A logarithm tells a denormal power from zero.
        sharp |= {index for index in before_steps(nodes, _LOGS) if nodes[index].op == "exp"}
        for index, (op, old, number, type) in enumerate(nodes):
            operands = [new[operand] for operand in old]
            if op == "load":
                new.append(
                    graph.add(op, type, *self._row_and_column(operands, shapes[number]), number=number)
                )
            elif op == "constant":
                new.append(graph.constant(number, type))
            elif (integers := self._as_integers(op, operands)) is not None:
                new.append(integers if op in COMPARISONS else graph.add("cast", type, integers))
            elif type == INT and op != "to_int":
                new.append(self._integer(op, *operands))
            else:
                new.append(self._float(op, type, operands, index in sharp))
        self.root = new[-1]
        self.compares_floats = any(
            nodes[index].op != "constant" and not graph.varies[new[index]] & SCORE for index in sharp
        )

    def _constant(self, value: float) -> int:
        return self.graph.constant(value, INT)

    def _row_and_column(self, indices: Sequence[int], shape: Sequence[int]) -> list[int]:
        graph, row = self.graph, self._constant(0)
        checked = [
            index
            if graph.range(index).is_within(0, size - 1)
            else graph.add("wrap", INT, index, self._constant(size))
            for index, size in zip(indices, shape, strict=True)
        ]
        for axis, index in enumerate(checked[:-1]):
            step = self._constant(math.prod(shape[axis + 1 : -1]))
            row = graph.add("add", INT, row, graph.add("mul", INT, index, step))
        return [row, checked[-1] if checked else row]

    def _integer(self, op: str, *operands: int) -> int:
        graph = self.graph
        ranges, values = [graph.range(x) for x in operands], [graph.value(x) for x in operands]
        if op == "to_bool":
            is_truth = ranges[0].is_within(0, 1)
            zero = self._constant(0)
            return (
                operands[0] if is_truth else self._integer("eq", self._integer("eq", operands[0], zero), zero)
            )
        if op in WRAPS:
            low, count = WRAPS[op]
            if ranges[0].is_within(low, low + count - 1):
                return operands[0]
            from_zero = graph.add("sub", INT, operands[0], self._constant(low))
            return graph.add(
                "add", INT, self._integer("and", from_zero, self._constant(count - 1)), self._constant(low)
            )
        if op in ("at_least", "at_most"):
            return graph.add("max" if op == "at_least" else "min", INT, *operands)
        if op in ("and", "or", "xor") and all(own.is_within(0, 1) for own in ranges):
            if op == "xor":
                return graph.add("abs", INT, graph.add("sub", INT, *operands))
            return graph.add("mul" if op == "and" else "max", INT, *operands)
        # These run on whole vectors, and operations on bits one number at a time.
        if (last := values[-1] if values else None) is not None and ranges[0].size < SINGLE_LIMIT:
            if op == "and" and 0 <= last < SINGLE_LIMIT and int(last) & int(last + 1) == 0:
                return graph.add("remainder", INT, operands[0], self._constant(last + 1))
            if op in ("shift_left", "shift_right") and 0 <= last < 23:
                by = self._constant(2**last)
                return self._integer("mul" if op == "shift_left" else "floor_divide", operands[0], by)
        if op in COMPARISONS:
            return self._compared(op, *operands)
        if op in _FOLDED and None not in values and abs(folded := _FOLDED[op](*values)) < DOUBLE_LIMIT:
            return self._constant(folded)
        return self._by_distance(op, graph.add(op, INT, *operands), operands)

    def _linear_form(self, node: int) -> _Linear | None:
        graph = self.graph
        # Twice this cannot wrap around, and then the rules of algebra hold.
        if graph.nodes[node].type != INT or not graph.range(node).size < DOUBLE_LIMIT:
            return None
        if graph.varies[node] & ~HEAD == 0:
            return _Linear(0, 0, node)
        slopes = {"query": (1, 0), "key": (0, 1), "distance": (1, -1)}.get(graph.nodes[node].op)
        return self._linear.get(node) if slopes is None else _Linear(*slopes, self._constant(0))

    def _by_distance(self, op: str, node: int, operands: Sequence[int]) -> int:
        """Where the indices cancel, a value follows from their distance: it is the same along a diagonal."""
        graph = self.graph
        if op not in _FOLDED or not graph.range(node).size < DOUBLE_LIMIT:
            return node
        a, b = map(self._linear_form, operands)
        if a is None or b is None:
            return node
        if op != "mul":
            query, key = _FOLDED[op](a.query, b.query), _FOLDED[op](a.key, b.key)
        elif (factor := graph.value(operands[1])) is not None:
            query, key = a.query * factor, a.key * factor
        elif (factor := graph.value(operands[0])) is not None:
            query, key = b.query * factor, b.key * factor
        else:
            return node
        if not max(abs(query), abs(key)) < DOUBLE_LIMIT:
            return node
        rest = graph.add(op, INT, a.rest, b.rest)
        if query == -key != 0:
            scaled = graph.add("mul", INT, graph.add("distance", INT), self._constant(query))
            node = graph.add("add", INT, scaled, rest)
        self._linear[node] = _Linear(query, key, rest)
        return node

    def _compared(self, op: str, x: int, y: int) -> int:
        a, b = self._linear_form(x), self._linear_form(y)
        if a and b and a.query - b.query == b.key - a.key != 0 and (a.query or a.key) and (b.query or b.key):
            x, y = self._integer("sub", x, y), self._constant(0)
        return self.graph.add(op, INT, x, y)

    def _as_integers(self, op: str, operands: Sequence[int]) -> int | None:
        """Floats that are small indices add and compare as those do, and so may follow from the distance."""
        graph = self.graph
        if self._minds_zeros or not (op in _FOLDED or op in COMPARISONS):
            return None
        integers = []
        for node in (graph.nodes[operand] for operand in operands):
            if (
                node.op == "constant"
                and node.type != INT
                and abs(node.number) < SINGLE_LIMIT
                and node.number % 1 == 0
            ):
                integers.append(self._constant(node.number))
            elif node.op == "cast" and self._linear_form(node.operands[0]):
                integers.append(node.operands[0])
            else:
                return None
        result = self._integer(op, *integers)
        return result if all(graph.range(x).size < SINGLE_LIMIT for x in (*integers, result)) else None

    def _float(self, op: str, type: str, operands: Sequence[int], is_sharp: bool) -> int:
        graph = self.graph
        first = graph.nodes[operands[0]] if operands else None
        if op == "cast" and first is not None:
            if first.op == "load" and first.type != INT:  # It reads an f64 as an f32.
                return graph.add("load", F32, *first.operands, number=first.number)
            if first.type == INT and self._minds_zeros:  # Held in a float, an integer may be -0.
                return graph.add("add", type, graph.add(op, type, *operands), graph.constant(0, type))
        on_scores = [bool(graph.varies[operand] & SCORE) for operand in operands]
        if is_sharp and op in ("exp", "tanh") and not on_scores[0]:
            return graph.add(f"exact_{op}", type, *operands)
        quicker = None if is_sharp else self._approximated(op, type, operands, on_scores)
        return graph.add(op, type, *operands) if quicker is None else quicker

    def _approximated(self, op: str, type: str, operands: Sequence[int], on_scores: list[bool]) -> int | None:
        """A form that is far quicker for each score, and differs in the last bits."""
        graph = self.graph
        if op not in ("div", "pow", "hypot"):
            return None
        a, b = operands
        if op == "div" and on_scores == [True, False]:
            return graph.add("mul", type, a, graph.add("div", type, graph.constant(1, type), b))
        if op == "hypot" and all(graph.range(x).size < 1e18 for x in operands):
            return graph.add(
                "sqrt", type, graph.add("add", type, *(graph.add("mul", type, x, x) for x in operands))
            )
        if op == "pow" and graph.value(b) == 4:
            return graph.add("mul", type, *[graph.add("mul", type, a, a)] * 2)
        varies, base = graph.varies[b], graph.value(a) or 0
        is_rare = not varies & ~(HEAD | DISTANCE) or not varies & ~(HEAD | QUERY) or varies == KEY
        if op == "pow" and 0 < base < math.inf and base != 1 and not is_rare:
            return graph.add("exp", type, graph.add("mul", type, b, graph.constant(math.log(base), type)))
        return None


def _tells_zeros_apart(node: Node, nodes: Sequence[Node]) -> bool:
    """Whether -0 and 0 as an operand can give results that are not equal."""
    place = {"div": 1, "pow": 0}.get(node.op)
    return node.op == "atan2" or (place is not None and nodes[node.operands[place]].op != "constant")
