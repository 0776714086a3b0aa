"""What a model's configuration, modules and source tell about its attention and its cache."""

import functools
import inspect
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel

_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")


def is_chosen(config: object) -> bool:
    return getattr(config, "_attn_implementation", None) == "eaves"


class ConfiguredModule(NamedTuple):
    name: str
    module: torch.nn.Module
    config: object
    """The configuration of the nearest model around the module."""


def configured_modules(
    module: torch.nn.Module, name: str = "", config: object = None
) -> Iterator[ConfiguredModule]:
    """The module and all those within it."""
    config = module.config if isinstance(module, PreTrainedModel) else config
    yield ConfiguredModule(name, module, config)
    for own, child in module.named_children():
        yield from configured_modules(child, f"{name}.{own}".lstrip("."), config)


def keeps_states(model: object) -> bool:
    """Whether a model keeps states of the sequence in its own modules, as RecurrentGemma does."""
    return hasattr(model, "_setup_cache")


def leaves_window_to_cache(model: PreTrainedModel) -> bool:
    """Whether a model has windows but no mask for them, and so relies on its cache to forget."""
    text = model.config.get_text_config(decoder=True)
    if not (getattr(text, "sliding_window", None) or getattr(text, "attention_chunk_size", None)):
        return False
    is_masked = not keeps_states(model) and masks_windows(type(model.get_decoder()))  # type: ignore[no-untyped-call]
    return not is_masked and not model.config.is_encoder_decoder and any(DynamicCache(config=text).is_sliding)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def masks_windows(kind: type) -> bool:
    """Whether a model's masks hold its windows. One that keeps states makes them for an empty layer."""
    modules = [vars(sys.modules[base.__module__]) for base in kind.__mro__]
    return not keeps_states(kind) and any(name in names for names in modules for name in _WINDOW_MASKS)


def _modeling_names(config_class: type) -> dict[str, Any]:
    """The globals of the `modeling_*` module beside the configuration's; empty if there is none."""
    name = config_class.__module__.replace("configuration_", "modeling_")
    return vars(sys.modules[name]) if name != config_class.__module__ and name in sys.modules else {}


def names_used_by(layer: torch.nn.Module) -> tuple[str, ...]:
    """The globals and attributes in the source of its `forward`."""
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    return getattr(code, "co_names", ())


@functools.cache
def warn_if_unreached(config_class: type) -> None:
    """Warns, once, of an architecture that never calls the registered attention function."""
    names = _modeling_names(config_class)
    own_layers = any("Attention" in name and _is_layer_of(value, names) for name, value in names.items())
    if own_layers and "ALL_ATTENTION_FUNCTIONS" not in names:
        warnings.warn(
            f'attn_implementation="eaves" has no effect on a model with a {config_class.__name__}: '
            "it computes attention itself, not through transformers' AttentionInterface",
            stacklevel=2,
        )


def needs_bool_masks(config_class: type) -> bool:
    """Whether the architecture reads every mask as bool, so that eager attention's would be inverted."""
    return config_class.__module__.endswith("configuration_nemotron_asr_streaming")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def takes_bool_masks(config_class: type) -> bool:
    """Whether the architecture is known to understand bool masks. Others may add a mask to their scores."""
    return _supports_sdpa(config_class)


@functools.cache
def _supports_sdpa(config_class: type) -> bool:
    names = _modeling_names(config_class)
    models = [value for value in names.values() if _is_layer_of(value, names)]
    claims = [model._supports_sdpa for model in models if hasattr(model, "_supports_sdpa")]
    return bool(claims) and all(claims)


def _is_layer_of(value: object, names: dict[str, Any]) -> bool:
    is_layer = isinstance(value, type) and issubclass(value, torch.nn.Module)
    return is_layer and value.__module__ == names["__name__"]
