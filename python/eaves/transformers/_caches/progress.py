"""Tracks how far a forward pass has come through a cache's layers, to notice one that stopped part-way.

Lengths cannot tell that, as layers may be pruned to unequal ones. A model on eaves announces when a pass
begins and ends. With any other model, and in compiled code, only the order of the writes shows it. A new pass
has begun when a write repeats, and the previous pass was cut short if the new one comes further than it did.

Most models write their layers in order. One that loops, as Dory does, jumps back to layers that it has
skipped. So how far a pass has come is the number of its jumps, and then its layer.
"""

import sys
from types import FrameType
from typing import Any, TypeAlias

from transformers import PreTrainedModel

from eaves.transformers._deferred import is_traced

Part: TypeAlias = tuple[str, int | str]
"""Names one of a layer's states by its kind, and by its index or name among those of that kind."""

KEYS_AND_VALUES: Part = ("keys and values", 0)
_NO_LIMIT = 1 << 30
_RESET = "call reset() or use a new cache"
_ONE_FOR_BOTH = (
    ". Or both attentions have appended to it: this model needs EncoderDecoderCache(Cache(), Cache())"
)


class Progress:
    """The writes of the latest pass. Its attributes are plain data, and a cache's pickle holds them by name.

    Compiled code keeps up only those that are the same after each step, so that it need not be recompiled.
    """

    def __init__(self) -> None:
        self.end()

    def end(self) -> None:
        """Notes that all layers agree."""
        self.layer = -1
        """The last layer that the pass has written, or -1 before its first write."""
        self.parts: tuple[Part, ...] = ()
        """The states that it has written in that layer."""
        self.first_layer = self.jumps = 0
        self.wrote_recurrent = False
        """Whether it has written a recurrent state in any layer."""
        self.added: dict[int, int | None] = {}
        """The tokens that each layer has gained in it, or None where a crop would not undo the write."""
        self.start = -1
        """The length at which it found its first layer, or -1 if that is not known."""
        self.previous_jumps = self.previous_layer = _NO_LIMIT
        """Where the previous pass stopped, unless that pass is known to have ended."""
        self.previous_parts: tuple[Part, ...] = ()
        self.previous_start, self.previous_wrote_recurrent = -1, True
        self.is_by_model = False
        """Whether a model makes the writes. A caller who fills layers by hand may do so in any order."""
        self.is_open = False
        """Whether a model has announced the pass, and has not returned."""
        self.changes_other_states = False
        """Whether that model also changes states that are not in the cache."""
        self.is_mid_change = False
        """This is set during each change, so that it stays set if the change is interrupted."""

    def begin(self, cache: Any, changes_other_states: bool) -> None:
        """Notes a pass that a model announces."""
        self.check(cache)
        self._next_pass()
        self.is_open = self.is_by_model = True
        self.changes_other_states = changes_other_states

    def _next_pass(self) -> None:
        if self.layer >= 0:
            self.previous_start = self.start if self.is_by_model else sys.maxsize
            self.previous_jumps, self.previous_layer, self.previous_parts = self.jumps, self.layer, self.parts
            self.previous_wrote_recurrent = self.wrote_recurrent
            self._forget_writes()

    def _forget_writes(self) -> None:
        self.layer, self.parts, self.jumps, self.wrote_recurrent, self.added = -1, (), 0, False, {}

    def undone(self) -> None:
        """Notes that the writes of the latest pass have been taken back."""
        self._forget_writes()
        self.is_open = False

    def before_write(self, cache: Any, index: int, part: Part) -> None:
        """Raises an error if this write would go on from an interrupted pass."""
        if self.is_mid_change:
            raise self.error(cache)
        if not 0 <= self.layer <= index or (index == self.layer and part in self.parts):
            if self._is_jump(index):
                self.jumps += 1
                self._check_reach(cache, index, part)
            else:
                self._before_first_write(cache, index)
        if index >= self.previous_layer:
            self._check_reach(cache, index, part)
        self.is_mid_change = True

    def _is_jump(self, index: int) -> bool:
        """Whether a write to an earlier layer belongs to the same pass."""
        is_skipped = self.is_by_model and self.first_layer < index < self.layer and index not in self.added
        return is_skipped and (is_traced() or _running_model() is not None)

    def _check_reach(self, cache: Any, index: int, part: Part) -> None:
        if not self._may_reach(cache, index, part):
            self.is_mid_change = True
            model = _running_model() if self.previous_layer == 0 and not is_traced() else None
            hint = _ONE_FOR_BOTH if model is not None and model.config.is_encoder_decoder else ""
            raise RuntimeError(f"{self.error(cache)}{hint}")

    def after_write(self, index: int, part: Part, tokens: int | None) -> None:
        self.layer, self.parts = index, (*self.parts, part) if index == self.layer else (part,)
        if not is_traced():
            self.added[index] = None if index in self.added else tokens
        self.is_mid_change = False

    def _before_first_write(self, cache: Any, index: int) -> None:
        if is_traced():
            self._next_pass()
            self.start, self.previous_start, self.is_by_model = -1, -1, True
            self.first_layer = index
            return
        if self.layer >= 0 or not self.is_open:  # No model has announced this pass.
            model = _running_model()
            if model is not None and self.is_by_model and self._has_left_layers_behind(cache):
                raise self.error(cache)
            self._next_pass()
            self.is_by_model = model is not None
            if model is not None:
                cache._meet(model)
        self.first_layer, self.start = index, layer_length(cache, index)

    def _may_reach(self, cache: Any, index: int, part: Part) -> bool:
        """Whether a write is sound, given where the previous pass stopped."""
        beyond = (self.jumps - self.previous_jumps) or (index - self.previous_layer)
        if beyond < 0:
            return True
        if beyond == 0:
            kind, _ = part
            # A layer need not compress at every step, and Zamba's steps change recurrent states in place.
            is_in_place = kind == "recurrent" and self.wrote_recurrent and not self.previous_wrote_recurrent
            return part in self.previous_parts or kind == "compressed" or is_in_place or not self.is_by_model
        # The caller may have cropped the layers that were ahead.
        is_level = 0 <= self.start <= self.previous_start and layer_length(cache, index) == self.start
        if self.is_by_model and not is_level:
            return False
        self.previous_jumps = self.previous_layer = _NO_LIMIT
        return True

    def first_added(self) -> tuple[int, int]:
        """The first layer that the pass wrote, and the tokens that it added there."""
        index, tokens = next(iter(self.added.items()))
        return index, tokens or 0

    def _has_grown(self, cache: Any) -> bool:
        """Whether the first layer still holds tokens of the pass. The caller may have cropped them."""
        return bool(self.added) and layer_length(cache, next(iter(self.added))) > self.start

    def _has_left_layers_behind(self, cache: Any) -> bool:
        later = range(self.layer + 1, len(cache.layers))
        return (
            self.start > 0
            and self._has_grown(cache)
            and any(layer_length(cache, index) == self.start for index in later)
        )

    def is_cut_short(self, cache: Any) -> bool:
        """Whether the latest pass is known to have stopped part-way. If not, the next may yet find so."""
        if self.changes_other_states:
            return True
        if not self.is_open or self.layer < 0:
            return self.is_by_model and self._has_left_layers_behind(cache)
        # An open pass is harmless only once the caller has cropped every layer back to where it began.
        lengths = {layer_length(cache, index) for index in range(len(cache.layers))} - {0}
        return not self.can_undo() or self._has_grown(cache) or len(lengths) > (self.start > 0)

    def check(self, cache: Any) -> None:
        if self.is_mid_change or self.is_cut_short(cache):
            raise self.error(cache)

    def can_undo(self) -> bool:
        """Whether cropping would take back all that the latest pass has changed."""
        if self.is_mid_change or self.changes_other_states:
            return False
        return bool(self.added) and None not in self.added.values()

    def error(self, cache: Any) -> RuntimeError:
        if self.is_mid_change:
            cause = "a forward pass, crop or reordering was interrupted or failed in the middle of this cache"
            return RuntimeError(f"{cause}, so its layers no longer agree; {_RESET}")
        cause = "a forward pass was interrupted or failed after it had begun to change this cache"
        if self.can_undo() and not any(cache.is_sliding):
            _, tokens = self.first_added()
            return RuntimeError(f"{cause}; call crop(-{tokens}) to take that pass back, or reset()")
        return RuntimeError(f"{cause}; {_RESET}")

    def last_write(self) -> list[Any] | None:
        """Where the last pass stopped, if only the next can tell that it ended."""
        if self.layer < 0 and self.previous_layer != _NO_LIMIT:
            layer, parts, jumps = self.previous_layer, self.previous_parts, self.previous_jumps
        elif self.layer >= 0 and self.is_by_model:
            layer, parts, jumps = self.layer, self.parts, self.jumps
        else:
            return None
        return [layer, parts, jumps] if jumps else [layer, parts]

    def resume(self, layer: int, parts: list[list[Any]], jumps: int = 0) -> None:
        """Goes on from the `last_write` in a file."""
        self.previous_jumps, self.previous_layer = int(jumps), int(layer)
        self.previous_parts = tuple((kind, which) for kind, which in parts)


def layer_length(cache: Any, index: int) -> int:
    """The tokens that a layer has seen. It is zero for a layer that is missing or does not count them."""
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    return int(layer.get_seq_length()) if hasattr(layer, "get_seq_length") else 0


def _running_model() -> PreTrainedModel | None:
    """The outermost model whose `forward` is on the stack. transformers tells a cache nothing about it."""
    model = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), PreTrainedModel):
            model = frame.f_locals["self"]
        frame = frame.f_back
    return model
