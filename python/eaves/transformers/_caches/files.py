"""A `Cache` as a file: each layer's kind, and its states as a `KVCache`. See docs/transformers-cache.md."""

from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from eaves._core import cache_file
from eaves._core.arrays import LONG_NAMES, dtype_name
from eaves._core.cache import check_saved, put_together, taken_apart
from eaves._core.cache_file import AnyPath, Damaged, Reader, fields
from eaves.transformers._caches import identity, recurrent
from eaves.transformers._caches.formats import Format, format_of
from eaves.transformers._caches.layer import Layer, WindowLayer, new_layer
from eaves.transformers._caches.pages import PAGED_DTYPES, Pages
from eaves.transformers._caches.progress import Progress
from eaves.transformers._versions import DUMMY_LAYER, LINEAR_LAYER

_KIND = "eaves.transformers.Cache"
_LAYER_KINDS = {
    **dict.fromkeys((DynamicLayer, Layer), "full"),
    **dict.fromkeys((DynamicSlidingWindowLayer, WindowLayer), "sliding"),
    **({} if DUMMY_LAYER is None else {DUMMY_LAYER: "none"}),
    **({} if LINEAR_LAYER is None else {LINEAR_LAYER: "linear"}),
}
_MODEL_DTYPES = {name: getattr(torch, LONG_NAMES[name]) for name in ("f32", "f64", "bf16", "f16")}
_STORAGE_FIELDS = {"dtype": str, "rotate_k": bool, "rotate_v": bool}
_FIELDS: dict[str, type | tuple[type, ...]] = {"storage": (dict, NoneType), "grows": bool, "layers": list}
_FIELDS_SINCE_2: dict[str, type | tuple[type, ...]] = {
    "model": (dict, NoneType),
    "last_write": (list, NoneType),
    "packed": (dict, list, str, int, float, bool, NoneType),
}
_STORAGE_FIELDS_SINCE_2 = {
    "center_k": (bool, NoneType),
    "k_scale": (float, NoneType),
    "v_scale": (float, NoneType),
}
_LAYER_FIELDS: dict[str, type | tuple[type, ...]] = {
    "kind": str,
    "window": (int, NoneType),
    "model_dtypes": (list, NoneType),
    "cache": (dict, NoneType),
}


class Contents(NamedTuple):
    """All of a cache that its file holds."""

    format: Format | None
    grows: bool
    layers: list[Any]
    model: identity.Identity | None
    progress: Progress
    packed: Any


def save(path: AnyPath, cache: Contents) -> None:
    for index, layer in enumerate(cache.layers):
        if type(layer) not in _LAYER_KINDS:
            raise ValueError(
                f"layer {index} is a {type(layer).__name__}, but a file holds only the states of "
                "full, sliding-window and linear attention; pickle this cache instead"
            )
    layers = []
    arrays = {"seen": np.zeros(len(cache.layers), np.int64)}
    for index, layer in enumerate(cache.layers):
        entry = {**_kind_of(layer), "model_dtypes": None, "cache": None}
        try:
            parts, arrays["seen"][index] = _describe(layer, entry)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the keys and values of layer {index} cannot be saved: {error}") from None
        arrays |= {f"layers.{index}.{name}": array for name, array in parts.items()}
        layers.append(entry)
    description = {
        "storage": cache.format,
        "grows": cache.grows,
        "layers": layers,
        "model": cache.model,
        "last_write": cache.progress.last_write(),
        "packed": cache.packed,
    }
    cache_file.write(path, _KIND, description, arrays)


