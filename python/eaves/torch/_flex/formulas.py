"""torch's element-wise functions, in the few operations that the core has.

Each has torch's name and parameters. Its operands and numbers come as terms of one type, and its result is
wrapped or rounded afterwards. Where torch rounds a narrow float on the way too, `stored` says so.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from eaves._torch.versions import slope_at_bound
from eaves.torch._flex.terms import Term

Formula = Callable[..., Term]


def _op(op: str, x: Term, other: Term | None = None) -> Term:
    return x.of(op) if other is None else x.of(op, other)


def _is_nan(x: Term) -> Term:
    return ~x.equals(x)


def _is_negative(x: Term) -> Term:
    """By its sign bit, so -0 is."""
    return (x < 0) | (1 / x < 0) if x.is_float else x < 0


def _with_sign_of(x: Term, other: Term) -> Term:
    return abs(x) * _is_negative(other).select(x.like(-1), 1)


def _rounding(formula: Formula) -> Formula:
    return lambda x: formula(x) if x.is_float else x


_floor = _rounding(partial(_op, "floor"))
_ceil = _rounding(lambda x: -_floor(-x))
_trunc = _rounding(lambda x: (x < 0).select(_ceil(x), _floor(x)))


def _signs_differ(rest: Term, divisor: Term) -> Term:
    """Whether a remainder is on the other side of zero."""
    return ~rest.equals(0) & ((rest < 0) ^ (divisor < 0))


def _remainder(x: Term, other: Term) -> Term:
    if not x.is_float:
        return x.of("remainder", other)
    rest = x.of("fmod", other)
    return _signs_differ(rest, other).select(rest + other, rest)


def _fmod(x: Term, other: Term) -> Term:
    if x.is_float:
        return x.of("fmod", other)
    rest = _remainder(x, other)
    return _signs_differ(rest, x).select(rest - other, rest)


def _floor_divide(x: Term, other: Term) -> Term:
    if not x.is_float:
        return x.of("floor_divide", other)
    # As Python's: the floor of the exact quotient, which that of the rounded one may exceed.
    rest, plain = x.of("fmod", other), x / other
    near = ((x - rest).stored() / other).stored()
    near = _signs_differ(rest, other).select((near - 1).stored(), near)
    whole = (near - _floor(near) > 0.5).select(_floor(near) + 1, _floor(near))
    return other.equals(0).select(plain, near.equals(0).select(plain * 0, whole)).of("detach")


def _divide(x: Term, other: Term, *, rounding_mode: str | None = None) -> Term:
    if rounding_mode is None:
        return x / other
    if rounding_mode == "floor":
        return _floor_divide(x, other)
    return _trunc((x / other).stored()) if x.is_float else _floor_divide(x - _fmod(x, other), other)


def _power(x: Term, exponent: Term) -> Term:
    """torch takes these exponents apart, and they are far quicker so."""
    match exponent.value:
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return (x * x).stored() * x if x.dtype is torch.bfloat16 else x * x * x
        case 0.5 if x.dtype is not torch.float16:
            return x.of("sqrt")
        case -0.5 if x.dtype is not torch.float16:
            return 1 / x.of("sqrt")
        case -1 if x.is_float:
            return 1 / x
        case -2 if x.is_float:
            return 1 / ((x * x).stored() if x.dtype is torch.bfloat16 else x * x)
    return x.of("pow", exponent)


def _bounded(x: Term, bound: Term, side: str, slope: float) -> Term:
    """At the bound, x has this share of the gradient. The first operand has it all, or in `max` half."""
    if slope == 0.5:
        return x.of("max" if side == "at_least" else "min", bound)
    return x.of(side, bound) if slope else bound.of(side, x)


def _clamp(x: Term, min: Term | None = None, max: Term | None = None, *, by_tensor: bool = False) -> Term:
    slope = slope_at_bound("clamp_min", by_tensor) if x.is_float else 1
    x = x if min is None else _bounded(x, min, "at_least", slope)
    return x if max is None else _bounded(x, max, "at_most", slope)


def _skipping_nan(side: str, x: Term, other: Term) -> Term:
    """`fmax` and `fmin`."""
    extreme = _bounded(x, other, side, slope_at_bound("fmax", True))
    return _is_nan(other).select(x, _is_nan(x).select(other, extreme))


def _x_log_y(x: Term, other: Term) -> Term:
    log = other.of("log").stored()
    return (x.equals(0) & ~_is_nan(other) & ~(abs(log) < math.inf)).select(0, x * log + 0)


def _hardtanh(x: Term, min_val: Term | float = -1.0, max_val: Term | float = 1.0) -> Term:
    return x.like(max_val).of("at_most", x.like(min_val).of("at_least", x))


def _nan_to_num(
    x: Term, nan: Term | None = None, posinf: Term | None = None, neginf: Term | None = None
) -> Term:
    if x.dtype is None or not x.is_float:
        return x
    most = torch.finfo(x.dtype).max
    finite = x.equals(math.inf).select(posinf or most, x.equals(-math.inf).select(neginf or -most, x))
    return _is_nan(x).select(nan or 0, finite)


def _log_add_exp(x: Term, other: Term) -> Term:
    gap = x.equals(other).select(0, x - other)  # Equal infinities have no difference.
    return x.of("max", other) + (-abs(gap)).of("exp").of("log1p")


def _lerp(x: Term, end: Term, weight: Term) -> Term:
    """From the nearer end, so that both are exact."""
    return abs(weight).below(0.5).select(x + weight * (end - x), end + (weight - 1) * (end - x))


def _logit(x: Term, eps: Term | None = None) -> Term:
    if eps is not None:
        x = x.below(eps).select(eps, (1 - eps).below(x).select(1 - eps, x))
    return (x / (1 - x)).of("log")


def _exp_of_minus_abs(x: Term) -> Term:
    """It cannot overflow. Unlike `abs`, the choice has a slope at zero."""
    return x.below(0).select(x, -x).of("exp")


def _sigmoid(x: Term) -> Term:
    small = _exp_of_minus_abs(x)
    return x.below(0).select(small, 1) / (small + 1)


def _log_sigmoid(x: Term) -> Term:
    return x.below(0).select(x, 0) - _exp_of_minus_abs(x).of("log1p")


def _softplus(x: Term, beta: Term | float = 1.0, threshold: Term | float = 20.0) -> Term:
    return x.like(threshold).below(x * beta).select(x, -_log_sigmoid(-(x * beta)) / beta)


def _gelu(x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).of("tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).of("erf") + 1)


def _elu(x: Term, alpha: Term | float = 1.0, input_scale: Term | float = 1.0) -> Term:
    return x.like(0).below(x).select(x, (x.of("at_most", 0) * input_scale).of("expm1") * alpha)


_PLAIN = """sqrt exp expm1 log log2 log10 log1p erf erfc sin cos tan asin acos atan2 hypot sinh cosh tanh
asinh acosh atanh"""

# All their numbers are operands, and are cast to the result's type.
OF_OPERANDS: dict[str, Formula] = {
    **{op: partial(_op, op) for op in _PLAIN.split()},
    "add": lambda x, other, *, alpha=1: x + other * alpha,
    "sub": lambda x, other, *, alpha=1: x - other * alpha,
    "rsub": lambda x, other, *, alpha=1: other - x * alpha,
    "mul": lambda x, other: x * other,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "pow": _power,
    "float_power": _power,
    "neg": lambda x: -x,
    "abs": lambda x: abs(x),
    "sign": lambda x: (x > 0).select(1, (x < 0).select(x.like(-1), 0)),
    "copysign": _with_sign_of,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / x.of("sqrt"),
    "exp2": lambda x: x.like(2).of("pow", x),
    "atan": lambda x: x.of("atan2", 1),
    "deg2rad": lambda x: x * (math.pi / 180),
    "floor": _floor,
    "ceil": _ceil,
    "trunc": _trunc,
    "round": _rounding(partial(_op, "round")),
    "frac": lambda x: x - _trunc(x),
    "minimum": partial(_op, "min"),
    "maximum": partial(_op, "max"),
    "fmin": partial(_skipping_nan, "at_most"),
    "fmax": partial(_skipping_nan, "at_least"),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max, *, by_tensor=False: _clamp(x, None, max, by_tensor=by_tensor),
    "where": lambda condition, input, other: condition.select(input, other),
    "masked_fill": lambda x, mask, value: mask.select(value, x),
    "heaviside": lambda x, values: x.equals(0).select(values, (x > 0).select(x.like(1), 0)),
    "xlogy": _x_log_y,
    "logaddexp": _log_add_exp,
    "bitwise_not": lambda x: ~x,
    "bitwise_and": lambda x, other: x & other,
    "bitwise_or": lambda x, other: x | other,
    "bitwise_xor": lambda x, other: x ^ other,
    "bitwise_left_shift": partial(_op, "shift_left"),
    "bitwise_right_shift": partial(_op, "shift_right"),
    "relu": lambda x: x.like(0).of("at_least", x),
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "hardtanh": _hardtanh,
    "sigmoid": _sigmoid,
    "log_sigmoid": _log_sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "mish": lambda x: x * _softplus(x, threshold=math.inf).of("tanh"),
    "selu": lambda x: _elu(x, 1.6732632423543772) * 1.0507009873554805,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "tanhshrink": lambda x: x - x.of("tanh").stored(),
}

# Their numbers are settings, which beside a narrow float stay f32.
WITH_SETTINGS: dict[str, Formula] = {
    "lerp": _lerp,
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + tensor1 * value * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, *, value=1: x + tensor1 * value / tensor2,
    "logit": _logit,
    "nan_to_num": _nan_to_num,
    "leaky_relu": lambda x, negative_slope=0.01: x.like(0).below(x).select(x, x * negative_slope),
    "elu": lambda x, alpha=1.0: _elu(x, alpha),
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1 / x.like(alpha)),
    "softplus": _softplus,
}

# They give truth values, from operands that are promoted to one type.
PREDICATES: dict[str, Formula] = {
    "lt": lambda x, other: x < other,
    "le": lambda x, other: x <= other,
    "gt": lambda x, other: x > other,
    "ge": lambda x, other: x >= other,
    "eq": lambda x, other: x.equals(other),
    "ne": lambda x, other: ~x.equals(other),
    "isnan": _is_nan,
    "isinf": lambda x: abs(x).equals(math.inf) if x.is_float else _is_nan(x),
    "isfinite": lambda x: abs(x) < math.inf if x.is_float else ~_is_nan(x),
    "signbit": _is_negative,
    "logical_not": lambda x: x.equals(0),
    "logical_and": lambda x, other: x.to(torch.bool) & other.to(torch.bool),
    "logical_or": lambda x, other: x.to(torch.bool) | other.to(torch.bool),
    "logical_xor": lambda x, other: x.to(torch.bool) ^ other.to(torch.bool),
}

FORMULAS: dict[str, Any] = OF_OPERANDS | WITH_SETTINGS | PREDICATES
