"""One layer's keys and values in ordinary tensors, with spare room to grow into."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor

from eaves.transformers._deferred import is_traced

KEYS, VALUES = 0, 1

Reader: TypeAlias = Literal["other code", "latent attention"]
"""Who has needed a layer's states as tensors. It will need them at every step, so they stay out of pages."""


class Tensors:
    """The storage of a layer that is empty, or that cannot be in pages."""

    def __init__(
        self, keys: Tensor | None = None, values: Tensor | None = None, reader: Reader | None = None
    ) -> None:
        self.states = [keys, values]
        self.reader = reader
        self.obstacle: str | None = "it has had no step since it was filled or loaded"
        """Why the latest step could not use pages, whoever reads the states."""
        self._buffers: list[Tensor] = []
        """The states are the first rows of these, if there are any."""

    @property
    def length(self) -> int:
        keys = self.states[KEYS]
        return 0 if keys is None else keys.shape[-2]

    @property
    def batch(self) -> int:
        keys = self.states[KEYS]
        return 0 if keys is None else len(keys)

    @property
    def nbytes(self) -> int:
        memory = [states.untyped_storage() for states in self.states if states is not None]
        return sum({each.data_ptr(): each.nbytes() for each in memory}.values())

    def describe(self) -> str:
        if self.states[KEYS] is None:
            return "empty"
        if self.reader == "latent attention":
            return "one tensor, which latent attention reads in place"
        if self.reader is not None:
            return "tensors, since code other than eaves' attention has used the keys or values"
        return f"tensors, since {self.obstacle or 'the dtype of the keys has changed'}"

    def read(self) -> list[Tensor | None]:
        return self.states

    def hand_out(self, which: int) -> Tensor | None:
        """The keys or values, for other code. The next append moves the states, so these stay as they are."""
        if self.reader is None and any(states is not None for states in self.states):
            self.reader = "other code"
        self._buffers = []
        return self.states[which]

    def assign(self, which: int, states: Tensor | None) -> None:
        self.states[which] = states
        self.hand_out(which)

    def check(self, keys: Tensor, values: Tensor) -> None:
        """Refuses states that cannot be appended."""
        for name, old, new in zip(("keys", "values"), self.states, (keys, values), strict=True):
            if old is not None and (old.shape[:-2] != new.shape[:-2] or old.shape[-1] != new.shape[-1]):
                raise ValueError(
                    f"new {name} must match the cached {tuple(old.shape)} in all but length, "
                    f"got {tuple(new.shape)}"
                )

    def step(self, keys: Tensor, values: Tensor) -> None:
        """Only pages have a short way to append."""

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns all keys and values."""
        old_keys, old_values = self.states
        if (
            old_keys is None
            or old_values is None
            or (old_keys.dtype, old_values.dtype) != (keys.dtype, values.dtype)
            # Neither autograd nor a tracer can follow a write into spare room.
            or is_traced()
            or torch.is_grad_enabled()
        ):
            keys, values, self._buffers = _joined(old_keys, keys), _joined(old_values, values), []
        else:
            key_end, value_end = old_keys.shape[-2] + keys.shape[-2], old_values.shape[-2] + values.shape[-2]
            buffers = self._buffers
            if not buffers or key_end > buffers[KEYS].shape[-2] or value_end > buffers[VALUES].shape[-2]:
                if self.reader == "latent attention" and self.obstacle is None:
                    buffers = _with_room([old_keys, old_values], key_end)
                else:
                    buffers = _with_room([old_keys], key_end) + _with_room([old_values], value_end)
            buffers[KEYS][..., old_keys.shape[-2] : key_end, :] = keys
            buffers[VALUES][..., old_values.shape[-2] : value_end, :] = values
            keys, values = buffers[KEYS][..., :key_end, :], buffers[VALUES][..., :value_end, :]
            self._buffers = buffers
        self.states = [keys, values]
        return keys, values

    def crop(self, length: int) -> None:
        count = self.length - length
        self.states = [None if states is None else states[..., :-count, :] for states in self.states]
        # Other code may still hold the cropped rows. Latent attention keeps nothing from step to step.
        if self.reader != "latent attention":
            self._buffers = []

    def select(self, indices: Tensor) -> None:
        self.states = [None if states is None else states[indices, ...] for states in self.states]
        self._buffers = []


def _joined(old: Tensor | None, new: Tensor) -> Tensor:
    return new.clone() if old is None else torch.cat([old, new], dim=-2)


def _with_room(parts: list[Tensor], rows: int) -> list[Tensor]:
    """A buffer that starts with each part and has half as many `rows` to spare. They lie side by side."""
    *leading, length, _ = parts[0].shape
    widths = [part.shape[-1] for part in parts]
    # An inference tensor could not be written to outside inference mode.
    with torch.inference_mode(False):
        whole = parts[0].new_empty(*leading, rows * 3 // 2, sum(widths))
    buffers = [whole.narrow(-1, sum(widths[:index]), width) for index, width in enumerate(widths)]
    for part, buffer in zip(parts, buffers, strict=True):
        buffer[..., :length, :] = part
    return buffers
