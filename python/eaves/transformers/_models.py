"""What the source of an architecture tells about its attention, given only its configuration class."""

import functools
import inspect
import sys
import warnings
from typing import Any

import torch


def is_chosen(config: object) -> bool:
    return getattr(config, "_attn_implementation", None) == "eaves"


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
