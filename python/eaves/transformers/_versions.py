"""Everything that differs between the supported releases of transformers, from 5.4 to 5.27."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from packaging.version import Version

RELEASE = Version(transformers.__version__).release[:2]
# Before the other imports, which an older release would fail with no word of why.
if RELEASE < (5, 4):
    raise ImportError(
        f"eaves.transformers needs transformers 5.4.0 or later, but {transformers.__version__} is installed"
    )

from transformers import DynamicCache, cache_utils, masking_utils  # noqa: E402
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer  # noqa: E402

CACHE_KEYWORD = "cache" if RELEASE >= (5, 24) else "past_key_values"
"""The name under which `forward` and `generate` take a cache."""
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""The names that a cache has had in a model's results."""

DUMMY_LAYER: Any = getattr(cache_utils, "DummyLayer", None)
"""The class of a layer that stores nothing, if there is one."""
LINEAR_LAYER: Any = cache_utils.LinearAttentionLayer if hasattr(DynamicCache, "get_recurrent_state") else None
"""The class of a linear-attention layer, if it holds its states as a cache's file expects."""

SPECIAL_METHODS = [
    name for name in dir(DynamicCache) if re.search("_state|_compress|_indexer|is_recording", name)
]
"""The methods of a cache that serve recurrent, convolutional and other special layers."""
STATE_WRITERS = {
    method: kind
    for method, kind in [
        ("update_conv_state", "conv"),
        ("increase_count", "conv"),  # A model calls this where it changes a convolution's state in place.
        ("update_recurrent_state", "recurrent"),
        ("update_compressed_states", "compressed"),
    ]
    if hasattr(DynamicCache, method)
}
"""The methods besides `update` that write to a layer, and the kind of state that each writes."""

DERIVED_SETTINGS = re.compile(r"head_dim|num_key_value_heads|layer_types")
"""Settings that some releases fill in, where others leave them None."""
UNUSED_SETTINGS = ("ffn_config.hidden_size",)
"""Settings that have had a meaningless default. This one is DBRX's."""
RENAMED_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


def cache_argument(cache: object) -> dict[str, Any]:
    """The keyword argument that gives a model this cache."""
    return {CACHE_KEYWORD: cache}


def crop_argument(args: tuple[int, ...], kwargs: Mapping[str, int]) -> int:
    """The one argument of `crop`, which has been called `max_length` and `tokens_to_remove`."""
    (argument,) = *args, *kwargs.values()
    return argument


def length_after_crop(length: int, argument: int) -> int:
    """Asks transformers: a positive argument is a length to keep in some releases, and an error in others."""
    stock = DynamicLayer()  # type: ignore[no-untyped-call]
    stock.keys = stock.values = torch.empty(1).expand(length, 1)
    stock.is_initialized = True
    stock.crop(int(argument))
    return stock.keys.shape[0]


def is_recording_past(layer: object) -> bool:
    """Whether a layer keeps more than it needs, for speculative decoding. Older releases cannot."""
    return getattr(layer, "record_past", False)


def drop_window_states(layer: object) -> None:
    """In older releases, `reset` only zeroes a sliding layer's states, which then outnumber its tokens."""
    if type(layer) is DynamicSlidingWindowLayer:
        layer.keys, layer.values, layer.is_initialized = None, None, False


def mask_function_code(factory: str, *arguments: object) -> object:
    """The code of the mask functions that this factory makes, or an unequal object if there is no such."""
    make = getattr(masking_utils, factory, None)
    return object() if make is None else make(*arguments).__code__


def restricts_batching(manager: type) -> bool:
    """Whether continuous batching replaces any attention implementation that is not on its own list."""
    return hasattr(manager, "switch_to_cb_friendly_attn")


def leaves_paging_to_attention(kwargs: Mapping[str, Any]) -> bool:
    """Whether continuous batching has handed its paged cache to the attention function, as it used to."""
    return kwargs.get("cache") is not None or not isinstance(kwargs["cu_seq_lens_k"], torch.Tensor)
