"""A function as a list of operations on single numbers, each of which uses only earlier ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# What a value varies by, as bits. The item is left out, since it is the same throughout a tile.
HEAD, QUERY, KEY, DISTANCE, SCORE = 1, 2, 4, 8, 16
_INPUTS = {"head": HEAD, "query": QUERY, "key": KEY, "distance": DISTANCE, "score": SCORE, "gradient": SCORE}

# The type that an operation computes in. An INT is an int64, and a truth value is 0 or 1 of that. Narrower
# types are one of these, and then an operation that wraps or rounds. A REAL is either float, as suits the
# rest of the function.
INT, F32, F64, REAL = "int", "f32", "f64", "real"

COMPARISONS = frozenset({"lt", "le", "eq"})
# The lowest value and the count of values of the type that each of these operations wraps an INT to.
WRAPS = {
    "to_u8": (0, 2**8),
    "to_i8": (-(2**7), 2**8),
    "to_u16": (0, 2**16),
    "to_i16": (-(2**15), 2**16),
    "to_u32": (0, 2**32),
    "to_i32": (-(2**31), 2**32),
}
# The right operand that changes nothing. A float's sum with zero would lose the sign of -0.
_NEUTRAL = {
    **{("mul", type): 1 for type in (INT, F32, F64, REAL)},
    **{("div", type): 1 for type in (F32, F64, REAL)},
    **{(op, INT): 0 for op in ("add", "sub", "or", "xor")},
    **{(op, REAL): 0 for op in ("add", "sub")},
}


class UnsupportedError(NotImplementedError):
    """A function does something that eaves cannot do."""


def lacks(what: str) -> UnsupportedError:
    return UnsupportedError(f"eaves has no {what} in a score_mod or mask_mod")


class Node(NamedTuple):
    op: str
    operands: tuple[int, ...]
    # A constant's value, or the number of the tensor that is read. For a comparison it is 1 if the choice
    # that follows is between two sides that meet, so that it matters little where exactly it falls.
    number: float
    type: str


class Graph:
    """A node is known by its index, and equal ones are made only once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.varies: list[int] = []
        self._known: dict[Node, int] = {}

    def add(self, op: str, type: str, *operands: int, number: float = 0) -> int:
        if (neutral := _NEUTRAL.get((op, type))) is not None:
            a, b = operands
            if self.value(b) == neutral:
                return a
            if self.value(a) == neutral and op not in ("sub", "div"):
                return b
        node = Node(op, operands, number, type)
        if (index := self._known.get(node)) is None:
            index = self._known[node] = len(self.nodes)
            self.nodes.append(node)
            varies = _INPUTS.get(op, 0)
            for operand in operands:
                varies |= self.varies[operand]
            self.varies.append(varies)
        return index

    def constant(self, value: float, type: str) -> int:
        if type == INT:
            return self.add("constant", INT, number=int(value))
        if value == 0 and math.copysign(1, value) < 0:  # It would be taken for the equal constant 0.
            return self.add("mul", type, self.constant(0, type), self.constant(-1, type))
        return self.add("constant", type, number=float(value))

    def value(self, index: int) -> float | None:
        """That of a constant."""
        node = self.nodes[index]
        return node.number if node.op == "constant" else None

    def needed_by(self, roots: Sequence[int]) -> list[int]:
        """The roots and all that they use, in order."""
        needed = set(roots)
        for index in range(max(roots), -1, -1):
            if index in needed:
                needed.update(self.nodes[index].operands)
        return sorted(needed)

    def extract(self, root: int) -> tuple[Node, ...]:
        """Only what the root needs, numbered afresh. It comes last."""
        renumbered = {old: new for new, old in enumerate(self.needed_by([root]))}
        nodes = (self.nodes[old] for old in renumbered)
        return tuple(
            Node(op, tuple(renumbered[x] for x in of), number, type) for op, of, number, type in nodes
        )
