"""Reverse-mode differentiation of a lowered graph, within that graph."""

import math
from collections.abc import Callable, Container

from eaves.torch._flex.graph import Graph

# These pass no gradient on.
_STEPS = frozenset({"floor", "round", "lt", "le", "eq", "and", "or", "xor", "wrap", "detach"})


class _Term:
    """A node with operators, so that the rules read as formulas."""

    def __init__(self, graph: Graph, node: int) -> None:
        self.graph, self.node = graph, node

    def of(self, op: str, *others: "_Term | float") -> "_Term":
        """The operation with this as its first operand."""
        nodes = (x.node if isinstance(x, _Term) else self.graph.constant(x) for x in others)
        return _Term(self.graph, self.graph.add(op, self.node, *nodes))

    def __add__(self, other: "_Term | float") -> "_Term":
        return self.of("add", other)

    def __sub__(self, other: "_Term | float") -> "_Term":
        return self.of("sub", other)

    def __mul__(self, other: "_Term | float") -> "_Term":
        return self.of("mul", other)

    def __truediv__(self, other: "_Term | float") -> "_Term":
        return self.of("div", other)

    def __neg__(self) -> "_Term":
        return self * -1


def _share(g: _Term, wins: _Term, ties: _Term) -> _Term:
    return wins.of("select", g, ties.of("select", g * 0.5, 0))


# For each operand, its gradient from that of the result `y`, and from the operands.
_RULES: dict[str, tuple[Callable[..., _Term] | None, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: g * (-y / b)),
    "remainder": (lambda g, y, a, b: g, lambda g, y, a, b: g * -(a / b).of("floor")),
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
    "exp": (lambda g, y, a: g * y,),
    "expm1": (lambda g, y, a: g * (y + 1),),
    "tanh": (lambda g, y, a: g - g * (y * y),),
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
    "atan2": (lambda g, y, a, b: g * (b / (a * a + b * b)), lambda g, y, a, b: g * (-a / (a * a + b * b))),
    "pow": (
        lambda g, y, a, b: g * b.of("select", b * a.of("pow", b - 1), 0),
        lambda g, y, a, b: g * a.of("select", y * a.of("log"), 0),
    ),
}


def differentiate(graph: Graph, root: int, tables: Container[int]) -> tuple[list[int], int]:
    """The scatters into the gradients of these tables, and then the gradient of the score."""
    nodes, active = graph.nodes[: root + 1], set[int]()
    for index, (op, operands, number, _) in enumerate(nodes):
        inherits = op not in _STEPS and op != "load" and not active.isdisjoint(operands)
        if op == "score" or (op == "load" and number in tables) or inherits:
            active.add(index)

    given = _Term(graph, graph.add("gradient"))

    def guarded(term: _Term) -> int:
        # A hidden key has no gradient, whatever the slope there.
        return (term if term.node == given.node else given.of("select", term, 0)).node

    gradients, scatters, of_score = {root: given}, [], _Term(graph, graph.constant(0))
    for index in sorted(active, reverse=True):
        if (gradient := gradients.get(index)) is None:
            continue
        op, operands, number, _ = nodes[index]
        if op == "score":
            of_score = gradient
        elif op == "load":
            scatters.append(graph.add("scatter", *operands, guarded(gradient), number=number))
        else:
            terms = [_Term(graph, node) for node in (index, *operands)]
            for operand, rule in zip(operands, _RULES[op], strict=True):
                if rule is not None and operand in active:
                    part = rule(gradient, *terms)
                    gradients[operand] = gradients[operand] + part if operand in gradients else part
    return scatters, guarded(of_score)
