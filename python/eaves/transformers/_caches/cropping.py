"""Tries a crop on a copy of one of transformers' layers, so that a refusal leaves the cache as it was."""

import copy
from typing import Any

from torch import Tensor

_TOO_FAR = "cannot crop {} tokens, as a {} layer no longer has the states from before them"


def cropped_copy(layer: Any, argument: int) -> Any:
    """Raises an error for too long a crop, after which the layer itself would go on with too few states."""
    twin = copy.copy(layer)
    for name, value in vars(layer).items():
        # A crop changes counters and dictionaries in place. It only slices the states, so those are shared.
        if isinstance(value, dict) or (isinstance(value, Tensor) and not value.dim()):
            vars(twin)[name] = value.clone() if isinstance(value, Tensor) else value.copy()
    try:
        twin.crop(argument)
    except IndexError:
        raise ValueError(_TOO_FAR.format(abs(argument), "recurrent")) from None
    for kind, is_short in (("sliding", _has_short_window), ("convolutional", _has_short_convolution)):
        if is_short(twin) and not is_short(layer):
            raise ValueError(_TOO_FAR.format(abs(argument), kind))
    return twin


def _has_short_window(layer: Any) -> bool:
    """Whether it holds fewer keys than the next token must see."""
    keys, window = getattr(layer, "keys", None), getattr(layer, "sliding_window", None)
    if not window or keys is None or keys.dim() != 4:
        return False
    return bool(keys.shape[2] < min(layer.get_seq_length(), window - 1))


def _has_short_convolution(layer: Any) -> bool:
    """Whether it holds fewer inputs than the next token's convolution must see."""
    if (seen := getattr(layer, "cumulative_length_linear", None)) is None:
        return False
    return any(
        state is not None and state.shape[-1] < min(seen, layer.conv_kernel_size[index] - 1)
        for index, state in layer.conv_states.items()
    )
