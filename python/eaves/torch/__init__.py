"""Routes torch's own `scaled_dot_product_attention` to eaves."""

from eaves import _operators  # noqa: F401  Loading an exported program needs them registered.
from eaves.torch._patch import Patch, Route, patch

__all__ = ["Patch", "Route", "patch"]
