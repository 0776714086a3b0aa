"""Every function of torch that eaves serves on values, by name. Any other is refused.

tests/test_flex_meaning.py holds each name here to eager torch.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eaves._torch.versions import unrecorded
from eaves.torch._flex import formulas, samples
from eaves.torch._flex.graph import INT, UnsupportedError, lacks
from eaves.torch._flex.indexing import embedding, index
from eaves.torch._flex.terms import NARROW_FLOATS, Term
from eaves.torch._flex.values import Trace, Value, check_size, leaves, mapped

_NUMBERS = (numbers.Real, np.bool_)
# The place and the name of the argument that chooses.
_CONDITIONS = {"where": (0, "condition"), "masked_fill": (1, "mask")}


class Use(NamedTuple):
    """One call of torch's `function`, with values in place of tensors."""

    trace: Trace
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def outcome(self) -> samples.Outcome:
        found = samples.outcome(self.function, self.args, self.kwargs)
        check_size(found.shape)
        return found

    def values(self) -> list[Value]:
        return [x for x in leaves((self.args, self.kwargs)) if type(x) is Value]

    def axes(self) -> int:
        return reduce(operator.or_, (x.axes for x in self.values()))

    def result(self, outcome: samples.Outcome, terms: Any, axes: int | None = None) -> Value:
        nodes = [Term(term.graph, term.node, outcome.dtype).stored().node for term in terms]
        return Value(self.trace, outcome.dtype, outcome.shape, self.axes() if axes is None else axes, nodes)

    def then(self, name: str, *args: Any) -> Value:
        """Another of torch's functions, of which this one is made."""
        result: Value = SERVED[name](Use(self.trace, name, getattr(torch, name), args, {}))
        return result

    def bound(self, formula: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return formula(*args, **kwargs)
        except TypeError as error:
            named = ", ".join(self.kwargs) or "these arguments"
            raise lacks(f"{self.name} with {named}") from error


# Element by element


def _pointwise(use: Use) -> Value:
    outcome, name, args, kwargs = use.outcome(), use.name, use.args, dict(use.kwargs)
    if use.function is Tensor.where:  # The method has the condition second.
        args = (args[1], args[0], *args[2:]) if len(args) > 1 else (kwargs.pop("condition"), *args)
    elif name != "where" and "input" in kwargs:
        args = (kwargs.pop("input"), *args)
    given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    dtype = _promoted(list(given.values())) if name in formulas.PREDICATES else outcome.dtype
    _check_numbers(name, list(given.values()), dtype)
    wide = torch.float32 if dtype in NARROW_FLOATS else dtype
    # torch multiplies and divides narrow floats by one fixed number in f32. vmap may have rounded that first.
    by_fixed = name in ("mul", "div", "floor_divide") and _is_fixed(given.get(1, given.get("other")))
    keeps_fixed = by_fixed and type(args[0]) is Value and bool(args[0].shape or not args[0].axes)

    def terms(place: int | str, x: Any) -> list[Any]:
        if place in _CONDITIONS.get(name, ()):
            return _operand(use, x, torch.bool, outcome)
        if type(x) is not Value and not isinstance(x, _NUMBERS):
            return [x] * math.prod(outcome.shape)
        is_setting = name in formulas.WITH_SETTINGS and type(x) is not Value
        cast = _operand(
            use, x, wide if is_setting or (keeps_fixed and place in (1, "other")) else dtype, outcome
        )
        return [Term(term.graph, term.node, wide if by_fixed else dtype) for term in cast]

    elements = zip(*(terms(place, x) for place, x in given.items()), strict=True)
    formula, count = partial(use.bound, formulas.FORMULAS[name]), len(args)
    if name.startswith("clamp"):
        formula = partial(formula, by_tensor=sum(type(x) is Value for x in given.values()) > 1)
    return use.result(
        outcome, (formula(*x[:count], **dict(zip(kwargs, x[count:], strict=True))) for x in elements)
    )


def _operand(use: Use, x: Any, dtype: torch.dtype, outcome: samples.Outcome) -> list[Term]:
    """A term for each element of the outcome."""
    if type(x) is Value:
        return x.terms(dtype, outcome.shape)
    number = x.item() if isinstance(x, np.generic) else x
    return [Term.of_number(use.trace.graph, number, dtype)] * math.prod(outcome.shape)


def _promoted(operands: list[Any]) -> torch.dtype:
    """The type in which torch compares them."""
    if len(operands) == 1:
        return operands[0].dtype  # type: ignore[no-any-return]
    return samples.outcome(
        torch.mul, tuple(x.as_mapped() if type(x) is Value else x for x in operands), {}
    ).dtype


def _check_numbers(name: str, operands: list[Any], dtype: torch.dtype) -> None:
    """Mostly, a number wraps to the integer type beside it. In these, torch's releases and forms disagree."""
    if name not in ("div", "clamp", "clamp_min", "clamp_max", "hardtanh", "copysign", "xlogy"):
        return
    given: list[Any] = [
        x for x in operands if isinstance(x, numbers.Integral if dtype.is_floating_point else _NUMBERS)
    ]
    own = next(x.dtype for x in operands if type(x) is Value) if dtype.is_floating_point else dtype
    if given and not own.is_floating_point and own is not torch.bool:
        for number in given:
            if not torch.iinfo(own).min <= number <= torch.iinfo(own).max:
                raise lacks(f"{name} of a {own} and {number}, which that type cannot hold,")


def _is_fixed(x: Any) -> bool:
    return type(x) is not Value or (not x.axes and math.prod(x.shape) == 1)


def _reflected(name: str, use: Use) -> Value:
    """Python's operator with a number on its left."""
    (x, other), outcome = use.args, use.outcome()
    if name == "div":
        return use.then("mul", use.then("reciprocal", x), other)
    pairs = zip(*(_operand(use, own, outcome.dtype, outcome) for own in (other, x)), strict=True)
    return use.result(outcome, (formulas.FORMULAS[name](*pair) for pair in pairs))


def _softsign(use: Use) -> Value:
    (x,) = use.values()
    return use.then("div", x, use.then("add", use.then("abs", x), 1))


def _extreme(use: Use) -> Value:
    """`min` and `max`, of two tensors or of all elements of one."""
    if len(use.values()) == 2:
        return _pointwise(use._replace(name=f"{use.name}imum"))
    return _reduction(use._replace(name=f"a{use.name}"))


# Over a row


def _total(terms: list[Term]) -> Term:
    """In pairs, which rounds far less than a running sum."""
    half = len(terms) // 2
    return _total(terms[:half]) + _total(terms[half:]) if half else terms[0]


def _most(op: str, terms: list[Term]) -> Term:
    """Equal extremes share the gradient evenly."""
    most = reduce(lambda a, b: a.of(op, b), terms)
    if not most.is_float or len(terms) < 3:
        return most
    most = most.of("detach")
    zeros = _total([x.equals(most).select(x - most, 0) for x in terms])
    count = _total([x.equals(most).select(x.like(1), 0) for x in terms])
    return (abs(most) < math.inf).select(most - zeros / -count, most)


_REDUCTIONS: dict[str, Callable[[list[Term]], Term]] = {
    "sum": _total,
    "mean": lambda terms: _total(terms) / len(terms),
    "prod": lambda terms: reduce(lambda a, b: (a * b).stored(), terms),
    "amin": partial(_most, "min"),
    "amax": partial(_most, "max"),
    "all": lambda terms: reduce(operator.and_, terms),
    "any": lambda terms: reduce(operator.or_, terms),
}


def _reduction(use: Use) -> Value:
    outcome = use.outcome()

    def over(input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> list[Term]:
        terms = input.terms(torch.bool if use.name in ("all", "any") else outcome.dtype)
        if not terms or (use.name == "prod" and outcome.dtype in NARROW_FLOATS and len(terms) > 2):
            raise lacks(f"{use.name} of {len(terms)} numbers of {outcome.dtype}")
        if dim in ((), []) and use.name in ("all", "any"):
            return terms
        axes = range(len(input.shape)) if dim in (None, (), []) or not input.shape else np.ravel(dim).tolist()
        places = np.moveaxis(np.arange(len(terms)).reshape(input.shape), axes, range(-len(axes), 0))
        rows = places.reshape(math.prod(outcome.shape), -1)
        return [_REDUCTIONS[use.name]([terms[at] for at in row]) for row in rows]

    return use.result(outcome, use.bound(over, *use.args, **use.kwargs))


def _product(use: Use) -> Value:
    """`dot` and `matmul`, of vectors and matrices."""
    outcome, (a, b) = use.outcome(), use.values()[:2]
    if use.kwargs or max(len(a.shape), len(b.shape)) > 2 or not a.shape[-1]:
        raise lacks(f"{use.name} of shapes {list(a.shape)} and {list(b.shape)}, or with keywords")
    depth, (left, right) = a.shape[-1], (x.terms(outcome.dtype) for x in (a, b))
    width = len(right) // depth
    check_size((len(left), width))
    pairs = (
        (left[start : start + depth], right[at::width])
        for start in range(0, len(left), depth)
        for at in range(width)
    )
    return use.result(outcome, (_total(list(map(operator.mul, row, column))) for row, column in pairs))


# Types, constants and the order of elements


def _cast(use: Use) -> Value:
    outcome, x = use.outcome(), use.values()[0]
    if outcome.is_argument:
        return x
    return Value(use.trace, outcome.dtype, x.shape, x.axes, [term.node for term in x.terms(outcome.dtype)])


def detached(x: Value) -> Value:
    graph = x.trace.graph
    types = (graph.nodes[node].type for node in x.nodes)
    nodes = [
        node if type == INT else graph.add("detach", type, node)
        for node, type in zip(x.nodes, types, strict=True)
    ]
    return Value(x.trace, x.dtype, x.shape, x.axes, nodes)


def _filled(place: int, number: float | None, use: Use) -> Value:
    """With `number`, or else with the argument at `place`."""
    outcome, (first, *_) = use.outcome(), use.values()
    if use.name.startswith("new_") and math.prod(outcome.shape) != 1:
        raise lacks(f"{use.name} of more than one element")
    fill: Any = number
    if number is None:
        fill = (
            use.args[place] if len(use.args) > place else use.kwargs.get("fill_value", use.kwargs.get("data"))
        )
    if type(fill) is not Value and not isinstance(fill, _NUMBERS):
        raise lacks(f"{use.name} of a {type(fill).__name__}")
    value = use.result(
        outcome, _operand(use, fill, outcome.dtype, outcome), 0 if use.name == "new_tensor" else first.axes
    )
    return detached(value) if type(fill) is Value else value


def _rearranged(use: Use) -> Any:
    """Runs torch's own function on the elements' nodes."""
    joins = use.name in ("stack", "cat")
    dtype = use.outcome().dtype if joins else use.values()[0].dtype
    if any(isinstance(x, torch.dtype) for x in leaves((use.args, use.kwargs))):
        raise lacks(f"{use.name} as another type")
    if any(x.symbolic is not None for x in use.values()) or (
        len(use.values()) > 1 and not joins and not use.name.endswith("_as")
    ):
        raise lacks(f"{use.name} by a tensor")
    nodes = {x: [term.node for term in x.terms(dtype)] if joins else x.nodes for x in use.values()}
    axes = use.axes() if joins else use.values()[0].axes

    def as_tensor(x: Any) -> Any:
        return torch.tensor(nodes[x], dtype=torch.int64).view(x.shape) if type(x) is Value else x

    def as_value(x: Tensor) -> Value:
        check_size(x.shape)
        return Value(use.trace, dtype, tuple(x.shape), axes, x.flatten().tolist())

    with unrecorded():
        args, kwargs = mapped(as_tensor, (use.args, use.kwargs))
        return mapped(as_value, use.function(*args, **kwargs))


def _indexed(use: Use) -> Any:
    x, entries = use.args
    if x.known is None and x.tensor is not None and len(x.shape) == x.indices.count(None):
        return index(x, entries)
    if len(use.values()) > 1:
        raise UnsupportedError(
            "a score_mod or mask_mod indexes a row that it has computed; index the captured tensor first"
        )
    return _rearranged(use)


def _contiguous(use: Use) -> Value:
    """A row may or may not be copied, so that is taken for a view."""
    x = use.values()[0]
    return x if len(x.shape) < 1 else dataclasses.replace(x)


_CASTS = """to type type_as as_tensor _to_copy cpu bool byte char short int long half bfloat16 float double"""
_VIEWS = (
    "view view_as expand_as reshape flatten squeeze unsqueeze expand transpose permute t T unbind split chunk"
)
# Their results may share memory with their first argument.
VIEWS = frozenset({*_VIEWS.split(), "getitem", "detach", "contiguous"})

SERVED: dict[str, Callable[[Use], Any]] = {
    **dict.fromkeys(formulas.FORMULAS, _pointwise),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(_CASTS.split(), _cast),
    **dict.fromkeys((*_VIEWS.split(), "flip", "stack", "cat"), _rearranged),
    **dict.fromkeys(("min", "max"), _extreme),
    **dict.fromkeys(("dot", "matmul"), _product),
    "softsign": _softsign,
    "detach": lambda use: detached(use.values()[0]),
    "getitem": _indexed,
    "embedding": lambda use: use.bound(embedding, *use.args, **use.kwargs),
    "clone": lambda use: dataclasses.replace(use.values()[0]),
    "positive": lambda use: use.values()[0],
    "contiguous": _contiguous,
    "zeros_like": partial(_filled, 0, 0),
    "ones_like": partial(_filled, 0, 1),
    "full_like": partial(_filled, 1, None),
    "new_zeros": partial(_filled, 0, 0),
    "new_ones": partial(_filled, 0, 1),
    "new_full": partial(_filled, 2, None),
    "new_tensor": partial(_filled, 1, None),
}

# Python's operators, and torch's other names.
_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "div", "pow")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
REFLECTED = {f"__r{name}__": partial(_reflected, function) for name, function in _OPERATORS.items()}
ALIASES = {
    **{f"__{name}__": function for name, function in _OPERATORS.items()},
    **{f"__i{name}__": f"{function}_" for name, function in _OPERATORS.items()},
    **{
        f"__{name}__": name
        for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "getitem", "matmul")
    },
    **{f"arc{name[1:]}": name for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
    "__invert__": "bitwise_not",
    "__pos__": "positive",
    "index": "getitem",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "sgn": "sign",
    "fix": "trunc",
    "clip": "clamp",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
    "expit": "sigmoid",
    "logsigmoid": "log_sigmoid",
    "concat": "cat",
}
