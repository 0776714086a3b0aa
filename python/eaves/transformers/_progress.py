"""How far a forward pass has come through a cache's layers, so that one which stopped part-way is noticed.

Lengths cannot tell, as layers may be pruned to unequal ones. A model on eaves says when a pass begins and
ends. With any other, and in compiled code, only the order of the writes shows it: a pass has begun when a
write repeats, and the one before was cut short if this one comes further.

Pickles name `Progress` by this module, and hold its attributes.
"""

import sys
from types import FrameType
from typing import Any, TypeAlias

from transformers import PreTrainedModel

from eaves.transformers._deferred import is_traced

Part: TypeAlias = tuple[str, int | str]
"""The kind of a layer's state, and which of that kind."""

STATES: Part = ("keys and values", 0)
_ANYWHERE = 1 << 30
_ONE_FOR_BOTH = (
    ". Or both attentions have appended to it: this model needs EncoderDecoderCache(Cache(), Cache())"
)
_STOPPED = "a forward pass was interrupted or failed after it had begun to change this cache"


def running_model() -> PreTrainedModel | None:
    """The outermost model whose `forward` is calling. transformers tells a cache nothing about it."""
    model = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "forward" and isinstance(
            own := frame.f_locals.get("self"), PreTrainedModel
        ):
            model = own
        frame = frame.f_back
    return model


class Progress:
    """Of the latest pass. Compiled code keeps only the fields that are the same after each step."""

    def __init__(self) -> None:
        self.end()

    def end(self) -> None:
        """Takes it that all layers agree."""
        self.layer = -1
        """The last that the pass has written, and in `parts` which of its states."""
        self.parts: tuple[Part, ...] = ()
        self.limit = _ANYWHERE
        """The same for the pass before, unless that is known to have ended."""
        self.limit_parts: tuple[Part, ...] = ()
        self.added: dict[int, int | None] = {}
        """The tokens that each layer has gained; None where a crop would not undo it."""
        self.start = self.earlier_start = -1
        """The length at which the pass, and the one before, found their first layer."""
        self.is_by_model = self.is_open = False
        """A pass is open from when its model begins it until it returns."""
        self.is_unseen = False
        """Whether the open pass also changes states that are not in the cache."""
        self.is_torn = False
        """Set during each change, so that it stays set if one is interrupted."""

    def begin(self, cache: Any) -> None:
        self.check(cache)
        self._turn()
        self.is_open = self.is_by_model = True

    def _turn(self) -> None:
        if self.layer >= 0:
            self.earlier_start = self.start if self.is_by_model else sys.maxsize
            self.limit, self.limit_parts = self.layer, self.parts
        self.forget()

    def forget(self) -> None:
        """Leaves the latest pass out of account."""
        self.layer, self.parts, self.added = -1, (), {}

    def before_write(self, cache: Any, index: int, part: Part) -> None:
        if self.is_torn:
            raise self.error(cache)
        if not 0 <= self.layer <= index or (index == self.layer and part in self.parts):
            self._before_first_write(cache, index)
        if index >= self.limit and not self._may_reach(cache, index, part):
            self.is_torn = True
            if self.limit == 0 and not is_traced() and (model := running_model()):
                hint = _ONE_FOR_BOTH if model.config.is_encoder_decoder else ""
                raise RuntimeError(f"{self.error(cache)}{hint}")
            raise self.error(cache)
        self.is_torn = True

    def after_write(self, index: int, part: Part, tokens: int | None) -> None:
        self.layer, self.parts = index, (*self.parts, part) if index == self.layer else (part,)
        if not is_traced():
            self.added[index] = None if index in self.added else tokens
        self.is_torn = False

    def _before_first_write(self, cache: Any, index: int) -> None:
        if is_traced():
            self._turn()
            self.start, self.earlier_start, self.is_by_model = -1, -1, True
            return
        if self.layer >= 0 or not self.is_open:
            model = running_model()
            if model is not None and self.is_by_model and self._has_left_layers_behind(cache):
                raise self.error(cache)
            self._turn()
            self.is_by_model = model is not None
            if model is not None:
                cache._meet(model)
        self.start = length_of(cache, index)

    def _may_reach(self, cache: Any, index: int, part: Part) -> bool:
        if index == self.limit:
            # A layer need not compress at every step.
            return part in self.limit_parts or part[0] == "compressed" or not self.is_by_model
        # The caller may have cropped the layers that were ahead.
        is_level = 0 <= self.start <= self.earlier_start and length_of(cache, index) == self.start
        if self.is_by_model and not is_level:
            return False
        self.limit = _ANYWHERE
        return True

    def _has_grown(self, cache: Any) -> bool:
        return bool(self.added) and length_of(cache, next(iter(self.added))) > self.start

    def _has_left_layers_behind(self, cache: Any) -> bool:
        later = range(self.layer + 1, len(cache.layers))
        return (
            self.start > 0
            and self._has_grown(cache)
            and any(length_of(cache, i) == self.start for i in later)
        )

    def is_cut_short(self, cache: Any) -> bool:
        """Whether that is known of the latest pass. If not, the next may yet find it out."""
        if self.is_unseen:
            return True
        if not self.is_open or self.layer < 0:
            return self.is_by_model and self._has_left_layers_behind(cache)
        lengths = {length_of(cache, index) for index in range(len(cache.layers))} - {0}
        return not self.can_undo() or self._has_grown(cache) or len(lengths) > (self.start > 0)

    def check(self, cache: Any) -> None:
        if self.is_torn or self.is_cut_short(cache):
            raise self.error(cache)

    def can_undo(self) -> bool:
        return not (self.is_torn or self.is_unseen) and bool(self.added) and None not in self.added.values()

    def error(self, cache: Any) -> RuntimeError:
        if self.is_torn:
            cause = "a forward pass, crop or reordering was interrupted or failed in the middle of this cache"
            return RuntimeError(f"{cause}, so its layers no longer agree; call reset() or use a new cache")
        remedy = "call reset() or use a new cache"
        if self.can_undo() and not any(cache.is_sliding):
            remedy = f"call crop(-{next(iter(self.added.values()))}) to take that pass back, or reset()"
        return RuntimeError(f"{_STOPPED}; {remedy}")

    def unverified(self) -> list[Any] | None:
        """For a file: where the latest pass stopped, if only the next can tell whether that was its end."""
        if self.layer < 0 and self.limit != _ANYWHERE:
            return [self.limit, self.limit_parts]
        return [self.layer, self.parts] if self.layer >= 0 and self.is_by_model else None

    def resume(self, layer: int, parts: list[list[Any]]) -> None:
        self.limit, self.limit_parts = int(layer), tuple((kind, which) for kind, which in parts)


def length_of(cache: Any, index: int) -> int:
    """Zero for a layer that does not count its tokens."""
    layer = cache.layers[index] if index < len(cache.layers) else None
    return int(layer.get_seq_length()) if hasattr(layer, "get_seq_length") else 0  # type: ignore[union-attr]
