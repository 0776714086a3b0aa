"""Routes torch's own `scaled_dot_product_attention` to eaves."""

from eaves._core.pickles import publish as _publish
from eaves._torch import layer as _layer  # noqa: F401  An exported program needs its operators registered.
from eaves.torch import _flops  # noqa: F401
from eaves.torch._flex import flex_attention
from eaves.torch._patch import Patch, patch
from eaves.torch._report import Route
from eaves.torch._varlen import varlen_attn

__all__ = ["Patch", "Route", "flex_attention", "patch", "varlen_attn"]
_publish(globals())
