"""A cache whose layers change together, or that refuses to go on."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from eaves.transformers._caches.cropping import cropped_copy
from eaves.transformers._caches.layer import Layer
from eaves.transformers._caches.progress import KEYS_AND_VALUES, Progress, layer_length
from eaves.transformers._deferred import is_traced
from eaves.transformers._versions import STATE_WRITERS, length_after_crop


class GuardedCache(DynamicCache):
    """Notes every change to its layers in a `Progress`."""

    layers: list[Any]
    _progress: Progress

    def _meet(self, model: PreTrainedModel) -> None:
        """Learns which model is about to write, or checks it against the one that the states are from."""
        raise NotImplementedError

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        progress = self._progress
        progress.before_write(self, layer_idx, KEYS_AND_VALUES)
        while len(self.layers) <= layer_idx and self.layer_class_to_replicate is not None:
            self.layers.append(self.layer_class_to_replicate())
        layer = self.layers[layer_idx]
        if is_traced():
            keys, values = layer.update(key_states, value_states, *args, **kwargs)
            progress.after_write(layer_idx, KEYS_AND_VALUES, None)
            return keys, values
        try:
            keys, values = layer.update(key_states, value_states, *args, **kwargs)
        except (TypeError, ValueError, Warning):
            if isinstance(layer, Layer):
                self._after_refusal()
            raise
        progress.after_write(layer_idx, KEYS_AND_VALUES, 0 if key_states is None else key_states.shape[-2])
        return keys, values

    def _after_refusal(self) -> None:
        """The layer that has refused its states is unchanged. This crops those before it, if it can."""
        progress = self._progress
        progress.is_mid_change = False
        if progress.is_by_model and progress.can_undo():
            with contextlib.suppress(RuntimeError, ValueError):
                self._undo_pass()

    def _undo_pass(self, more: int = 0) -> None:
        """Crops what the latest pass added, and `more` tokens from before it."""
        counts = [(self._progress.added.get(index) or 0) + more for index in range(len(self.layers))]
        self._crop_each([(layer, -count) for layer, count in zip(self.layers, counts, strict=True) if count])
        if self._is_empty():
            # The next prompt may have another batch size.
            self.reset()  # type: ignore[no-untyped-call]
        self._progress.undone()

    def _is_empty(self) -> bool:
        return not any(layer_length(self, index) for index in range(len(self.layers)))

    def _crop(self, argument: int) -> None:
        """After an interrupt, a crop must take back at least the whole interrupted pass."""
        progress = self._progress
        if not (progress.is_mid_change or progress.is_cut_short(self)):
            return self._crop_each([(layer, argument) for layer in self.layers])
        if progress.can_undo():
            first, added = progress.first_added()
            length = layer_length(self, first)
            if (more := length - length_after_crop(length, argument) - added) >= 0:
                return self._undo_pass(more)
        raise progress.error(self)

    def _crop_each(self, crops: list[tuple[Any, int]]) -> None:
        """Crops each layer by its own argument, once all of them are known to be able to."""
        for argument in {int(argument) for _, argument in crops}:
            length_after_crop(1, argument)  # This raises an error for an argument that transformers refuses.
        for layer, argument in crops:
            if isinstance(layer, Layer):
                layer.check_crop(argument)
            else:
                cropped_copy(layer, argument)
        self._change_each("crop", crops)

    def _change_each(self, method: str, calls: list[tuple[Any, Any]]) -> None:
        """Calls the method of each layer with its argument. If that stops part-way, the cache knows it."""
        progress = self._progress
        if progress.is_mid_change:
            raise progress.error(self)
        progress.is_mid_change = True
        for index, (layer, argument) in enumerate(calls):
            try:
                getattr(layer, method)(argument)
            except (IndexError, RuntimeError, TypeError, ValueError):
                progress.is_mid_change = index > 0  # The first layer refuses bad arguments before it changes.
                raise
        progress.is_mid_change = False

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._change_each("reorder_cache", [(layer, beam_idx) for layer in self.layers])

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_each("batch_select_indices", [(layer, indices) for layer in self.layers])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_each("batch_repeat_interleave", [(layer, repeats) for layer in self.layers])


def _noting_progress(method: Callable[..., Any], kind: str) -> Callable[..., Any]:
    """Wraps a method that writes this kind of state. A layer may have several, by index or by name."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    names, defaults = [x.name for x in parameters], {x.name: x.default for x in parameters}

    @functools.wraps(method)
    def call(cache: GuardedCache, *args: Any, **kwargs: Any) -> Any:
        given = {**defaults, **dict(zip(names, args)), **kwargs}  # noqa: B905
        index, part = given["layer_idx"], (kind, given.get("state_idx", given.get("name", 0)))
        progress = cache._progress
        progress.before_write(cache, index, part)
        result = method(cache, *args, **kwargs)
        if kind == "recurrent":
            progress.wrote_recurrent = True
        progress.after_write(index, part, None)
        return result

    return call


for _name, _kind in STATE_WRITERS.items():
    setattr(GuardedCache, _name, _noting_progress(getattr(DynamicCache, _name), _kind))