def _describe(layer: Any, entry: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """Completes a layer's entry, and returns its arrays and the tokens that it has seen."""
    if entry["kind"] == "linear":
        entry["cache"], parts = recurrent.taken_apart(layer)
        return parts, int(layer.cumulative_length_linear)
    if (held := _held_by(layer)) is None:
        return {}, 0
    pages, dtypes = held
    if entry["window"]:  # It holds more while it records its past for speculative decoding.
        pages = pages.last(entry["window"] - 1)
    entry["cache"], parts = taken_apart(pages.store)
    entry["model_dtypes"] = [dtype_name("dtype", dtype) for dtype in dtypes]
    return parts, layer.get_seq_length()


def _kind_of(layer: Any) -> dict[str, Any]:
    kind = _LAYER_KINDS.get(type(layer), type(layer).__name__)
    return {"kind": kind, "window": int(layer.sliding_window) if kind == "sliding" else None}


def _held_by(layer: Any) -> tuple[Pages, list[torch.dtype]] | None:
    """A layer's states in pages, and the types in which the model has them. The layer is left as it is."""
    storage = layer.contents() if isinstance(layer, Layer) else None
    if isinstance(storage, Pages):
        return storage, [storage.dtype] * 2
    keys, values = (layer.keys, layer.values) if storage is None else storage.states
    if keys is None or values is None or keys.shape == values.shape == (0,):
        return None
    if keys.dim() != 4 or values.dim() != 4:
        raise ValueError(f"they have shapes {list(keys.shape)} and {list(values.shape)}, not four axes")
    # Under autocast the two may differ.
    pages = Pages.shaped_for(keys, values, {"dtype": torch.promote_types(keys.dtype, values.dtype)})
    pages.append(keys.detach(), values.detach())
    return pages, [keys.dtype, values.dtype]


def load(path: AnyPath, config: PreTrainedConfig | None) -> Contents:
    """Refuses a file that is damaged, or that was not saved from a model with this configuration."""
    with cache_file.opened(path, _KIND) as file:
        is_new = file.version > 1
        whole = fields(file.description, _FIELDS | (_FIELDS_SINCE_2 if is_new else {}))
        storage, progress = whole["storage"] or {}, Progress()
        if whole["storage"] is not None:
            fields(storage, _STORAGE_FIELDS | (_STORAGE_FIELDS_SINCE_2 if is_new else {}))
        try:
            format = format_of(**{"center_k": False, **storage})  # Version 1 never centred keys.
            if last_write := whole.get("last_write"):
                progress.resume(*last_write)
        except (TypeError, ValueError) as error:
            raise Damaged(error) from None
        if (model := whole.get("model")) is not None:
            identity.check(model)
        entries = whole["layers"]
        if file.shape("seen", "I64", 1) != [len(entries)]:
            raise Damaged(f"'seen' must have a count for each of its {len(entries)} layers")
        for index, (entry, seen) in enumerate(zip(entries, file.array("seen").tolist(), strict=True)):
            _check(file, entry, index, seen, storage)
            entry["seen"] = seen
        layers = [_layer(file, entry, index, format) for index, entry in enumerate(entries)]
    if config is not None and entries:
        # A model that loops adds layers of its own. Its identity then tells how many it has.
        misfit = _misfit(entries, config, may_have_more=model is not None) or (
            model and identity.difference(model, identity.of_config(config))
        )
        if misfit:
            raise ValueError(f"{file.path} was not saved from a model with this config: {misfit}")
    return Contents(format, whole["grows"], layers, model, progress, whole.get("packed"))


def _check(file: Reader, entry: Any, index: int, seen: int, storage: dict[str, Any]) -> None:
    kind, window, dtypes, form = map(fields(entry, _LAYER_FIELDS).__getitem__, _LAYER_FIELDS)
    if kind not in _LAYER_KINDS.values():
        raise ValueError(f"{file.path} has a layer of the kind {kind!r:.40}, which this transformers lacks")
    if (window is not None) != (kind == "sliding") or not 0 <= (window or 0) < 1 << 63:
        raise Damaged(f"layer {index} is {kind}, with a window of {window}")
    if kind == "linear":
        if seen < 0:
            raise Damaged(f"layer {index} has seen {seen} tokens")
        return recurrent.check(file, form, f"layers.{index}.", _MODEL_DTYPES)
    lengths = [] if form is None else check_saved(file, form, f"layers.{index}.")
    held = max(lengths, default=0)
    least = seen if window is None else min(seen, window - 1)
    if min(lengths, default=0) != held or not least <= held <= seen:
        raise Damaged(f"layer {index} has seen {seen} tokens, but holds {lengths!r:.100}")
    if form is None:
        return
    if len(dtypes or ()) != 2 or any(name not in list(_MODEL_DTYPES) for name in dtypes):
        raise Damaged(f"layer {index} has {dtypes!r:.100} as the model's dtypes")
    widest = torch.promote_types(*(_MODEL_DTYPES[name] for name in dtypes))
    for name, needed in (storage or {"dtype": dtype_name("dtype", widest)}).items():
        if name in _STORAGE_FIELDS and form[name] != needed:
            raise Damaged(f"layer {index} has {form[name]} as {name}, but the cache has {needed}")


def _misfit(entries: list[dict[str, Any]], config: PreTrainedConfig, may_have_more: bool) -> str | None:
    """How the layers differ from those that the model would fill, as far as its configuration tells."""
    wanted = [_kind_of(layer) for layer in DynamicCache(config=config).layers]
    # A cache without a configuration has no entries for last layers that store nothing.
    storing = max((index + 1 for index, layer in enumerate(wanted) if layer["kind"] != "none"), default=0)
    if wanted and (len(entries) < storing or (len(entries) > len(wanted) and not may_have_more)):
        return f"it has {len(entries)} layers, and the config {len(wanted)}"
    for index, (entry, layer) in enumerate(zip(entries, wanted, strict=False)):
        # A full layer can stand in for a sliding one, as it does in a cache without a configuration.
        stands_in = entry["kind"] == "full" and layer["kind"] in ("full", "sliding", "none")
        if not stands_in and any(entry[name] != layer[name] for name in layer):
            return f"layer {index} is {_in_words(entry)}, and the config's is {_in_words(layer)}"
    forms = [entry["cache"] for entry in entries if entry["cache"] and entry["kind"] != "linear"]
    shapes, shape = [(form["kv_heads"], form["head_dim"]) for form in forms], _key_shape(config)
    # Some models give a few of their layers another shape.
    if shapes and shape is not None and shape not in shapes:
        return "its keys have {} heads of width {}, and the config's {} of width {}".format(
            *shapes[0], *shape
        )
    return None


def _in_words(layer: dict[str, Any]) -> str:
    return str(layer["kind"]) if layer["window"] is None else f"a window of {layer['window']}"


def _key_shape(config: PreTrainedConfig) -> tuple[int, int] | None:
    """The heads and width of the keys, unless the architecture has a rule of its own for them."""
    text = config.get_text_config(decoder=True)
    if any(
        getattr(text, name, None)
        for name in ("is_heterogeneous", "kv_lora_rank", "multi_query", "num_kv_heads")
    ):
        return None
    own = getattr(config, "decoder_attention_heads", None)  # Whisper's usual names are for its encoder's.
    heads, hidden = own or getattr(text, "num_attention_heads", None), getattr(text, "hidden_size", None)
    if not isinstance(heads, int) or not isinstance(hidden, int):
        return None
    width = getattr(text, "head_dim", None) or getattr(text, "d_kv", None) or hidden // heads
    return own or getattr(text, "num_key_value_heads", None) or heads, width


def _layer(file: Reader, entry: dict[str, Any], index: int, format: Format | None) -> Any:
    if entry["kind"] == "none":
        return DUMMY_LAYER()
    if entry["kind"] == "linear":
        return recurrent.put_together(file, entry["cache"], f"layers.{index}.", _MODEL_DTYPES, entry["seen"])
    layer = new_layer(format, entry["window"], entry["seen"])
    if entry["cache"] is None:
        return layer

    store = put_together(entry["cache"], lambda name: file.array(f"layers.{index}.{name}"))
    keys, values = (torch.empty(0, dtype=_MODEL_DTYPES[name], device="cpu") for name in entry["model_dtypes"])
    layer.lazy_initialization(keys, values)
    if format or (entry["window"] is None and keys.dtype is values.dtype and keys.dtype in PAGED_DTYPES):
        layer.storage = Pages(store, keys.dtype, is_permanent=format is not None)
    else:
        wide = store.read(torch.promote_types(keys.dtype, values.dtype))
        layer.keys, layer.values = wide[0].to(keys.dtype), wide[1].to(values.dtype)
    return layer
