"""Runs the attention of Hugging Face transformers models on eaves.

`_patches` hooks into transformers. Below it, each of these folders imports only those after it: `_packing`,
`_attention`, `_layers` and `_caches`.
"""

# ruff: noqa: E402

import transformers
from packaging.version import Version

_OLDEST = "5.4.0"
# Before the other imports, which an older release would fail with no word of why.
if Version(transformers.__version__) < Version(_OLDEST):
    raise ImportError(
        f"eaves.transformers needs transformers {_OLDEST} or later, "
        f"but {transformers.__version__} is installed"
    )

from eaves.transformers._caches import migration as _migration
from eaves.transformers._caches.cache import Cache
from eaves.transformers._patches import register, unregister
from eaves.transformers._report import report

__all__ = ["Cache", "register", "report", "unregister"]

for _name in __all__:
    globals()[_name].__module__ = __name__  # Pickles hold this name, so it must outlast the layout.
_migration.provide_old_names(Cache)
