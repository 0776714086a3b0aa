"""Runs the attention of Hugging Face transformers models on eaves."""

from transformers import AttentionInterface, AttentionMaskInterface

from eaves.transformers._attention import attention_forward
from eaves.transformers._cache import Cache
from eaves.transformers._mask import make_mask

__all__ = ["Cache", "register"]


def register() -> None:
    """Enables `attn_implementation="eaves"`. Calling it again does no harm."""
    AttentionInterface.register("eaves", attention_forward)
    AttentionMaskInterface.register("eaves", make_mask)
