"""Decides whether eaves or torch serves a call."""

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

# The last two stand for plain tensors while torch.compile traces.
_PLAIN_TYPES = frozenset({type(None), Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor})

_HAS_AMX: bool = torch.cpu._is_amx_tile_supported()
# An AMX tile has 16 rows; with fewer queries the call is bound by memory, not by products.
_AMX_QUERIES = 16


def reason_for_torch(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str | None:
    """Why torch must serve a call on dense CPU tensors, or None if eaves does."""
    if not _PLAIN_TYPES.issuperset((type(query), type(key), type(value), type(mask))):
        return "tensor subclass"
    if torch._C._are_functorch_transforms_active():
        return "function transform"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if not torch._C._get_flash_sdp_enabled():
        return "sdpa_kernel excludes fused attention"
    if _HAS_AMX and query.dtype is torch.bfloat16 and query.dim() > 1 and query.size(-2) >= _AMX_QUERIES:
        return "bf16 prefill on a CPU with AMX"
    return None
