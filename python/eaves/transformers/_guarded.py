"""A cache whose layers change together, or that refuses to go on."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from eaves.transformers._cropping import cropped_copy, length_after_crop
from eaves.transformers._deferred import is_traced
from eaves.transformers._progress import STATES, Progress, length_of


def _is_ours(layer: object) -> bool:
    """Such a layer refuses bad arguments before it changes, and can check a crop."""
    return hasattr(layer, "check_crop")


class GuardedCache(DynamicCache):
    """Notes every change to its layers in a `Progress`."""

    layers: list[Any]
    _progress: Progress

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        progress = self._progress
        progress.before_write(self, layer_idx, STATES)
        while len(self.layers) <= layer_idx and self.layer_class_to_replicate is not None:
            self.layers.append(self.layer_class_to_replicate())
        layer = self.layers[layer_idx]
        if is_traced():
            keys, values = layer.update(key_states, value_states, *args, **kwargs)
            progress.after_write(layer_idx, STATES, None)
            return keys, values
        try:
            keys, values = layer.update(key_states, value_states, *args, **kwargs)
        except (TypeError, ValueError, Warning):
            if _is_ours(layer):
                self._take_pass_back()
            raise
        progress.after_write(layer_idx, STATES, 0 if key_states is None else key_states.shape[-2])
        return keys, values

    def _take_pass_back(self) -> None:
        """After a layer has refused a model's states, undoes those before it if they can be cropped."""
        progress = self._progress
        progress.is_torn = False
        if progress.is_by_model and progress.can_undo():
            with contextlib.suppress(RuntimeError, ValueError):
                self._undo_pass(0)

    def _undo_pass(self, more: int) -> None:
        """Crops what the latest pass added, and `more` tokens from before it."""
        counts = [(self._progress.added.get(index) or 0) + more for index in range(len(self.layers))]
        self._crop_each({index: -count for index, count in enumerate(counts) if count})
        if self._is_empty():
            # The next prompt may have another batch size.
            self.reset()  # type: ignore[no-untyped-call]
        self._progress.forget()
        self._progress.is_open = False

    def _is_empty(self) -> bool:
        return not any(length_of(self, index) for index in range(len(self.layers)))

    def _crop(self, argument: int) -> None:
        progress = self._progress
        if progress.is_torn or progress.is_cut_short(self):
            if not progress.can_undo():
                raise progress.error(self)
            first, added = next(iter(progress.added.items()))
            length = self.layers[first].get_seq_length()
            if (more := length - length_after_crop(length, int(argument)) - (added or 0)) < 0:
                raise progress.error(self)
            self._undo_pass(more)
        else:
            self._crop_each(dict.fromkeys(range(len(self.layers)), argument))

    def _crop_each(self, arguments: dict[int, int]) -> None:
        crops = [(self.layers[index], argument) for index, argument in arguments.items()]
        for argument in {int(argument) for argument in arguments.values()}:
            length_after_crop(1, argument)  # Some releases refuse a positive one.
        for layer, argument in crops:
            if _is_ours(layer):
                layer.check_crop(argument)
            else:
                cropped_copy(layer, argument)
        self._change_each([functools.partial(layer.crop, argument) for layer, argument in crops])

    def _change_each(self, changes: list[Callable[[], object]]) -> None:
        progress = self._progress
        if progress.is_torn:
            raise progress.error(self)
        progress.is_torn = True
        for index, change in enumerate(changes):
            try:
                change()
            except (IndexError, RuntimeError, TypeError, ValueError):
                progress.is_torn = index > 0  # The first layer refuses bad arguments before it changes.
                raise
        progress.is_torn = False

    def _call_each(self, method: str, argument: object) -> None:
        self._change_each([functools.partial(getattr(layer, method), argument) for layer in self.layers])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._call_each("reorder_cache", beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._call_each("batch_select_indices", indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._call_each("batch_repeat_interleave", repeats)


def _noting_progress(method: Callable[..., Any], kind: str) -> Callable[..., Any]:
    """For a method that writes this kind of state, of which a layer may have several by index or by name."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    names, defaults = [x.name for x in parameters], {x.name: x.default for x in parameters}

    @functools.wraps(method)
    def call(cache: GuardedCache, *args: Any, **kwargs: Any) -> Any:
        given = {**defaults, **dict(zip(names, args)), **kwargs}  # noqa: B905
        index, part = given["layer_idx"], (kind, given.get("state_idx", given.get("name", 0)))
        cache._progress.before_write(cache, index, part)
        result = method(cache, *args, **kwargs)
        cache._progress.after_write(index, part, None)
        return result

    return call


# A model counts a token where it changes a convolution's state in place.
_WRITERS = {
    **dict.fromkeys(("update_conv_state", "increase_count"), "conv"),
    "update_recurrent_state": "recurrent",
    "update_compressed_states": "compressed",
}
for _name, _kind in _WRITERS.items():
    if hasattr(DynamicCache, _name):  # Not every release of transformers has each.
        setattr(GuardedCache, _name, _noting_progress(getattr(DynamicCache, _name), _kind))
