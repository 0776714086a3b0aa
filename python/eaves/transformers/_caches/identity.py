"""Tells a cache's model from another by its family, its settings and a few of its weights.

It must not tell a model from itself in another dtype, place, attention implementation or release of
transformers. So only what both sides have is compared.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from eaves._core.cache_file import Damaged, fields
from eaves.transformers._versions import DERIVED_SETTINGS, RENAMED_LAYER_TYPES, UNUSED_SETTINGS

Identity: TypeAlias = dict[str, Any]
"""The `family`, `settings` and `weights` of a model, as plain data that a cache's file holds."""

# These settings of loading, training, outputs and generation leave the keys and values as they are.
_INCIDENTAL = re.compile(
    r"^_|^init|_init|^output_|^use_.*kernels?$|^is_(encoder_)?decoder$|_tokens$|_plan$"
    r"|(?<!_per)_token(_ids?|_index)?$|(?<!original_)max_position"
    r"|dtype|version|architectures|auto_map|name_or_path|quantization|implementation|tokenizer|torchscript|cache$"
    r"|dropout|pdrop|layerdrop|checkpointing|loss|label|problem_type|task|summary|classifier|pretraining_tp"
    r"|return_dict|chunk_size_feed_forward|logits_to_keep|vocab_size|tie_"
    r"|^(max|min)_length|num_beams|_penalty|early_stopping|no_repeat|do_sample|^top_[kp]$|^temperature"
    r"|^mask_(time|feature)|spec_augment|mambapy|associative_scan|mem_eff"
)
_SCALED_BY_LENGTH = ("dynamic", "longrope", "yarn")
# peft's names. It wraps a layer, and keeps that as `base_layer`.
_ADAPTER = re.compile(r"\.(lora|ia3)_\w+\.(?P<adapter>[^.[]+)")
_SAMPLES = 8
# Weights may differ by twice the rounding of bf16, or by the step of f16's subnormals.
_TOLERANCE = {"rel_tol": 2**-7, "abs_tol": 2**-23}


def of_config(config: PreTrainedConfig) -> Identity:
    text = config.get_text_config(decoder=True)
    if type(text) is type(config):
        text = config  # An encoder-decoder's copy has renamed fields, which its decoder alone would not.
    settings = {name: value for name, value in _settings(vars(text), "") if name not in UNUSED_SETTINGS}
    if any(name.endswith("rope_type") and value in _SCALED_BY_LENGTH for name, value in settings.items()):
        settings["max_position_embeddings"] = getattr(text, "max_position_embeddings", None)
    return {"family": text.model_type, "settings": settings, "weights": {}}


def _settings(values: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Flattens nested settings into dotted names, and keeps those that can change the states."""
    for name, value in values.items():
        if _INCIDENTAL.search(str(name)):
            continue
        if isinstance(value, dict | PreTrainedConfig):
            yield from _settings(value if isinstance(value, dict) else vars(value), f"{prefix}{name}.")
        elif _is_plain(value):
            yield f"{prefix}{name}", _as_in_json(value)


def _as_in_json(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    return [RENAMED_LAYER_TYPES.get(x, x) if isinstance(x, str) else _as_in_json(x) for x in value]


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def of_model(model: PreTrainedModel) -> Identity:
    """Adds samples of the embeddings, and of each vector and matrix in the layers."""
    identity, decoder = of_config(model.config), model.get_decoder()  # type: ignore[no-untyped-call]
    count = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    stacks = (x for x in decoder.modules() if isinstance(x, nn.ModuleList) and len(x) == count)
    for index, layer in enumerate(next(stacks, ())):
        # The first expert stands for all those of a mixture.
        weights = {
            f"{index}.{name.replace('.base_layer', '')}{list(weight.shape)}": weight
            for name, weight in layer.named_parameters()
            if _is_plain_weight(weight) and not re.search(r"experts\.[1-9]", name) and _is_in_use(layer, name)
        }
        # Where the matrices are quantised, their scales may have been folded into the vectors.
        if any(weight.dim() == 2 for weight in weights.values()):
            identity["weights"] |= {name: _samples(weight) for name, weight in weights.items()}
    table = next((x.weight for x in decoder.modules() if isinstance(x, nn.Embedding)), None)
    if table is not None and _is_plain_weight(table):
        # A vocabulary may grow, and its first rows stay.
        identity["weights"][f"embeddings[{table.shape[1]}]"] = _samples(table[:_SAMPLES])
    return identity


def _is_plain_weight(weight: torch.Tensor) -> bool:
    is_plain = type(weight) is nn.Parameter and weight.dim() in (1, 2) and not weight.is_meta
    return is_plain and weight.is_floating_point() and weight.dtype.itemsize > 1


def _is_in_use(layer: nn.Module, name: str) -> bool:
    """False for a weight of an adapter that is switched off."""
    if not (found := _ADAPTER.search(name)):
        return True
    owner, adapter = layer.get_submodule(name[: found.start()]), found["adapter"]
    return not getattr(owner, "disable_adapters", False) and adapter in getattr(
        owner, "active_adapters", [adapter]
    )


def _samples(weight: torch.Tensor) -> list[float]:
    """Along a vector, or a matrix's diagonal."""
    line = weight.detach().diagonal() if weight.dim() == 2 else weight.detach()
    return line[:: max(len(line) // _SAMPLES, 1)].tolist()[:_SAMPLES]


def difference(saved: Identity, given: Identity) -> str | None:
    """The first way in which the models differ, in words."""
    if saved["family"] != given["family"]:
        return f"its model is a {saved['family']}, and this one a {given['family']}"
    for name, own in saved["settings"].items():
        other = given["settings"].get(name, own)
        if own != other and not (None in (own, other) and DERIVED_SETTINGS.search(name)):
            return f"its model has {own!r:.100} as {name}, and this one {other!r:.100}"
    adapter = min(filter(_ADAPTER.search, saved["weights"].keys() ^ given["weights"].keys()), default=None)
    if adapter and saved["weights"] and given["weights"]:
        return f"only one of the two has the adapter in layer {adapter.partition('[')[0]}"
    for name, own in saved["weights"].items():
        pairs = zip(own, given["weights"].get(name, own), strict=False)
        if not all(math.isclose(*pair, **_TOLERANCE) or not math.isfinite(sum(pair)) for pair in pairs):
            return f"its model has other weights in layer {name.partition('[')[0]}"
    return None


def check(identity: Any) -> None:
    """Refuses an identity from a file if it is malformed."""
    weights = fields(identity, {"family": str, "settings": dict, "weights": dict})["weights"]
    if not all(isinstance(x, list) and all(type(number) is float for number in x) for x in weights.values()):
        raise Damaged("its model's weights are not lists of numbers")
