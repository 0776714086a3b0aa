"""torch's element-wise functions on symbols, in the few operations that the core has.

Each has torch's name and parameters. The first is a symbol, and the others may be numbers or tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from eaves.torch._flex.graph import DISTANCE, HEAD, KEY, QUERY, SCORE, UnsupportedError
from eaves.torch._flex.symbol import Kind, Linear, Rest, Symbol, Trace

_Function = Callable[..., Any]
_Same = TypeVar("_Same", bound=_Function)


def _named(*names: str) -> Callable[[_Same], _Same]:
    def register(function: _Same) -> _Same:
        Symbol.functions.update(dict.fromkeys(names, function))
        return function

    return register


# Indexing


@_named("getitem", "index")
def _getitem(trace: Trace, x: Any, index: Any) -> Any:
    given = list(index) if isinstance(index, (tuple, list)) else [index]
    if isinstance(x, Symbol):
        if all(entry is None or entry is ... for entry in given):
            return x
        raise IndexError("a score_mod or mask_mod gives a tensor more indices than it has axes")
    whole = x if isinstance(x, Rest) else Rest(trace, x, [None] * x.dim())
    tensor, indices = whole.tensor, list(whole.indices)
    axes = [axis for axis, known in enumerate(indices) if known is None]
    spare = len(axes) - sum(entry is not ... for entry in given)
    entries = [part for entry in given for part in ([slice(None)] * spare if entry is ... else [entry])]
    if spare < 0 or len(entries) > len(axes):
        raise IndexError(
            f"a score_mod or mask_mod gives too many indices to a tensor of shape {list(x.shape)}"
        )
    for axis, entry in zip(axes, entries, strict=False):
        if isinstance(entry, slice):
            tensor = tensor if entry == slice(None) else tensor[(slice(None),) * axis + (entry,)]
        elif (own := trace.lift(entry)).kind is Kind.INTEGER:
            indices[axis] = own
        else:
            raise IndexError(f"a score_mod or mask_mod uses a {own.dtype} as an index; it must be an integer")
    known = [own for own in indices if own is not None]
    return trace.load(tensor, known) if len(known) == len(indices) else Rest(trace, tensor, indices)


@_named("embedding")
def _embedding(
    x: Symbol, weight: Tensor, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Any:
    if max_norm is not None or padding_idx not in (None, -1):
        raise UnsupportedError(
            "eaves has no embedding with padding_idx or max_norm in a score_mod or mask_mod"
        )
    return _getitem(x.trace, weight, _where(_less(x, 0), len(weight), x))


# Arithmetic


def _with_linear(x: Symbol, linear: Linear) -> Symbol:
    """Where the indices cancel, the value follows from their distance, and is the same along a diagonal."""
    if linear.query == -linear.key != 0:
        trace, whole = x.trace, partial(x.trace.graph.add, whole=True)
        scaled = whole("mul", whole("distance"), trace.lift(linear.query).node)
        x = Symbol(trace, whole("add", scaled, linear.rest), x.kind)
    x.linear = linear
    return x


def _sum(op: str, sign: int, x: Symbol, other: Any, *, alpha: Any = 1) -> Symbol:
    y = _mul(x.trace.lift(other), alpha) if alpha != 1 else x.trace.lift(other)
    if op == "add" and x.kind is y.kind is Kind.BOOL:
        return x.trace.apply("max", x, y)
    result = x.trace.apply(op, x, y)
    if x.linear is None or y.linear is None:
        return result
    rest = x.trace.graph.add(op, x.linear.rest, y.linear.rest, whole=True)
    return _with_linear(
        result, Linear(x.linear.query + sign * y.linear.query, x.linear.key + sign * y.linear.key, rest)
    )


_add = _named("add")(partial(_sum, "add", 1))
_sub = _named("sub", "subtract")(partial(_sum, "sub", -1))


@_named("mul", "multiply")
def _mul(x: Symbol, other: Any) -> Symbol:
    y, graph = x.trace.lift(other), x.trace.graph
    result = x.trace.apply("mul", x, y)
    for a, b in ((x, y), (y, x)):
        if a.linear is not None and b.kind is Kind.INTEGER and (factor := graph.value(b.node)) is not None:
            rest = graph.add("mul", a.linear.rest, b.node, whole=True)
            return _with_linear(
                result, Linear(a.linear.query * int(factor), a.linear.key * int(factor), rest)
            )
    return result


@_named("div", "divide", "true_divide")
def _div(x: Symbol, other: Any, *, rounding_mode: str | None = None) -> Symbol:
    y, graph = x.trace.lift(other), x.trace.graph
    if rounding_mode is None and graph.varies[x.node] & SCORE and not graph.varies[y.node] & SCORE:
        # Scores are rounded anyway, and products are far quicker.
        return _mul(x, x.trace.apply("div", 1.0, y))
    quotient = x.trace.apply("div", x, y, kind=Kind.FLOAT)
    if rounding_mode is None:
        return quotient
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f"rounding_mode is {rounding_mode!r}, but must be None, 'floor' or 'trunc'")
    rounded = _floor(quotient) if rounding_mode == "floor" else _trunc(quotient)
    return Symbol(x.trace, rounded.node, max(x.kind, y.kind))


@_named("fmod")
def _fmod(x: Symbol, other: Any) -> Any:
    return _mul(_sign(x), x.trace.apply("remainder", _abs(x), _abs(x.trace.lift(other))))


@_named("pow", "float_power")
def _pow(x: Symbol, exponent: Any) -> Symbol:
    trace, y = x.trace, x.trace.lift(exponent)
    kind, base, power = max(x.kind, y.kind), trace.graph.value(x.node), trace.graph.value(y.node)
    if power in (1, 2, 3, 4):
        return _cast(x if power == 1 else _mul(x, _pow(x, int(power) - 1)), kind)
    if power in (0.5, -0.5, -1, -2) and kind is Kind.FLOAT:
        positive = _unary("sqrt", x) if abs(power) == 0.5 else _pow(x, -power)
        return positive if power > 0 else trace.apply("div", 1.0, positive)
    varies = trace.graph.varies[y.node]
    is_rare = not varies & ~(HEAD | DISTANCE) or not varies & ~(HEAD | QUERY) or varies == KEY
    if base is not None and base > 0 and kind is Kind.FLOAT and not is_rare:
        return _unary("exp", _mul(y, math.log(base)))
    return trace.apply("pow", x, y)


def _unary(op: str, x: Symbol) -> Symbol:
    return x.trace.apply(op, x, kind=Kind.FLOAT)


def _binary(op: str, x: Symbol, other: Any) -> Symbol:
    return x.trace.apply(op, x, other)


def _rounding(op: str, x: Symbol) -> Symbol:
    return x.trace.apply(op, x) if x.kind is Kind.FLOAT else x


_floor = _named("floor")(partial(_rounding, "floor"))
_neg = _named("neg", "negative")(partial(_mul, other=-1))


@_named("abs", "absolute")
def _abs(x: Symbol) -> Symbol:
    return x.trace.apply("abs", x)


@_named("sign", "sgn")
def _sign(x: Symbol) -> Symbol:
    return x.trace.apply("sub", _less(x.trace.lift(0), x), _less(x, 0), kind=x.kind)


@_named("trunc", "fix")
def _trunc(x: Symbol) -> Any:
    return _where(_less(x, 0), _neg(_floor(_neg(x))), _floor(x)) if x.kind is Kind.FLOAT else x


# Comparisons and logic


def _compare(op: str, x: Symbol, other: Any) -> Symbol:
    y = x.trace.lift(other)
    if x.linear and y.linear and x.linear.query - y.linear.query == y.linear.key - x.linear.key != 0:
        x, y = _sub(x, y), x.trace.lift(0)
    return x.trace.apply(op, x, y, kind=Kind.BOOL)


_less = _named("lt", "less")(partial(_compare, "lt"))
_at_most = _named("le", "less_equal")(partial(_compare, "le"))
_equal = _named("eq")(partial(_compare, "eq"))


@_named("logical_not")
def _not(x: Symbol) -> Symbol:
    return x.trace.apply("eq", x, 0, kind=Kind.BOOL)


def _logical(op: str, x: Symbol, other: Any) -> Symbol:
    x, y = _cast(x, Kind.BOOL), _cast(x.trace.lift(other), Kind.BOOL)
    if op == "xor":
        return _not(_equal(x, y))
    return (
        y
        if op == "or" and x.trace.graph.value(x.node) == 0
        else _binary("mul" if op == "and" else "max", x, y)
    )


def _bitwise(op: str, x: Symbol, other: Any) -> Symbol:
    y = x.trace.lift(other)
    if Kind.FLOAT in (x.kind, y.kind):
        raise TypeError(f"a score_mod or mask_mod takes the bitwise {op} of a float")
    return _logical(op, x, y) if x.kind is y.kind is Kind.BOOL else _binary(op, x, y)


@_named("where")
def _where(condition: Any, input: Any, other: Any) -> Symbol:
    x, y = condition.trace.lift(input), condition.trace.lift(other)
    result: Symbol = condition.trace.apply("select", condition, x, y, kind=max(x.kind, y.kind))
    return result


@_named("clamp", "clip")
def _clamp(x: Symbol, min: Any = None, max: Any = None) -> Symbol:
    """At a bound, x has all the gradient, as in torch. `maximum` would halve it."""
    x = x if min is None else _where(_less(x, min), min, x)
    return x if max is None else _where(_less(x.trace.lift(max), x), max, x)


def _extreme(op: str, x: Symbol, other: Any = None) -> Symbol:
    if not isinstance(other, (Symbol, Rest, Tensor)):
        raise UnsupportedError(f"eaves has {op} only of two values in a score_mod or mask_mod")
    return _binary(op, x, other)


@_named("nan_to_num")
def _nan_to_num(x: Any, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Any:
    most = torch.finfo(x.trace.dtypes[Kind.FLOAT]).max
    x = _where(x == math.inf, most if posinf is None else posinf, _where(x.isnan(), nan, x))
    return _where(x == -math.inf, -most if neginf is None else neginf, x)


# Activations


def _minus_abs(x: Symbol) -> Symbol:
    """Its exponential cannot overflow. Unlike `abs`, it has a slope at zero."""
    return _where(_less(x, 0), x, _neg(x))


@_named("sigmoid", "expit")
def _sigmoid(x: Symbol) -> Symbol:
    small = _unary("exp", _minus_abs(x))
    return x.trace.apply("div", _where(_less(x, 0), small, 1.0), _add(small, 1.0))


@_named("log_sigmoid", "logsigmoid")
def _log_sigmoid(x: Symbol) -> Any:
    return _sub(_where(_less(x, 0), x, 0.0), _unary("log1p", _unary("exp", _minus_abs(x))))


@_named("softplus")
def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Symbol:
    return _where(x * beta > threshold, x, _log_sigmoid(x * -beta) / -beta)


@_named("gelu")
def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


# Types and constants


def _cast(x: Symbol, kind: Kind) -> Symbol:
    if kind is Kind.BOOL and x.kind is not kind:
        return _not(_not(x))
    if x.kind is Kind.FLOAT and kind is Kind.INTEGER and x.linear is None:
        return x.trace.apply("detach", _trunc(x), kind=kind)
    cast = Symbol(x.trace, x.node, kind)
    cast.linear = x.linear
    return cast


@_named("to", "type", "type_as", "_to_copy")
def _to(x: Symbol, *args: Any, **kwargs: Any) -> Symbol:
    dtypes = [getattr(argument, "dtype", argument) for argument in (*args, *kwargs.values())]
    dtype = next((own for own in dtypes if isinstance(own, (torch.dtype, type))), None)
    return x if dtype is None else _cast(x, Kind.of(dtype))


@_named("full_like")
def _full_like(x: Symbol, fill_value: Any, *, dtype: Any = None, **_: Any) -> Symbol:
    return _cast(x.trace.lift(fill_value), x.kind if dtype is None else Kind.of(dtype))


@_named("new_full")
def _new_full(x: Symbol, size: Any, fill_value: Any, **options: Any) -> Symbol:
    if any(length != 1 for length in ([size] if isinstance(size, int) else size)):
        raise UnsupportedError(f"a score_mod or mask_mod makes a tensor of shape {size}; it must be a scalar")
    result: Symbol = _full_like(x, fill_value, **options)
    return result


def _same(x: Symbol, *_: Any, **__: Any) -> Symbol:
    return x


_PLAIN = ("sqrt", "exp", "tanh", "log", "log2", "log10", "log1p", "expm1", "erf")
_ANGLES = ("sin", "cos", "tan", "asin", "acos", "sinh", "cosh", "asinh")
# None of these changes a single number.
_RESHAPES = (
    "clone",
    "contiguous",
    "positive",
    "cpu",
    "squeeze",
    "unsqueeze",
    "view",
    "reshape",
    "flatten",
    "item",
)
_REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")
_CASTS = ("bool", "int", "long", "short", "float", "double", "half", "bfloat16")
_OTHERS: dict[str, _Function] = {
    **{op: partial(_unary, op) for op in _PLAIN + _ANGLES},
    **{name: partial(_cast, kind=Kind.of(getattr(torch, name))) for name in _CASTS},
    **{f"logical_{op}": partial(_logical, op) for op in ("and", "or", "xor")},
    **{f"bitwise_{op}": partial(_bitwise, op) for op in ("and", "or", "xor")},
    **{name: partial(_extreme, name[:3]) for name in ("min", "max", "minimum", "maximum")},
    **dict.fromkeys(_RESHAPES + _REDUCTIONS, _same),
    **dict.fromkeys(("all", "any"), lambda x, *_, **__: x.bool()),
    "bitwise_not": lambda x: _not(x) if x.kind is Kind.BOOL else -1 - x,
    "bitwise_left_shift": lambda x, other: x * 2 ** x.trace.lift(other),
    "bitwise_right_shift": lambda x, other: x // 2 ** x.trace.lift(other),
    "gt": lambda x, other: _less(x.trace.lift(other), x),
    "ge": lambda x, other: _at_most(x.trace.lift(other), x),
    "ne": lambda x, other: _not(_equal(x, other)),
    "isnan": lambda x: _not(_equal(x, x)),
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "rsub": lambda x, other: other - x,
    "floor_divide": partial(_div, rounding_mode="floor"),
    "remainder": partial(_binary, "remainder"),
    "reciprocal": lambda x: 1.0 / x,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1.0 / x.sqrt(),
    "exp2": lambda x: 2.0**x,
    "erfc": lambda x: 1 - x.erf(),
    "atan": lambda x: _binary("atan2", x, 1.0),
    "atan2": lambda x, other: _binary("atan2", x.float(), other),
    "atanh": lambda x: (x.log1p() - (-x).log1p()) * 0.5,
    "acosh": lambda x: (x + (x * x - 1).sqrt()).log(),
    "deg2rad": lambda x: x * (math.pi / 180),
    "logit": lambda x, eps=None: (p := x if eps is None else x.clamp(eps, 1 - eps)).log() - (-p).log1p(),
    "xlogy": lambda x, other: _where(x == 0, 0.0, x * x.trace.lift(other).log()),
    "signbit": lambda x: (x < 0) | (1.0 / x < 0),
    "copysign": lambda x, other: abs(x) * _where(x.trace.lift(other).signbit(), -1.0, 1.0),
    "heaviside": lambda x, values: _where(x == 0, values, x > 0),
    "fmax": lambda x, other: _where((x >= other) | x.trace.lift(other).isnan(), x, other),
    "fmin": lambda x, other: _where((x <= other) | x.trace.lift(other).isnan(), x, other),
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + x.trace.lift(tensor1) * tensor2 * value,
    "addcdiv": lambda x, tensor1, tensor2, *, value=1: x + x.trace.lift(tensor1) / tensor2 * value,
    "hypot": lambda x, other: (x * x + other * other).sqrt(),
    "logaddexp": lambda x, other: x.max(x.trace.lift(other)) + (-abs(x - other)).exp().log1p(),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "round": partial(_rounding, "round"),
    "ceil": lambda x: _neg(_floor(-x)),
    "frac": lambda x: x - _trunc(x),
    "masked_fill": lambda x, mask, value: _where(x.trace.lift(mask), value, x),
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "relu": lambda x, inplace=False: _where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: _where(x > 0, x, x * negative_slope),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0, inplace=False: _clamp(x, min_val, max_val),
    "elu": lambda x, alpha=1.0, inplace=False: _where(x > 0, x, alpha * _clamp(x, None, 0).expm1()),
    "celu": lambda x, alpha=1.0, inplace=False: (x / alpha).elu() * alpha,
    "selu": lambda x, inplace=False: x.elu(1.6732632423543772) * 1.0507009873554805,
    "relu6": lambda x, inplace=False: _clamp(x, 0, 6),
    "hardsigmoid": lambda x, inplace=False: (x + 3).relu6() / 6,
    "hardswish": lambda x, inplace=False: x * x.hardsigmoid(),
    "mish": lambda x, inplace=False: x * x.softplus().tanh(),
    "tanhshrink": lambda x: x - x.tanh(),
    "silu": lambda x, inplace=False: x * _sigmoid(x),
    "softsign": lambda x: x / (1 + abs(x)),
    "detach": lambda x: x.trace.apply("detach", x),
    "dim": lambda x: 0,
    "size": lambda x: x.shape,
    "zeros_like": partial(_full_like, fill_value=0),
    "ones_like": partial(_full_like, fill_value=1),
    "new_zeros": partial(_new_full, fill_value=0),
    "new_ones": partial(_new_full, fill_value=1),
    "new_tensor": _full_like,
}
_ALIASES = {
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
    **{f"arc{name[1:]}": name for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
}
Symbol.functions.update(_OTHERS | {alias: _OTHERS[name] for alias, name in _ALIASES.items()})
