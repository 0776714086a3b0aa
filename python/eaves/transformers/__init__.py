"""Runs the attention of Hugging Face transformers models on eaves.

`_patches` hooks into transformers. Below it, each of these folders imports only those after it: `_packing`,
`_attention`, `_layers` and `_caches`.
"""

from eaves._core.pickles import publish as _publish
from eaves.transformers import _versions  # noqa: F401  It refuses an old release before others import it.
from eaves.transformers._caches import migration as _migration
from eaves.transformers._caches.cache import Cache
from eaves.transformers._patches import register, unregister
from eaves.transformers._report import report

__all__ = ["Cache", "register", "report", "unregister"]

_publish(globals())
_migration.provide_old_names(Cache)
