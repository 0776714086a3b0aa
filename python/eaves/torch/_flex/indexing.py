"""Indexing into a captured tensor. Nothing is read until an element is used, so its rows may be long."""

import math
import numbers
from typing import Any

import torch

from eaves.torch._flex.graph import INT, lacks
from eaves.torch._flex.values import Value, mapped


def index(x: Value, given: Any) -> Value:
    """`x[given]`, for a value that is still a captured tensor."""
    assert x.tensor is not None
    given = list(given) if isinstance(given, tuple) or _has_values(given) else [given]
    tensor, indices, axes = x.tensor, list(x.indices), x.axes
    free = [axis for axis, known in enumerate(indices) if known is None]
    spare = len(free) - sum(entry is not ... and entry is not None for entry in given)
    if spare < 0 or sum(entry is ... for entry in given) > 1:
        raise IndexError(
            f"a score_mod or mask_mod gives too many indices to a tensor of shape {list(x.shape)}"
        )
    given += [] if any(entry is ... for entry in given) else [...]
    shape, index_rank = list[int](), 0
    for entry in (part for own in given for part in ([slice(None)] * spare if own is ... else [own])):
        if entry is None:
            shape.append(1)
            continue
        axis = free.pop(0)
        if isinstance(entry, slice):
            entry = mapped(_bound, entry)
            if any(bound is not None for bound in (entry.start, entry.stop, entry.step)):
                tensor = tensor[(slice(None),) * axis + (entry,)]
            shape.append(tensor.shape[axis])
        elif type(entry) is Value:
            indices[axis] = _node(entry)
            axes, index_rank = axes | entry.axes, max(index_rank, len(entry.shape))
        elif isinstance(entry, numbers.Integral) and not isinstance(entry, bool):
            indices[axis] = x.trace.graph.constant(int(entry), INT)
        else:
            raise lacks(f"{type(entry).__name__} as an index")
    if index_rank and math.prod(shape) != 1:
        raise lacks("row that is picked by an index with axes")
    return Value(x.trace, x.dtype, (1,) * index_rank + tuple(shape), axes, tensor=tensor, indices=indices)


def embedding(
    input: Value, weight: Value, padding_idx: Any = None, max_norm: Any = None, *_: Any, **options: Any
) -> Value:
    if max_norm is not None or padding_idx not in (None, -1) or options.get("scale_grad_by_freq"):
        raise lacks("embedding with padding_idx, max_norm or scale_grad_by_freq")
    if weight.tensor is None or weight.axes or len(weight.shape) != 2:
        raise lacks("embedding whose weight is not a captured matrix")
    _node(input)
    (row,) = input.terms(torch.int64)
    # Unlike an index, it does not count from the end.
    checked = (row < 0).select(-(2**22) - 1 if weight.shape[0] < 2**22 else -(2**51), row).node
    picked = index(weight, Value(input.trace, torch.int64, (), input.axes, [checked]))
    picked.shape = input.shape + picked.shape
    return picked


def _has_values(given: Any) -> bool:
    """torch takes such a list for a tuple."""
    return isinstance(given, list) and any(type(entry) is Value for entry in given)


def _node(entry: Value) -> int:
    if entry.dtype not in (torch.int32, torch.int64):
        raise IndexError(
            f"a score_mod or mask_mod uses a {entry.dtype} as an index; it must be an int32 or an int64"
        )
    if math.prod(entry.shape) != 1:
        raise lacks(f"index of shape {list(entry.shape)}")
    return entry.nodes[0]


def _bound(x: Any) -> Any:
    if type(x) is Value and x.symbolic is None:
        raise lacks("slice that follows a tensor")
    return x.symbolic if type(x) is Value else x
