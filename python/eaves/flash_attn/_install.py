"""Lets `import flash_attn` find eaves' functions."""

import importlib.metadata
import importlib.util
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from eaves.flash_attn import _functions, _kvcache, bert_padding, cross_entropy, rotary

_PACKAGE = "flash_attn"
# The release whose interface this is. Callers compare it to learn which arguments they may pass.
_VERSION = "2.8.3"
# Not "flash-attn", by which name transformers decides that it may send GPU tensors there.
_DISTRIBUTION = "eaves-flash-attn"
_ORIGIN = "eaves"
_FUNCTIONS = {
    name: function
    for module in (_functions, _kvcache)
    for name, function in vars(module).items()
    if name.startswith("flash_attn_")
}
# Beside the attention functions, those that code imports unguarded once it has found the package.
_MODULES = {
    "bert_padding": bert_padding,
    "layers.rotary": rotary,
    "ops.triton.rotary": rotary,
    "losses.cross_entropy": cross_entropy,
    "ops.triton.cross_entropy": cross_entropy,
}

_lock = threading.Lock()


def install() -> None:
    """Makes `import flash_attn` give eaves' functions, in this process. Calling it again does no harm.

    Raises:
        RuntimeError: Another `flash_attn` is installed or imported. Nothing has changed.
    """
    with _lock:
        loaded = sys.modules.get(_PACKAGE)
        if getattr(getattr(loaded, "__spec__", None), "origin", None) == _ORIGIN:
            return
        if other := loaded or importlib.util.find_spec(_PACKAGE):
            raise RuntimeError(
                f"eaves will not hide the flash_attn that is installed, {other}; "
                "uninstall it, or import from eaves.flash_attn"
            )
        _announce()
        _add_module(_PACKAGE, {**_FUNCTIONS, "__version__": _VERSION})
        _add_module(f"{_PACKAGE}.flash_attn_interface", _FUNCTIONS)
        for path, module in _MODULES.items():
            _add_module(f"{_PACKAGE}.{path}", {name: getattr(module, name) for name in module.__all__})


def _add_module(name: str, members: dict[str, Any]) -> ModuleType:
    """Adds the packages above it too, where they are missing."""
    # Without a spec, `importlib.util.find_spec` raises.
    spec = ModuleSpec(name, None, origin=_ORIGIN, is_package=True)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(members)
    above, _, own = name.rpartition(".")
    if above:
        setattr(sys.modules.get(above) or _add_module(above, {}), own, module)
    return module


def _announce() -> None:
    """Older transformers raises a KeyError if `flash_attn` can be imported but is of no distribution."""
    if _Finder not in sys.meta_path:
        sys.meta_path.append(_Finder)
    # It lists the distributions once, when it is imported.
    checks = sys.modules.get("transformers.utils.import_utils")
    if checks is not None:
        vars(checks).get("PACKAGE_DISTRIBUTION_MAPPING", {}).setdefault(_PACKAGE, [_DISTRIBUTION])


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: {_DISTRIBUTION}\nVersion: {_VERSION}\n"
        return {"METADATA": metadata, "top_level.txt": _PACKAGE}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder:
    """Finds that distribution, also for those who ask for the version of `flash_attn`, and no module."""

    @staticmethod
    def find_spec(*_: Any, **__: Any) -> None:
        return None

    @staticmethod
    def find_distributions(context: Any = None) -> Iterator[_Distribution]:
        name = getattr(context, "name", None) or _DISTRIBUTION
        if name.replace("_", "-").lower() in (_DISTRIBUTION, "flash-attn"):
            yield _Distribution()
