"""What a function's tensors stand for: a node for each element, or a captured tensor with some indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eaves.torch._flex.graph import F32, INT, Graph, UnsupportedError, lacks
from eaves.torch._flex.terms import TYPES, Term

# Each element of a row costs its own instructions.
MOST_ELEMENTS = 1024
# These can be read, and then cast to a type that torch computes in.
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


class Trace:
    """What one function has done so far. `tensors` gets those that it reads, and may be shared."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.graph = Graph()
        self.tensors = tensors

    def load(self, tensor: Tensor, indices: Sequence[int]) -> int:
        if not tensor.is_cpu:
            raise ValueError(f"a captured tensor is on {tensor.device}; it must be on the CPU")
        if tensor.dtype not in TYPES and tensor.dtype not in _FP8:
            raise lacks(str(tensor.dtype))
        number = next(
            (index for index, known in enumerate(self.tensors) if known is tensor), len(self.tensors)
        )
        self.tensors[number : number + 1] = [tensor]
        type = F32 if tensor.dtype in _FP8 else TYPES[tensor.dtype][0]
        return self.graph.add("load", type, *indices, number=number)


@dataclass(eq=False)
class Value:
    """A tensor in a function, as it is for one score: mostly a single number, and at most a short row."""

    trace: Trace
    dtype: torch.dtype
    shape: tuple[int, ...]
    # Which of the item, head, query and key it follows from, as bits. Eager torch maps a function over
    # those, and promotes types differently for a tensor that it has mapped.
    axes: int
    known: list[int] | None = None
    # Until its elements are needed, it is a captured tensor, with a node for each axis that is indexed.
    tensor: Tensor | None = None
    indices: list[int | None] = field(default_factory=list)
    # A size or a number under torch.compile, which is promoted as a Python number is.
    symbolic: Any = None

    @classmethod
    def captured(cls, trace: Trace, x: Any) -> Value:
        if isinstance(x, Tensor):
            return cls(trace, x.dtype, tuple(x.shape), 0, tensor=x, indices=[None] * x.dim())
        dtype = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64}.get(type(x), torch.bool)
        return cls(trace, dtype, (), 0, symbolic=x)

    @property
    def nodes(self) -> list[int]:
        """A node for each element, in row-major order."""
        if self.known is None:
            tensor = torch.full((), self.symbolic, dtype=self.dtype) if self.tensor is None else self.tensor
            self.shape = tuple(map(int, self.shape))  # A compiler may have left a length open.
            check_size(self.shape)
            graph, free = self.trace.graph, [axis for axis, at in enumerate(self.indices) if at is None]
            self.known = []
            for place in np.ndindex(*(int(tensor.shape[axis]) for axis in free)):
                rest = (graph.constant(at, INT) for at in place)
                self.known.append(
                    self.trace.load(tensor, [next(rest) if at is None else at for at in self.indices])
                )
        return self.known

    def as_mapped(self) -> Value:
        """Where vmap leaves promotion to torch, a number that it maps counts as a tensor with axes."""
        return replace(self, shape=(1,), known=self.nodes) if self.axes and not self.shape else self

    def terms(self, dtype: torch.dtype, shape: tuple[int, ...] | None = None) -> list[Term]:
        """Its elements, cast and broadcast."""
        own = torch.float32 if self.dtype in _FP8 else self.dtype
        terms = [Term(self.trace.graph, node, own).to(dtype) for node in self.nodes]
        if shape is None or len(terms) == math.prod(shape):
            return terms
        return [terms[at] for at in np.broadcast_to(np.arange(len(terms)).reshape(self.shape), shape).flat]


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MOST_ELEMENTS:
        raise UnsupportedError(
            f"a score_mod or mask_mod computes with a tensor of shape {list(shape)}; "
            f"it must index a captured tensor down to one element, or to a row of at most {MOST_ELEMENTS}"
        )


def mapped(change: Callable[[Any], Any], x: Any) -> Any:
    """A call's arguments, with each single one changed."""
    if type(x) in (tuple, list):
        return type(x)([mapped(change, part) for part in x])
    if type(x) is dict:
        return {name: mapped(change, part) for name, part in x.items()}
    if type(x) is slice:
        return slice(*mapped(change, (x.start, x.stop, x.step)))
    return change(x)


def leaves(x: Any) -> list[Any]:
    found = list[Any]()
    mapped(found.append, x)
    return found
