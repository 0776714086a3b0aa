"""Stand-ins for a score and its indices, and the mode that records what a function does with them."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from eaves._torch import versions
from eaves.torch._flex import formulas, functions
from eaves.torch._flex.graph import UnsupportedError, lacks
from eaves.torch._flex.terms import NARROW_FLOATS
from eaves.torch._flex.values import MOST_ELEMENTS, Trace, Value, leaves, mapped

_MOST_NODES = 8192
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# A stand-in answers these by itself.
_QUESTIONS = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "element_size", "result_type", "layout"}
    | {"device", "is_cpu", "is_cuda", "is_floating_point", "is_complex", "is_nested", "requires_grad"}
)
_NUMBER = "a score or an index is not a Python number; use torch's functions, not math's"
_REFUSALS = {
    "__bool__": "a score_mod or mask_mod cannot branch on a score or an index with if, and, or, not, min or "
    "max; use torch.where, &, |, ~, torch.minimum or torch.maximum",
    **dict.fromkeys(("__float__", "__int__", "__index__", "__array__", "item", "tolist", "numpy"), _NUMBER),
}


class Symbol(Tensor):
    """One value for each score. It has no data, so whatever gets past the `Recorder` is refused."""

    value: Value
    # Symbols that share memory share this list, which gets an entry for each change in place.
    changes: list[None]
    # How many of those its value has had.
    changes_seen: int

    __torch_function__ = versions.disabled_torch_function

    @classmethod
    def of(cls, value: Value, base: Symbol | None = None, dtype: torch.dtype | None = None) -> Symbol:
        symbol: Symbol = versions.make_wrapper_subclass(
            cls, value.shape, [0] * len(value.shape), dtype=dtype or value.dtype, device="cpu"
        )
        symbol.value, symbol.changes = value, [] if base is None else base.changes
        symbol.changes_seen = len(symbol.changes)
        return symbol

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise UnsupportedError(
            f"eaves cannot follow {func} on a score or an index outside Python's own calls"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a traced {self.value.dtype} of shape {list(self.value.shape)}>"


class Recorder(TorchFunctionMode):
    """Sees each of torch's functions that a score_mod or mask_mod calls, on symbols or not."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace, self.had_gradients = trace, torch.is_grad_enabled()
        # Whether a symbol went through an `autograd.Function`, whose backward is then not seen.
        self.hides_a_backward = False
        self._captured: list[Tensor] = []
        self._borrowed: list[tuple[Tensor, str]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), dict(kwargs or {})
        given = leaves((args, kwargs))
        if not any(type(x) is Symbol for x in given):
            self._check_plain(name, args, kwargs)
            return func(*args, **kwargs)
        if name in _QUESTIONS:
            return func(*args, **kwargs)
        if name in _REFUSALS:
            raise UnsupportedError(_REFUSALS[name])
        if name == "dropout" and not _draws(name, args, kwargs):
            return args[0]

        in_place = kwargs.pop("inplace", False) or (name.endswith("_") and not name.endswith("__"))
        if in_place:
            name, func = name.removesuffix("_"), _out_of_place(name, func)
        serve = functions.SERVED.get(name) or functions.REFLECTED.get(name)
        if serve is None or kwargs.pop("out", None) is not None:
            raise lacks(name if serve is None else f"{name} with out")
        use = functions.Use(self.trace, name, func, *mapped(self.lift, (tuple(args), kwargs)))
        result = self._changed(use, args[0]) if in_place else serve(use)
        if len(self.trace.graph.nodes) > _MOST_NODES:
            raise UnsupportedError(f"a score_mod or mask_mod has more than {_MOST_NODES} operations")
        return self._symbols(name, result, given[0], in_place)

    def lift(self, x: Any) -> Any:
        """The value of a tensor, or of a number that a compiler has left open."""
        if type(x) is not Symbol:
            if isinstance(x, Tensor):
                self._captured.append(x)
                if (contents := _if_borrowed(x)) is not None:
                    self._borrowed.append((x, contents))
            return Value.captured(self.trace, x) if isinstance(x, (Tensor, *_SYMBOLIC)) else x
        if x.value.trace is not self.trace:
            raise UnsupportedError("a score_mod or mask_mod uses an index that it kept from another call")
        if x.changes_seen != len(x.changes):
            raise lacks("use of a tensor after a change in place through another view of it")
        return x.value

    def check_borrowed(self) -> None:
        """NumPy changes a tensor's memory without a word to torch."""
        if any(_if_borrowed(x) != contents for x, contents in self._borrowed):
            raise UnsupportedError("a score_mod or mask_mod changes a NumPy array after it has used it")

    def _symbols(self, name: str, result: Any, first: Any, in_place: bool) -> Any:
        is_symbol = type(first) is Symbol
        if self.had_gradients and not torch.is_grad_enabled():
            # An `autograd.Function` turns this off too, and `torch.no_grad()` does not.
            self.hides_a_backward |= not versions.is_forward_grad_enabled()
            if in_place:
                raise lacks(f"{name} in place while gradients are off")
            if not (is_symbol and result is first.value):
                result = mapped(functions.detached, result)
        if in_place:
            first.changes.append(None)
            first.value, first.changes_seen = result, len(first.changes)
        if is_symbol and result is first.value:
            return first
        base = first if is_symbol and name in functions.VIEWS else None
        return mapped(lambda value: Symbol.of(value, base), result)

    def _changed(self, use: functions.Use, target: Any) -> Value:
        """What a function leaves in `target`, which keeps its type and shape."""
        if type(target) is not Symbol:
            raise UnsupportedError(
                f"a score_mod or mask_mod cannot change a captured tensor with {use.name}_"
            )
        if use.name not in formulas.FORMULAS:
            raise lacks(f"{use.name}_")
        own = target.value
        # vmap has no rule of its own for these in place, and may then round otherwise or lose the change.
        is_mixed = any(x.dtype is not own.dtype for x in use.values())
        if use.name.startswith(("bitwise", "floor_divide", "remainder")) and (
            is_mixed or own.dtype in NARROW_FLOATS
        ):
            raise lacks(f"{use.name}_ of a narrow float, or with a tensor of another type,")
        args, kwargs = mapped(lambda x: x.as_mapped() if type(x) is Value else x, (use.args, use.kwargs))
        result = functions.SERVED[use.name](use._replace(args=args, kwargs=kwargs))
        if result.shape not in (own.shape, own.shape or (1,)) or not torch.can_cast(result.dtype, own.dtype):
            raise RuntimeError(
                f"{use.name}_ cannot put a {result.dtype} of shape {list(result.shape)} "
                f"into a {own.dtype} of shape {list(own.shape)}"
            )
        return Value(self.trace, own.dtype, own.shape, result.axes, [x.node for x in result.terms(own.dtype)])

    def _check_plain(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """A call without symbols runs just once, and now. Captured tensors are read only afterwards."""
        if _draws(name, args, kwargs):
            raise UnsupportedError(
                f"eaves has no random numbers in a score_mod or mask_mod, and {name} draws them; "
                "draw a tensor beforehand, and index it"
            )
        in_place = name.endswith("_") and not name.endswith("__")
        changed = args[:1] if in_place or name in ("__setitem__", "__set__") or kwargs.get("inplace") else ()
        for target in leaves((changed, kwargs.get("out"))):
            if isinstance(target, Tensor) and any(versions.is_alias_of(target, x) for x in self._captured):
                raise UnsupportedError(
                    f"a score_mod or mask_mod changes a captured tensor with {name} after it has used it"
                )


def _if_borrowed(x: Tensor) -> str | None:
    """The contents of a small tensor whose memory is another library's."""
    if type(x) is not Tensor or not x.is_cpu or not versions.has_storage(x) or versions.has_dispatch_mode():
        return None
    is_borrowed = x.numel() <= MOST_ELEMENTS and not x.untyped_storage().resizable()
    return repr(x.tolist()) if is_borrowed else None


def _name_of(func: Any) -> str:
    name: str = func.__name__
    if name == "__get__":  # A property's.
        name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
    name = name.split(".")[0].removeprefix("special_")
    plain = name.removesuffix("_")
    return functions.ALIASES.get(name) or (functions.ALIASES.get(plain, plain) + name[len(plain) :])


def _out_of_place(name: str, func: Any) -> Any:
    if not name.endswith("_"):  # It had `inplace=True`.
        return func
    plain = name.removesuffix("_")
    return getattr(Tensor, plain, None) or getattr(torch.nn.functional, plain, func)


def _draws(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if "dropout" in name and (kwargs.get("training") is False or kwargs.get("p") == 0):
        return False
    return _is_random(name)


@functools.cache
def _is_random(name: str) -> bool:
    # The functions that torch writes in Python have no tags.
    if "dropout" in name or name in ("gumbel_softmax", "kaiming_uniform_"):
        return True
    operator: Any = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = operator.overloads() if hasattr(operator, "overloads") else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, own).tags for own in overloads)
