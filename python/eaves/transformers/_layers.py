"""Finds the layers that need more than transformers' `AttentionInterface`, and tells what serves each."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from eaves.transformers import _latent, _linear, _passes
from eaves.transformers._models import is_chosen, names_used_by


@functools.cache
def watch_models() -> None:
    """Wraps, once, the methods after which a model may have chosen eaves."""
    for name in ("post_init", "set_attn_implementation", "__setstate__"):
        setattr(PreTrainedModel, name, _then_attach(getattr(PreTrainedModel, name)))
    choice: Any = vars(PreTrainedConfig)["_attn_implementation"]

    def choose(config: PreTrainedConfig, value: object) -> None:
        """A choice that is written straight into a configuration names no model, only classes."""
        choice.fset(config, value)
        if is_chosen(config):
            for kind in _subclasses(PreTrainedModel):
                if kind.config_class is type(config) and "forward" in vars(kind):
                    _passes.attach(kind)

    PreTrainedConfig._attn_implementation = choice.setter(choose)  # type: ignore[method-assign]


def _subclasses(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _then_attach(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        result = stock(model, *args, **kwargs)
        for _, layer, config in _layers(model, "", None):
            if isinstance(layer, PreTrainedModel) and (is_chosen(config) or is_chosen(model.config)):
                _passes.attach(type(layer))
            elif is_chosen(config) and _linear.is_linear(layer):
                _linear.attach(layer, config)
            elif is_chosen(config) and _latent.is_latent(type(layer)):
                _latent.attach(layer)
        return result

    return method


def _layers(module: nn.Module, name: str, config: object) -> Iterator[tuple[str, nn.Module, object]]:
    """Each module with its name, and the configuration of the nearest model around it."""
    config = module.config if isinstance(module, PreTrainedModel) else config
    yield name, module, config
    for own, child in module.named_children():
        yield from _layers(child, f"{name}.{own}".lstrip("."), config)


def _way(layer: nn.Module, config: object) -> str | None:
    if _linear.is_linear(layer):
        why = _linear.obstacle(layer)
        return f"linear attention on transformers, since {why}" if why else "linear attention on eaves"
    if "ALL_ATTENTION_FUNCTIONS" not in names_used_by(layer):
        is_innermost = not any("Attention" in type(x).__name__ for x in layer.modules() if x is not layer)
        return "attention of its own" if "Attention" in type(layer).__name__ and is_innermost else None
    if not is_chosen(config := getattr(layer, "config", config)):
        return f'attention on "{getattr(config, "_attn_implementation", None)}"'
    if not _latent.is_latent(type(layer)):
        return "attention on eaves"
    why = _latent.obstacle(layer)
    return f"latent attention on eaves, always expanded since {why}" if why else "latent attention on eaves"


def report(model: nn.Module) -> str:
    """Which of a model's attention layers run on eaves, and why any do not: a line for each way."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, but got {type(model).__name__}")
    groups: dict[str, list[str]] = {}
    for name, layer, config in _layers(model, "", None):
        if way := _way(layer, config):
            groups.setdefault(way, []).append(name)
    return "\n".join(f"{way}: {', '.join(names)}" for way, names in groups.items()) or "no attention layers"
