"""A function as a list of element-wise operations, each of which uses only earlier ones."""

from collections.abc import Sequence
from typing import NamedTuple

# What a value varies by, as bits. The item is left out, since it is the same throughout a tile.
HEAD, QUERY, KEY, DISTANCE, SCORE = 1, 2, 4, 8, 16
_INPUTS = {"head": HEAD, "query": QUERY, "key": KEY, "distance": DISTANCE, "score": SCORE, "gradient": SCORE}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


class UnsupportedError(NotImplementedError):
    """A function does something that eaves cannot do."""


class Node(NamedTuple):
    op: str
    operands: tuple[int, ...] = ()
    # A constant's value, or the number of the tensor that is read.
    number: float = 0
    # Whether it is an integer, which must stay exact.
    whole: bool = False


class Graph:
    """A node is known by its index, and equal ones are made only once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.varies: list[int] = []
        self._known: dict[Node, int] = {}

    def add(self, op: str, *operands: int, number: float = 0, whole: bool = False) -> int:
        if op in _NEUTRAL:
            a, b = operands
            if self.value(b) == _NEUTRAL[op]:
                return a
            if self.value(a) == _NEUTRAL[op] and op in ("add", "mul"):
                return b
        node = Node(op, operands, number, whole)
        if node not in self._known:
            self._known[node] = len(self.nodes)
            self.nodes.append(node)
            varies = _INPUTS.get(op, 0)
            for operand in operands:
                varies |= self.varies[operand]
            self.varies.append(varies)
        return self._known[node]

    def constant(self, value: float, whole: bool = False) -> int:
        return self.add("constant", number=float(value), whole=whole)

    def value(self, index: int) -> float | None:
        """That of a constant."""
        node = self.nodes[index]
        return node.number if node.op == "constant" else None

    def extract(self, roots: Sequence[int]) -> list[Node]:
        """Only what the roots need, numbered afresh. The last root must be the latest, and comes last."""
        needed = set(roots)
        for index in range(roots[-1], -1, -1):
            if index in needed:
                needed.update(self.nodes[index].operands)
        renumbered = {old: new for new, old in enumerate(sorted(needed))}
        nodes = (self.nodes[old] for old in renumbered)
        return [Node(op, tuple(renumbered[x] for x in operands), *rest) for op, operands, *rest in nodes]  # type: ignore[arg-type]
