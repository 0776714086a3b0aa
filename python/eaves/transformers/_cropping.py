"""Finds out whether a layer can be cropped before any is, so that a refusal leaves a cache as it was."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

_TOO_FAR = "cannot crop {} tokens, as a {} layer no longer has the states from before them"


def length_after_crop(length: int, argument: int) -> int:
    """Asks transformers: a positive argument is a length to keep in some releases, and an error in others."""
    stock = DynamicLayer()  # type: ignore[no-untyped-call]
    stock.keys = stock.values = torch.empty(1).expand(length, 1)
    stock.is_initialized = True
    stock.crop(argument)
    return stock.keys.shape[0]


def cropped_copy(layer: Any, argument: int) -> Any:
    """Of one of transformers' layers, which would go on with too few states after too long a crop."""
    twin = copy.copy(layer)
    for name, value in vars(layer).items():
        # Its counters and dictionaries change in place, and its states are only sliced.
        if isinstance(value, dict) or (isinstance(value, Tensor) and not value.dim()):
            vars(twin)[name] = value.clone() if isinstance(value, Tensor) else value.copy()
    try:
        twin.crop(argument)
    except IndexError:
        raise ValueError(_TOO_FAR.format(abs(argument), "recurrent")) from None
    if (kind := _lacking(twin)) and not _lacking(layer):
        raise ValueError(_TOO_FAR.format(abs(argument), kind))
    return twin


def _lacking(layer: Any) -> str | None:
    """The kind of a layer that holds less of its past than the next token needs."""
    keys, window = getattr(layer, "keys", None), getattr(layer, "sliding_window", None)
    is_filled = keys is not None and keys.dim() == 4
    if window and is_filled and layer.keys.shape[2] < min(layer.get_seq_length(), window - 1):
        return "sliding"
    if hasattr(layer, "cumulative_length_linear"):
        for index, state in layer.conv_states.items():
            needed = (
                0 if state is None else min(layer.cumulative_length_linear, layer.conv_kernel_size[index] - 1)
            )
            if needed and state.shape[-1] < needed:
                return "convolutional"
    return None
