"""Stand-ins for a score and its indices, which record what a function does with them."""

from __future__ import annotations

import copy
import enum
import numbers
from collections.abc import Callable, Iterator, Sequence
from functools import partial, partialmethod
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from eaves.torch._flex.graph import HEAD, Graph, UnsupportedError

# Python's operators, by the names of torch's functions.
_BINARY = {
    **{name: name for name in ("add", "sub", "mul", "pow")},
    "truediv": "div",
    "div": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_ONE_SIDED = {
    **{name: name for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "getitem")},
    "pos": "clone",
    "invert": "bitwise_not",
}
# Each method's function, and whether it swaps the operands.
_METHODS = {
    **{f"__{name}__": (function, False) for name, function in (_BINARY | _ONE_SIDED).items()},
    **{f"__r{name}__": (function, True) for name, function in _BINARY.items()},
}


class Kind(enum.IntEnum):
    """A result has the greatest kind of its operands. Widths are not told apart."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2

    @classmethod
    def of(cls, dtype: Any) -> Kind:
        if dtype in (torch.bool, bool):
            return cls.BOOL
        if dtype is not int and getattr(dtype, "is_complex", False):
            raise UnsupportedError(f"eaves has no {dtype} in a score_mod or mask_mod")
        return cls.INTEGER if dtype is int or not (dtype is float or dtype.is_floating_point) else cls.FLOAT


class Linear(NamedTuple):
    """An integer as `query * q_idx + key * kv_idx + rest`, where the node `rest` has neither index."""

    query: int
    key: int
    rest: int


class Trace:
    """What one function has done so far. `tensors` gets those that it reads, and may be shared."""

    def __init__(self, tensors: list[Tensor], dtype: torch.dtype) -> None:
        self.graph = Graph()
        self.tensors = tensors
        self.dtypes = (torch.bool, torch.int64, dtype)

    def indices(self) -> list[Symbol]:
        item, head, query, key = (
            self.apply(name, kind=Kind.INTEGER) for name in ("item", "head", "query", "key")
        )
        zero = self.lift(0).node
        query.linear, key.linear = Linear(1, 0, zero), Linear(0, 1, zero)
        return [item, head, query, key]

    def apply(self, op: str, *operands: Any, kind: Kind | None = None, number: float = 0) -> Symbol:
        symbols = [self.lift(x) for x in operands]
        kind = max(x.kind for x in symbols) if kind is None else kind
        node = self.graph.add(op, *(x.node for x in symbols), number=number, whole=kind is Kind.INTEGER)
        return Symbol(self, node, kind)

    def lift(self, x: Any) -> Symbol:
        if isinstance(x, Symbol):
            if x.trace is not self:
                raise UnsupportedError("a score_mod or mask_mod uses an index that it kept from another call")
            return x
        if isinstance(x, (torch.SymInt, torch.SymFloat)):
            x = torch.full((), x, dtype=torch.int64 if isinstance(x, torch.SymInt) else torch.float64)
        if isinstance(x, (Tensor, Rest)):
            rest = x if isinstance(x, Rest) else Rest(self, x, [None] * x.dim())
            rest.check_single()
            return self.load(
                rest.tensor, [self.lift(0) if index is None else index for index in rest.indices]
            )
        if not isinstance(x, (numbers.Real, np.bool_)):
            raise UnsupportedError(
                f"eaves cannot compute with a {type(x).__name__} in a score_mod or mask_mod"
            )
        is_bool, is_whole = isinstance(x, (bool, np.bool_)), isinstance(x, numbers.Integral)
        kind = Kind.BOOL if is_bool else Kind.INTEGER if is_whole else Kind.FLOAT
        return self.apply("constant", kind=kind, number=float(x))

    def load(self, tensor: Tensor, indices: Sequence[Symbol]) -> Symbol:
        if not tensor.is_cpu:
            raise ValueError(f"a captured tensor is on {tensor.device}; it must be on the CPU")
        number = next(
            (index for index, known in enumerate(self.tensors) if known is tensor), len(self.tensors)
        )
        self.tensors[number : number + 1] = [tensor]
        return self.apply("load", *indices, kind=Kind.of(tensor.dtype), number=number)


class _Traced:
    """Sends operators, methods and torch's functions to `functions`."""

    trace: Trace
    functions: ClassVar[dict[str, Callable[..., Any]]] = {}
    device = torch.device("cpu")
    # A NumPy scalar then leaves its operators to ours.
    __array_ufunc__ = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = [*args, *(kwargs or {}).values()]
        inner = (x for argument in arguments if isinstance(argument, (tuple, list)) for x in argument)
        first = next(x for x in (*arguments, *inner) if isinstance(x, _Traced))
        name = func.__name__.split(".")[0].removeprefix("special_")
        if func is Tensor.where:
            args = (args[1], args[0], *args[2:])
        return first._call(name, *args, **(kwargs or {}))

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        name, swaps = _METHODS.get(name, (name, False))
        function = self._function(name)
        args = args[::-1] if swaps else args
        if "input" in kwargs and name != "where":
            args = (kwargs.pop("input"), *args)
        if name in ("getitem", "index"):
            return copy.copy(function(self.trace, *args))
        if isinstance(args[0], Rest):
            args[0].check_single(f" for {name}")
        result = function(self.trace.lift(args[0]), *args[1:], **kwargs)
        if not name.endswith("_"):
            return copy.copy(result)  # It may be an operand, which a later change in place must not reach.
        if not isinstance(args[0], Symbol):
            raise UnsupportedError(f"a score_mod or mask_mod cannot change a captured tensor with {name}")
        vars(args[0]).update(vars(result))
        return args[0]

    def _function(self, name: str) -> Callable[..., Any]:
        if (function := self.functions.get(name.removesuffix("_"))) is None:
            raise UnsupportedError(f"eaves has no {name} in a score_mod or mask_mod")
        return function

    def _method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(name, self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._function(name)
        if name == "where":  # The method has the condition second.
            return lambda condition, other: self._call(name, condition, self, other)
        return partial(self._method, name)

    def __bool__(self) -> NoReturn:
        raise UnsupportedError(
            "a score_mod or mask_mod cannot branch on a score or an index with if, and, or, not, min or max; "
            "use torch.where, &, |, ~, torch.minimum or torch.maximum"
        )

    def __float__(self) -> NoReturn:
        raise UnsupportedError(
            "a score or an index is not a Python number; use torch's functions, not math's"
        )

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self._method("floor_divide", other), self._method("remainder", other)

    __hash__ = object.__hash__


for _name in _METHODS:
    setattr(_Traced, _name, partialmethod(_Traced._method, _name))


class Symbol(_Traced):
    """One number for each score."""

    shape = torch.Size()
    ndim = 0

    def __init__(self, trace: Trace, node: int, kind: Kind) -> None:
        self.trace, self.node, self.kind = trace, node, kind
        is_plain = kind is Kind.INTEGER and trace.graph.varies[node] & ~HEAD == 0
        self.linear = Linear(0, 0, node) if is_plain else None

    @property
    def dtype(self) -> torch.dtype:
        return self.trace.dtypes[self.kind]

    def __iter__(self) -> NoReturn:
        raise TypeError("a score or an index is a single number, which cannot be iterated")


class Rest(_Traced):
    """A captured tensor that has yet to get the indices that are None."""

    def __init__(self, trace: Trace, tensor: Tensor, indices: list[Symbol | None]) -> None:
        self.trace, self.tensor, self.indices = trace, tensor, indices
        self.shape = [size for size, index in zip(tensor.shape, indices, strict=True) if index is None]

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def __iter__(self) -> Iterator[Any]:
        return (self._method("getitem", index) for index in range(self.shape[0]))

    def check_single(self, purpose: str = "") -> None:
        if any(size != 1 for size in self.shape):
            raise UnsupportedError(
                f"a score_mod or mask_mod uses a tensor of shape {list(self.shape)}{purpose}; "
                "it must index a captured tensor down to one element"
            )
