"""The functions of flash-attn 2, with its signatures, layout and conventions, for CPU tensors."""

from eaves._core.pickles import publish as _publish
from eaves._torch import layer as _layer  # noqa: F401  An exported program needs its operators registered.
from eaves.flash_attn import bert_padding as bert_padding
from eaves.flash_attn import cross_entropy as cross_entropy
from eaves.flash_attn import rotary as rotary
from eaves.flash_attn._functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from eaves.flash_attn._install import install
from eaves.flash_attn._kvcache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]
_publish(globals())
