"""Switches Whisper back to eaves after word timestamps."""

import functools
from typing import Any

from eaves.transformers._models import is_chosen


@functools.cache
def switch_whisper_back() -> None:
    """Wraps Whisper's `generate`, once. For word timestamps it sets eager attention, and leaves it so."""
    from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

    stock = WhisperGenerationMixin.generate

    @functools.wraps(stock)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        was_chosen = is_chosen(self.config)
        try:
            return stock(self, *args, **kwargs)
        finally:
            if was_chosen:
                self.config._attn_implementation = "eaves"

    WhisperGenerationMixin.generate = generate  # type: ignore[method-assign]
