"""Nodes with operators, so that functions and their derivatives read as formulas. And torch's casts."""

from __future__ import annotations

import math

import torch

from eaves._torch.versions import rounds_once
from eaves.torch._flex.graph import F32, F64, INT, REAL, WRAPS, Graph, lacks

# What each of torch's types computes in, and the operation that makes a result fit it.
TYPES: dict[torch.dtype, tuple[str, str | None]] = {
    torch.bool: (INT, "to_bool"),
    torch.uint8: (INT, "to_u8"),
    torch.int8: (INT, "to_i8"),
    torch.uint16: (INT, "to_u16"),
    torch.int16: (INT, "to_i16"),
    torch.uint32: (INT, "to_u32"),
    torch.int32: (INT, "to_i32"),
    torch.int64: (INT, None),
    torch.bfloat16: (F32, "to_bf16"),
    torch.float16: (F32, "to_f16"),
    torch.float32: (F32, None),
    torch.float64: (F64, None),
}
NARROW_FLOATS = (torch.bfloat16, torch.float16)


class Term:
    """A number of torch's type `dtype`, or with None a REAL.

    As inside torch's kernels, the results of its operators are not yet wrapped or rounded to a narrow type.
    `stored` does that.
    """

    __slots__ = ("dtype", "graph", "node")

    def __init__(self, graph: Graph, node: int, dtype: torch.dtype | None) -> None:
        self.graph, self.node, self.dtype = graph, node, dtype

    @classmethod
    def of_number(cls, graph: Graph, number: float, dtype: torch.dtype) -> Term:
        return cls(graph, graph.constant(_fitted(number, dtype), _computed_in(dtype)), dtype)

    @property
    def type(self) -> str:
        return REAL if self.dtype is None else _computed_in(self.dtype)

    @property
    def is_float(self) -> bool:
        return self.type != INT

    @property
    def value(self) -> float | None:
        """That of a constant."""
        return self.graph.value(self.node)

    def like(self, other: Term | float) -> Term:
        """A number as a constant that computes as this does."""
        if isinstance(other, Term):
            return other
        number = _rounded(other, torch.float32) if self.type == F32 else other
        return Term(self.graph, self.graph.constant(number, self.type), self.dtype)

    def of(self, op: str, *others: Term | float) -> Term:
        """The operation with this as its first operand."""
        node = self.graph.add(op, self.type, self.node, *(self.like(x).node for x in others))
        return Term(self.graph, node, self.dtype)

    def stored(self) -> Term:
        """Wrapped or rounded to its type."""
        op = None if self.dtype is None else TYPES[self.dtype][1]
        if op is None or self.dtype is None:
            return self
        return self.of(op) if self.value is None else Term.of_number(self.graph, self.value, self.dtype)

    def to(self, dtype: torch.dtype) -> Term:
        """torch's cast of a stored number."""
        if dtype is self.dtype:
            return self
        if self.value is not None:
            return Term.of_number(self.graph, self.value, dtype)
        if dtype is torch.bool:
            return ~self.equals(0)
        source, target, node = self.graph.nodes[self.node].type, _computed_in(dtype), self.node
        is_direct = source == F64 and dtype in NARROW_FLOATS and rounds_once(dtype)
        if source != target and (source, target) != (F32, F64) and not is_direct:
            node = self.graph.add("to_int" if target == INT else "cast", target, node)
        return Term(self.graph, node, dtype).stored()

    def _compared(self, op: str, other: Term | float, number: int = 0) -> Term:
        node = self.graph.add(op, INT, self.node, self.like(other).node, number=number)
        return Term(self.graph, node, torch.bool)

    def equals(self, other: Term | float) -> Term:
        return self._compared("eq", other)

    def below(self, other: Term | float) -> Term:
        """`<`, to choose between two formulas that meet there."""
        return self._compared("lt", other, 1)

    def select(self, yes: Term | float, no: Term | float) -> Term:
        """`yes` unless this is zero. One of the two must be a term."""
        typed = yes if isinstance(yes, Term) else self.like(no)
        node = self.graph.add("select", typed.type, self.node, typed.like(yes).node, typed.like(no).node)
        return Term(self.graph, node, typed.dtype)

    def __lt__(self, other: Term | float) -> Term:
        return self._compared("lt", other)

    def __le__(self, other: Term | float) -> Term:
        return self._compared("le", other)

    def __gt__(self, other: Term | float) -> Term:
        return self.like(other) < self

    def __ge__(self, other: Term | float) -> Term:
        return self.like(other) <= self

    def __add__(self, other: Term | float) -> Term:
        return self.of("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.of("sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __mul__(self, other: Term | float) -> Term:
        return self.of("mul", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self.of("div", other)

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self * -1

    def __abs__(self) -> Term:
        return self.of("abs")

    def __and__(self, other: Term) -> Term:
        return self.of("and", other)

    def __or__(self, other: Term) -> Term:
        return self.of("or", other)

    def __xor__(self, other: Term) -> Term:
        return self.of("xor", other)

    def __invert__(self) -> Term:
        return (1 if self.dtype is torch.bool else -1) - self


def _computed_in(dtype: torch.dtype) -> str:
    if dtype not in TYPES:
        raise lacks(f"arithmetic in {dtype}")
    return TYPES[dtype][0]


def _fitted(number: float, dtype: torch.dtype) -> float:
    """torch's cast of a number."""
    if dtype is torch.bool:
        return number != 0
    if dtype is torch.float64:
        return float(number)
    if dtype.is_floating_point:
        is_direct = dtype in NARROW_FLOATS and isinstance(number, float) and rounds_once(dtype)
        return _rounded(number if is_direct else _rounded(number, torch.float32), dtype)
    low, count = WRAPS.get(TYPES.get(dtype, (INT, None))[1] or "", (-(2**63), 2**64))
    return ((int(number) if math.isfinite(number) else -(2**63)) - low) % count + low


def _rounded(number: float, dtype: torch.dtype) -> float:
    """To nearest even."""
    if number == 0 or not math.isfinite(number):
        return number
    limits = torch.finfo(dtype)
    step = max(math.ldexp(0.5, math.frexp(number)[1]), limits.tiny) * limits.eps
    size = round(abs(number) / step) * step
    return math.copysign(size if size <= limits.max else math.inf, number)
