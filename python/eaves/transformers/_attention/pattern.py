"""Proves that one of transformers' mask functions is no more than causality, a window, chunks and packing.

The functions are recognised by their code and read through their closures. The `local_size` that comes
with them proves nothing: windows and chunks both pass it, and a model may add overlays.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

from eaves.transformers._versions import mask_function_code


class Pattern(NamedTuple):
    """A query sees the keys that every field allows. None is without limit."""

    back: int | None = None
    """How far behind its own position a query sees, inclusive."""
    ahead: int | None = None
    """The same ahead of it."""
    chunk: int | None = None
    """The length of the chunks to which attention is confined."""
    documents: Tensor | None = None
    """`[B, L]`, the number of each token's packed document."""
    positions: Tensor | None = None
    """`[B, L]`, the positions in which distances are counted, if not the tokens' indices."""


_INTERSECTION = mask_function_code("and_masks")
_WINDOW_BEHIND = mask_function_code("sliding_window_overlay", 1)
_WINDOW_AROUND = mask_function_code("sliding_window_bidirectional_overlay", 1)
_CHUNKS = mask_function_code("chunked_overlay", 1, None)
_DOCUMENTS = mask_function_code("packed_sequence_mask_function", None)
_BY_POSITIONS = mask_function_code("remap_positions_for_packed_sequence", None, None)


def pattern_of(function: Callable[..., Any]) -> Pattern | None:
    """What `function` shows, in distances between indices; or None if that is not provably a pattern."""
    pattern = _read(function)
    if pattern is None or pattern.positions is None:
        return pattern
    documents, positions = pattern.documents, pattern.positions
    if documents is None or documents.shape != positions.shape:
        return None
    # Where positions rise by one within each document, their distances are those of the indices.
    consecutive = (positions.diff() == 1) | (documents.diff() != 0)
    return pattern._replace(positions=None) if consecutive.all() else None


def _read(function: Callable[..., Any]) -> Pattern | None:
    if function is masking_utils.causal_mask_function:
        return Pattern(ahead=0)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    code = getattr(function, "__code__", None)
    if code is _INTERSECTION:
        return _intersection([_read(part) for part in _captured(function)[0]])
    if code is _WINDOW_BEHIND or code is _WINDOW_AROUND:
        (size,) = _captured(function)
        if _is_length(size):
            return Pattern(back=size - 1) if code is _WINDOW_BEHIND else Pattern(back=size, ahead=size)
    elif code is _CHUNKS:
        size, left_padding = _captured(function)
        if _is_length(size) and not left_padding.any():
            return Pattern(chunk=size)
    elif code is _DOCUMENTS:
        (documents,) = _captured(function)
        if (documents.diff() >= 0).all():
            return Pattern(documents=documents)
    elif code is _BY_POSITIONS:
        inner, positions = _captured(function)
        band = _read(inner)
        if band is not None and all(field is None for field in (band.chunk, band.documents, band.positions)):
            return band._replace(positions=positions)
    return None


def _captured(function: Callable[..., Any]) -> list[Any]:
    """The variables of a closure, in the order of their names."""
    return [cell.cell_contents for cell in function.__closure__ or ()]


def _is_length(size: object) -> bool:
    return isinstance(size, int) and size >= 1


def _intersection(parts: list[Pattern | None]) -> Pattern | None:
    patterns = [part for part in parts if part is not None]
    if len(patterns) < len(parts):
        return None
    backs, aheads, *others = (
        [part[field] for part in patterns if part[field] is not None] for field in range(len(Pattern._fields))
    )
    if any(len(values) > 1 for values in others):
        return None
    fields: list[Any] = [min(backs, default=None), min(aheads, default=None)]  # type: ignore[type-var]
    return Pattern(*fields, *(values[0] if values else None for values in others))
