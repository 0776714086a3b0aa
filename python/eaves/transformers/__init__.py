"""Runs the attention of Hugging Face transformers models on eaves."""

# ruff: noqa: E402

import transformers
from packaging.version import Version

_OLDEST = "5.4.0"
# Before the other imports, which an older release would fail with no word of why.
if Version(transformers.__version__) < Version(_OLDEST):
    raise ImportError(
        f"eaves.transformers needs transformers {_OLDEST} or later, "
        f"but {transformers.__version__} is installed"
    )

from eaves.transformers._attention import attention_forward
from eaves.transformers._batching import allow_continuous_batching
from eaves.transformers._cache import Cache
from eaves.transformers._layers import report, watch_models
from eaves.transformers._mask import make_mask
from eaves.transformers._packed_cache import forget_on_reset
from eaves.transformers._whisper import switch_whisper_back

__all__ = ["Cache", "register", "report"]


def register() -> None:
    """Enables `attn_implementation="eaves"`. Calling it again does no harm."""
    transformers.AttentionInterface.register("eaves", attention_forward)
    transformers.AttentionMaskInterface.register("eaves", make_mask)
    allow_continuous_batching()
    forget_on_reset()
    switch_whisper_back()
    watch_models()
