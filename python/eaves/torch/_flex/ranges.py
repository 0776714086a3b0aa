"""Bounds on a graph's numbers. They tell which integers a float can hold, and which checks cannot fail.

A float's bounds are those of its finite values: torch leaves the cast of any other to an integer undefined.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from eaves.torch._flex.graph import COMPARISONS, INT, Graph, Node


class Range(NamedTuple):
    low: float
    high: float

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    def has(self, number: float) -> bool:
        return self.low <= number <= self.high

    def is_within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high

    def coarse(self) -> "Range":
        """Widened to powers of two, so that slightly other data gives the same."""
        return Range(-_power_above(-self.low), _power_above(self.high))


ANY, INT64, TRUTH = Range(-math.inf, math.inf), Range(-(2**63), 2**63 - 1), Range(0, 1)
# More than any float's rounding, bf16's included.
_ROUNDING = 1 + 2**-7
_SAME = ("detach", "cast", "to_bf16", "to_f16", "to_int")
_BOUNDED = {
    **dict.fromkeys(("tanh", "exact_tanh", "sin", "cos", "erf", "erfc"), 2),
    **dict.fromkeys(("asin", "acos", "atan2"), 4),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "asinh", "acosh", "atanh"), 1100),
}


class BoundedGraph(Graph):
    """`given` has the range of each input by its name, and of each table by its number."""

    def __init__(self, given: Mapping[str | float, Range]) -> None:
        super().__init__()
        self._given, self._ranges = given, list[Range]()

    def range(self, index: int) -> Range:
        for node in self.nodes[len(self._ranges) : index + 1]:
            self._ranges.append(self._range_of(node, [self._ranges[operand] for operand in node.operands]))
        return self._ranges[index]

    def _range_of(self, node: Node, of: Sequence[Range]) -> Range:
        op, _, number, type = node
        if op in COMPARISONS:
            return TRUTH
        if op == "constant":
            return Range(number, number) if math.isfinite(number) else Range(0, 0)
        if op == "load" or not of:
            found = self._given.get(number if op == "load" else op, ANY)
        elif op == "scatter":
            found = ANY
        elif op == "select":
            found = _hull(of[1:])
        else:
            found = _of_integers(op, *of) if type == INT and op not in _SAME else _of_floats(op, *of)
        if type != INT:
            low, high = found
            return Range(min(low * _ROUNDING, low / _ROUNDING), max(high * _ROUNDING, high / _ROUNDING))
        return Range(int(found.low), int(found.high)) if found.is_within(*INT64) else INT64


def _power_above(number: float) -> float:
    """The least of 0 and the powers of two, with either sign, that is not less."""
    if number == 0 or not abs(number) < 2.0**1000:
        return number if number == 0 else math.inf
    fraction, exponent = math.frexp(number)
    power = math.ldexp(1 if fraction > 0.5 else math.copysign(0.5, fraction), exponent)
    return (
        power if power >= number else power * (2 if power > 0 else 0.5)
    )  # An integer past 2**53 is rounded.


def _hull(ranges: Sequence[Range]) -> Range:
    return Range(min(x.low for x in ranges), max(x.high for x in ranges))


def _corners(function: Callable[[float, float], float], a: Range, b: Range) -> Range:
    results = [function(x, y) for x in a for y in b]
    return ANY if any(x != x for x in results) else Range(min(results), max(results))


def _around(size: float) -> Range:
    return Range(-size, size)


def _of_either(op: str, a: Range, b: Range) -> Range:
    match op:
        case "add":
            return Range(a.low + b.low, a.high + b.high)
        case "sub":
            return Range(a.low - b.high, a.high - b.low)
        case "mul":
            return _corners(lambda x, y: x * y, a, b)
        case "abs":
            return Range(max(a.low, -a.high, 0), a.size)
        case "remainder" | "fmod":
            return _around(b.size)
    return ANY


def _of_floats(op: str, a: Range, b: Range = ANY) -> Range:
    """An operand may be infinite outside its range, and these still hold."""
    match op:
        case _ if op in _SAME:
            return a
        case _ if op in _BOUNDED:
            return _around(_BOUNDED[op])
        case "floor" | "round":
            return Range(a.low - 1, a.high + 1)
        case "min" | "max" | "at_least" | "at_most":
            return _hull([a, b])
        case "div" if not b.has(0):
            return _hull([_corners(lambda x, y: x / y, a, b), Range(0, 0)])
        case "sqrt":
            return Range(0, math.sqrt(a.size))
        case "hypot":
            return Range(0, a.size + b.size)
        case "exp" | "exact_exp" if a.high < 700:
            return Range(0, math.exp(a.high))
        case "fmod":
            return _around(a.size)
    return _of_either(op, a, b)


def _of_integers(op: str, a: Range, b: Range = ANY) -> Range:
    match op:
        case "min":
            return Range(min(a.low, b.low), min(a.high, b.high))
        case "max":
            return Range(max(a.low, b.low), max(a.high, b.high))
        case "floor_divide":
            return _around(a.size) if b.has(0) else _corners(lambda x, y: x // y, a, b)
        case "remainder" if b.low >= 0:
            return Range(0, max(b.high - 1, 0))
        case "wrap":
            return Range(0, b.high)
        case "and" if a.low >= 0 or b.low >= 0:
            return Range(0, min(x.high for x in (a, b) if x.low >= 0))
        case "and" | "or" | "xor":
            limit = 1 << int(max(a.size, b.size)).bit_length()
            return Range(0 if min(a.low, b.low) >= 0 else -limit, limit - 1)
        case "shift_left":
            return _of_either("mul", a, Range(0, 1 << int(min(max(b.high, 0), 64))))
        case "shift_right":
            return Range(min(a.low, 0), max(a.high, 0))
        case "pow":
            size = max(a.size, 1) ** int(min(max(b.high, 0), 64))
            return Range(0 if a.low >= 0 else -size, size)
    return _of_either(op, a, b)
