"""The operators that multiply two matrices, read as one."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from eaves._onnx.nodes import MICROSOFT, Declined, attribute, name, operand

OPERATORS = ("MatMul", "Einsum", f"{MICROSOFT}.FusedMatMul")
Order = tuple[int, ...]


@dataclass(frozen=True)
class Product:
    """`factor * MatMul(left, right)`. Each order transposes the last axes, and is empty for none."""

    left: ir.Value
    right: ir.Value
    left_order: Order = ()
    right_order: Order = ()
    result_order: Order = ()
    factor: float = 1.0


def read(node: ir.Node, left: ir.Value | None = None) -> Product:
    """An Einsum has its operands in any order. `left` says which is first, or else its result does."""
    a, b = operand(node, 0), operand(node, 1)
    if name(node) == "Einsum":
        return _einsum(node, left)
    if attribute(node, "transBatchA") or attribute(node, "transBatchB"):
        raise Declined("a FusedMatMul transposes its batch")
    a_order, b_order = ((1, 0) if attribute(node, key) else () for key in ("transA", "transB"))
    return Product(a, b, a_order, b_order, (), attribute(node, "alpha", 1.0))


def _order(letters: Sequence[str], wanted: Sequence[str]) -> Order:
    return () if list(letters) == list(wanted) else tuple(map(letters.index, wanted))


def _einsum(node: ir.Node, left: ir.Value | None) -> Product:
    equation = attribute(node, "equation", "").replace(" ", "")
    refusal = Declined(f"the Einsum {equation!r} is no product of matrices")
    parts = equation.replace("->", ",").split(",")
    if all(part.startswith("...") for part in parts):
        parts = [part[3:] for part in parts]
    are_plain = all(part.isalpha() and len(set(part)) == len(part) for part in parts)
    if "->" not in equation or len(parts) != 3 or not are_plain:
        raise refusal
    (a, b, out), values = parts, (operand(node, 0), operand(node, 1))
    if (out[-1] in a) if left is None else (left is values[1]):
        a, b, values = b, a, values[::-1]
    sets = set(a) - set(b), set(b) - set(a), set(a) & set(b) - set(out)
    if any(len(letters) != 1 for letters in sets) or set(out) != (set(a) | set(b)) - sets[2]:
        raise refusal
    row, column, depth = (letters.pop() for letters in sets)
    stack = [letter for letter in (out if left is None else a) if letter not in (row, column, depth)]
    orders = _order(a, [*stack, row, depth]), _order(b, [*stack, depth, column])
    return Product(*values, *orders, _order([*stack, row, column], out))
