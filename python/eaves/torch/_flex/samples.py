"""Asks torch what a function gives for some values, by running it on samples as eager FlexAttention would.

So the promotion of types, the shapes and the errors are torch's own, in whichever release.
"""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eaves._torch.versions import unrecorded, vmap_impl
from eaves.torch._flex.graph import lacks
from eaves.torch._flex.values import Value, leaves, mapped

_MOST_KNOWN = 4096
# Past this, a number's size can decide only whether it overflows a type.
_SMALL = 256


class Outcome(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    # Whether it is the first argument itself, as from a cast that changes nothing.
    is_argument: bool


_known: dict[Hashable, Outcome] = {}


def outcome(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    key = function, torch.get_default_dtype(), _kind(args), tuple(kwargs), _kind(tuple(kwargs.values()))
    if (known := _known.get(key)) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        with unrecorded():
            known = _known[key] = _run(function, args, kwargs)
    return known


def _kind(x: Any) -> Hashable:
    if type(x) is Value:
        return x.dtype, _shape(x), x.axes, x.symbolic is None
    if isinstance(x, (tuple, list)):
        return tuple(map(_kind, x))
    if isinstance(x, float):
        return float, math.frexp(x)[1] if math.isfinite(x) else str(x), x < 0
    if isinstance(x, int) and abs(x) > _SMALL:
        return int, x.bit_length(), x < 0
    if not isinstance(x, Hashable):
        raise lacks(f"arithmetic with a {type(x).__name__}")
    return type(x), x


def _shape(x: Value) -> tuple[int, ...]:
    return tuple(map(int, x.shape))


def _run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    values, found = [x for x in leaves((args, kwargs)) if type(x) is Value], list[Outcome]()

    def innermost(spare: Tensor, *samples: Tensor) -> Tensor:
        given = (x if value.symbolic is None else x.item() for x, value in zip(samples, values, strict=True))
        own, named = mapped(lambda x: next(given) if type(x) is Value else x, (args, kwargs))
        result = function(*own, **named)
        if not isinstance(result, Tensor) or not result.is_cpu:
            raise lacks(f"{function.__name__} with these arguments")
        found.append(Outcome(result.dtype, tuple(result.shape), bool(own) and result is own[0]))
        return spare

    call: Callable[..., Any] = innermost
    for axis in reversed(range(4)):
        mapped_axes = (0, *(0 if x.axes >> axis & 1 else None for x in values))
        call = partial(vmap_impl, call, mapped_axes, 0, "error", None)
    samples = (torch.ones(()).to(x.dtype).expand((2,) * x.axes.bit_count() + _shape(x)) for x in values)
    call(torch.ones(2, 2, 2, 2), *samples)
    return found[0]
