"""Opens the pickles of version 1, which name private classes and hold their attributes.

Today's pickles name only `eaves.transformers.Cache`, so no name is ever added here.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from eaves.transformers._caches.formats import Format, format_of
from eaves.transformers._caches.layer import Layer, from_plain
from eaves.transformers._caches.progress import Progress


class _OldLayer(Layer):  # type: ignore[no-untyped-call]
    """Becomes today's layer when pickle hands it the old attributes."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        pages, tensors = old["_pages"], old.get("_tensors")
        layer = from_plain(
            {
                "format": _format(old.get("_options")),
                "window": old.get("sliding_window"),
                "seen": old.get("cumulative_length"),
                "record_past": old.get("record_past", False),
                "states": [each.states for each in tensors] if tensors else [None, None],
                "store": pages and pages.store,
                "model_dtype": pages and pages.dtype,
            }
        )
        for which, states in old.get("_assigned", {}).items():
            setattr(layer, ("keys", "values")[which], states)
        self.__class__, self.__dict__ = type(layer), vars(layer)  # type: ignore[assignment]


def _format(options: dict[str, Any] | None) -> Format | None:
    """These releases never centred keys, and a cache must go on as it began."""
    return format_of(**options or {}, center_k=False)


def provide_old_names(cache_class: type) -> None:
    """pickle imports `eaves.transformers` first, and then finds these modules in `sys.modules`."""
    modules: dict[str, dict[str, type]] = {
        "_cache": {"Cache": cache_class, "InPlaceLayer": _OldLayer, "_Growing": SimpleNamespace},
        "_stored": {"StoredLayer": _OldLayer, "StoredWindowLayer": _OldLayer},
        "_pages": {"Pages": SimpleNamespace},
    }
    for name, classes in modules.items():
        module = ModuleType(f"eaves.transformers.{name}")
        vars(module).update(classes)
        sys.modules[module.__name__] = module


def upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """Turns a cache's attributes, which were its state in version 1, into version 2."""
    attributes = dict(old)
    return {
        "format": _format(attributes.pop("_storage", None)),
        "grows": attributes.pop("layer_class_to_replicate") is not None,
        "layers": attributes.pop("layers"),
        "model": None,
        "source": None,
        "has_met_model": False,
        "is_partial": False,
        "progress": vars(Progress()),
        "attributes": attributes,
    }
