"""Tells what serves each of a model's attention layers."""

from typing import Any

from torch import nn

from eaves.transformers._layers import latent, linear
from eaves.transformers._models import configured_modules, is_chosen, names_used_by
from eaves.transformers._patches import is_ours


def report(model: nn.Module) -> str:
    """Which of a model's attention layers run on eaves, and why any do not: a line for each way."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, but got {type(model).__name__}")
    groups: dict[str, list[str]] = {}
    for name, layer, config in configured_modules(model):
        if way := _describe(layer, config):
            groups.setdefault(way, []).append(name)
    return "\n".join(f"{way}: {', '.join(names)}" for way, names in groups.items()) or "no attention layers"


def _describe(layer: Any, config: object) -> str | None:
    if linear.is_linear(layer):
        why = linear.obstacle(layer)
        return f"linear attention on transformers, since {why}" if why else "linear attention on eaves"
    if "ALL_ATTENTION_FUNCTIONS" not in names_used_by(layer):
        is_innermost = not any("Attention" in type(x).__name__ for x in layer.modules() if x is not layer)
        return "attention of its own" if "Attention" in type(layer).__name__ and is_innermost else None
    if not is_chosen(config := getattr(layer, "config", config)):
        return f'attention on "{getattr(config, "_attn_implementation", None)}"'
    if not latent.is_latent(type(layer)):
        return "attention on eaves"
    why = latent.obstacle(layer)
    if why is None and not is_ours(type(layer).expand_kv):
        why = "eaves was not chosen through set_attn_implementation"
    return f"latent attention on eaves, always expanded since {why}" if why else "latent attention on eaves"
