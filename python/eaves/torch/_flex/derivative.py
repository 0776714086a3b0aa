"""Reverse-mode differentiation of a lowered graph, within that graph."""

import math
from collections.abc import Callable, Container

from eaves.torch._flex.graph import COMPARISONS, INT, REAL, Graph
from eaves.torch._flex.terms import Term

# These pass no gradient on, and nor does any integer.
_STEPS = frozenset({*COMPARISONS, "floor", "round", "detach"})


def _share(g: Term, wins: Term, ties: Term) -> Term:
    return wins.of("select", g, ties.of("select", g * 0.5, 0))


def _over_squares(x: Term, other: Term) -> Term:
    """Zero at the origin."""
    squares = x * x + other * other
    return squares.select(x / squares, 0)


# For each operand, its gradient from that of the result `y`, and from the operands.
_RULES: dict[str, tuple[Callable[..., Term] | None, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: g * (-y / b)),
    "remainder": (lambda g, y, a, b: g, lambda g, y, a, b: g * -(a / b).of("floor")),
    "fmod": (lambda g, y, a, b: g, lambda g, y, a, b: g * ((y - a) / b).of("round")),
    "at_least": (lambda g, y, a, b: (b <= a).select(g, 0), lambda g, y, a, b: (a < b).select(g, 0)),
    "at_most": (lambda g, y, a, b: (a <= b).select(g, 0), lambda g, y, a, b: (b < a).select(g, 0)),
    **dict.fromkeys(("cast", "to_bf16", "to_f16"), (lambda g, y, a: g,)),
    "min": (
        lambda g, y, a, b: _share(g, a.of("lt", b), a.of("eq", b)),
        lambda g, y, a, b: _share(g, b.of("lt", a), a.of("eq", b)),
    ),
    "max": (
        lambda g, y, a, b: _share(g, b.of("lt", a), a.of("eq", b)),
        lambda g, y, a, b: _share(g, a.of("lt", b), a.of("eq", b)),
    ),
    "select": (None, lambda g, y, c, a, b: c.of("select", g, 0), lambda g, y, c, a, b: c.of("select", 0, g)),
    "abs": (lambda g, y, a: g * ((-a).of("lt", 0) - a.of("lt", 0)),),
    "sqrt": (lambda g, y, a: g / (y + y),),
    **dict.fromkeys(("exp", "exact_exp"), (lambda g, y, a: g * y,)),
    "expm1": (lambda g, y, a: g * (y + 1),),
    **dict.fromkeys(("tanh", "exact_tanh"), (lambda g, y, a: g - g * (y * y),)),
    "log": (lambda g, y, a: g / a,),
    "log2": (lambda g, y, a: g / (a * math.log(2)),),
    "log10": (lambda g, y, a: g / (a * math.log(10)),),
    "log1p": (lambda g, y, a: g / (a + 1),),
    "sin": (lambda g, y, a: g * a.of("cos"),),
    "cos": (lambda g, y, a: g * -a.of("sin"),),
    "tan": (lambda g, y, a: g * (y * y + 1),),
    "asin": (lambda g, y, a: g / (-(a * a) + 1).of("sqrt"),),
    "acos": (lambda g, y, a: g / -(-(a * a) + 1).of("sqrt"),),
    "sinh": (lambda g, y, a: g * a.of("cosh"),),
    "cosh": (lambda g, y, a: g * a.of("sinh"),),
    "asinh": (lambda g, y, a: g / (a * a + 1).of("sqrt"),),
    "erf": (lambda g, y, a: g * ((-(a * a)).of("exp") * (2 / math.sqrt(math.pi))),),
    "erfc": (lambda g, y, a: g * ((-(a * a)).of("exp") * (-2 / math.sqrt(math.pi))),),
    "acosh": (lambda g, y, a: g / (a * a - 1).of("sqrt"),),
    "atanh": (lambda g, y, a: g / (1 - a * a),),
    "hypot": (lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y)),
    "atan2": (lambda g, y, a, b: g * _over_squares(b, a), lambda g, y, a, b: g * -_over_squares(a, b)),
    "pow": (
        lambda g, y, a, b: g * b.of("select", b * a.of("pow", b - 1), 0),
        lambda g, y, a, b: g * a.of("select", y * a.of("log"), 0),
    ),
}


def differentiate(graph: Graph, root: int, tables: Container[int]) -> tuple[list[int], int]:
    """The scatters into the gradients of these tables, and then the gradient of the score."""
    nodes, active = graph.nodes[: root + 1], set[int]()
    for index, (op, operands, number, type) in enumerate(nodes):
        inherits = type != INT and op not in _STEPS and op != "load" and not active.isdisjoint(operands)
        if op == "score" or (op == "load" and number in tables) or inherits:
            active.add(index)

    given = Term(graph, graph.add("gradient", REAL), None)

    def guarded(term: Term) -> int:
        # A hidden key has no gradient, whatever the slope there.
        return (term if term.node == given.node else given.of("select", term, 0)).node

    gradients, scatters, of_score = {root: given}, [], given.like(0)
    for index in sorted(active, reverse=True):
        if (gradient := gradients.get(index)) is None:
            continue
        op, operands, number, _ = nodes[index]
        if op == "score":
            of_score = gradient
        elif op == "load":
            scatters.append(graph.add("scatter", REAL, *operands, guarded(gradient), number=number))
        else:
            terms = [Term(graph, node, None) for node in (index, *operands)]
            for operand, rule in zip(operands, _RULES[op], strict=True):
                if rule is not None and operand in active:
                    part = rule(gradient, *terms)
                    gradients[operand] = gradients[operand] + part if operand in gradients else part
    return scatters, guarded(of_score)
