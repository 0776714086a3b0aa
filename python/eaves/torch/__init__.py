"""Routes torch's own `scaled_dot_product_attention` to eaves."""

from eaves._torch import versions  # noqa: F401  It refuses an old torch, so it comes first.

# isort: split
from eaves._torch import (
    dispatch,  # noqa: F401  Loading an exported program needs its operators registered.
    linear_operators,  # noqa: F401  Loading an exported program needs its operators registered.
)
from eaves.torch import _flops  # noqa: F401
from eaves.torch._flex import flex_attention
from eaves.torch._patch import Patch, patch
from eaves.torch._report import Route
from eaves.torch._varlen import varlen_attn

__all__ = ["Patch", "Route", "flex_attention", "patch", "varlen_attn"]
