"""The piece of a graph that one of eaves's nodes computes, as crates/eaves-onnx/src/recipe.rs reads it."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True, eq=False)
class Step:
    operator: str
    operands: tuple["Step | ir.Value | None", ...] = ()
    attributes: tuple[float, ...] = ()


# A value of the graph is one of the node's inputs.
Term = Step | ir.Value
Operand = Term | float | list[int] | None


def step(operator: str, *operands: Operand, attributes: Sequence[float] = ()) -> Step:
    terms = (x if x is None or isinstance(x, Term) else constant(x) for x in operands)
    return Step(operator, tuple(terms), tuple(attributes))


def constant(number: float | list[int]) -> Step:
    if isinstance(number, list):
        return Step("Integers", (), tuple(number))
    if isinstance(number, bool):
        return step("Cast", int(number), attributes=[int(ir.DataType.BOOL)])
    return Step("Integer" if isinstance(number, int) else "Float", (), (number,))


def size(x: Term, axis: int) -> Step:
    return step("Size", x, attributes=[axis])


def reshape(x: Term, *shape: int) -> Step:
    return step("Reshape", x, list(shape), attributes=[0])


def transpose(x: Term, *order: int) -> Term:
    """Of the last axes."""
    return x if list(order) == sorted(order) else step("Transpose", x, attributes=order)


def cut(x: Term, axis: int, start: Term | int, end: Term | int) -> Step:
    return step("Slice", x, start, end, axis)


def spell(results: Sequence[Term], first: ir.Value | None = None) -> tuple[list[ir.Value], str]:
    """The node's inputs, which start with `first` if that is given, and its text."""
    inputs = [] if first is None else [first]
    places: dict[Term, int] = dict.fromkeys(inputs, 0)
    steps: dict[Step, None] = {}

    def visit(term: Term | None) -> None:
        if isinstance(term, ir.Value) and term not in places:
            places[term] = len(inputs)
            inputs.append(term)
        elif isinstance(term, Step) and term not in steps:
            for operand in term.operands:
                visit(operand)
            steps[term] = None

    def listed(terms: Sequence[Term | None]) -> str:
        return ",".join("_" if term is None else str(places[term]) for term in terms)

    for result in results:
        visit(result)
    lines: dict[str, int] = {}
    for each in steps:
        line = f"{each.operator} {listed(each.operands)} {','.join(map(repr, each.attributes))}".rstrip()
        places[each] = lines.setdefault(line, len(inputs) + len(lines))
    return inputs, "\n".join([*lines, f"Return {listed(results)}"])
