"""Proves that one of transformers' mask functions is plain causality or a plain window.

The functions are recognised by their code and read through their closures. The `local_size` that comes
with them proves nothing: chunked attention passes it too, and a model may add overlays.
"""

from collections.abc import Callable
from typing import Any

from transformers import masking_utils

Reach = tuple[int | None, int | None]
"""How far back and ahead of its own position a query sees, inclusive. None is without limit."""

_INTERSECTION = masking_utils.and_masks().__code__
_WINDOW_BEHIND = masking_utils.sliding_window_overlay(1).__code__
_WINDOW_AROUND = masking_utils.sliding_window_bidirectional_overlay(1).__code__


def reach_of(function: Callable[..., Any]) -> Reach | None:
    """The band of keys that `function` shows, or None if it is not provably a band."""
    if function is masking_utils.causal_mask_function:
        return None, 0
    if function is masking_utils.bidirectional_mask_function:
        return None, None
    code = getattr(function, "__code__", None)
    if code not in (_INTERSECTION, _WINDOW_BEHIND, _WINDOW_AROUND) or not function.__closure__:
        return None
    captured = function.__closure__[0].cell_contents
    if code is _INTERSECTION:
        return _intersection([reach_of(part) for part in captured])
    if not isinstance(captured, int) or captured < 1:
        return None
    return (captured - 1, None) if code is _WINDOW_BEHIND else (captured, captured)


def _intersection(parts: list[Reach | None]) -> Reach | None:
    bands = [part for part in parts if part is not None]
    if len(bands) < len(parts):
        return None
    return (
        min((back for back, _ in bands if back is not None), default=None),
        min((ahead for _, ahead in bands if ahead is not None), default=None),
    )
