"""Tells the user when Whisper's `generate` turns eaves off."""

import functools
import warnings
from typing import Any


@functools.cache
def warn_when_whisper_switches() -> None:
    """Wraps Whisper's `generate`, once.

    For word timestamps it sets the model to eager attention and leaves it so. Nothing of eaves runs
    after that, so there is no other place to notice it.
    """
    from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

    stock = WhisperGenerationMixin.generate

    @functools.wraps(stock)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        before = self.config._attn_implementation
        result = stock(self, *args, **kwargs)
        if before == "eaves" and self.config._attn_implementation != before:
            warnings.warn(
                "Whisper has switched to eager attention, which word timestamps need, and stays with it; "
                'call model.set_attn_implementation("eaves") to use eaves again',
                stacklevel=2,
            )
        return result

    WhisperGenerationMixin.generate = generate  # type: ignore[method-assign]
