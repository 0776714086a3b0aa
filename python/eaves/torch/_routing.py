"""Decides whether eaves or torch serves a call."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eaves._torch import versions
from eaves._torch.operators import depends_on_data

_PLAIN_TYPES = frozenset({type(None), Tensor, torch.nn.Parameter})
# They stand for plain tensors while torch.compile traces.
_STAND_INS = frozenset({"FakeTensor", "FunctionalTensor"})

# eaves uses AMX only on Linux.
_ONLY_TORCH_HAS_AMX: bool = sys.platform != "linux" and versions.has_amx()
# An AMX tile has 16 rows; with fewer queries the call is bound by memory, not by products.
_AMX_QUERIES = 16
# eaves has only portable loops for f64. torch's BLAS is faster on all but the smallest calls.
_DOUBLE_SCORES = 1024


class Call(NamedTuple):
    """The arguments of `aten::scaled_dot_product_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


def reason_in_context(tensors: Sequence[Any], *, in_checkpoints: bool = False) -> str | None:
    """Why torch must serve any attention on these tensors, the query first, at this moment.

    With `in_checkpoints`, selective checkpointing is no reason, though its policy will not know our operator.
    """
    query = tensors[0]
    if query.is_nested:
        return "nested tensor"
    if not query.is_cpu:
        return f"device {query.device.type}"
    traced = versions.has_dispatch_mode()
    if traced and in_checkpoints:
        modes = versions.dispatch_modes()
        traced = any(type(mode).__module__ != "torch.utils.checkpoint" for mode in modes)
    # Every other tracer or mode expects torch's operators, and so may whatever runs its graph later.
    if traced and versions.compile_id() is None:
        return "dispatch mode, as in torch.export or FlopCounterMode"
    for kind in set(map(type, tensors)) - _PLAIN_TYPES:
        if not traced or kind.__name__ not in _STAND_INS:
            return "tensor subclass"
    if versions.has_transform():
        return "function transform"
    if versions.dual_level() >= 0:
        return "forward-mode differentiation"
    return None


def reason_for_torch(call: Call) -> str | None:
    """Why torch must serve a call, or None if eaves is to try."""
    query, key, value, mask = tensors = call[:4]
    if why := reason_in_context(tensors):
        return why
    traced = versions.has_dispatch_mode()
    if not torch.backends.cuda.flash_sdp_enabled():  # type: ignore[no-untyped-call]
        return "sdpa_kernel excludes fused attention"
    if traced and any(depends_on_data(size) for x in tensors if x is not None for size in x.shape):
        return "sizes that depend on data"
    # Eager calls that eaves refuses go on to torch, but a compiled one would be refused only when it runs.
    if traced and (not 0 <= call.dropout_p <= 1 or (mask is not None and _widens(mask, tensors[:3]))):
        return "dropout_p or attn_mask out of eaves' range"
    # The shape of the result then differs between versions of torch.
    if query.numel() == 0 or key.numel() == 0 or value.numel() == 0:
        return "empty input"
    if (
        _ONLY_TORCH_HAS_AMX
        and query.dtype is torch.bfloat16
        and query.dim() > 1
        and query.size(-2) >= _AMX_QUERIES
    ):
        return "bf16 prefill on a CPU with AMX"
    if query.dtype is torch.float64 and _scores(call) >= _DOUBLE_SCORES:
        return "f64"
    return None


def _scores(call: Call) -> int:
    query, key = call.query, call.key
    return query.numel() // query.size(-1) * key.size(-2) if min(query.dim(), key.dim()) > 1 else 0


def _widens(mask: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Whether the mask has leading axes that no input has, or more queries or keys than they."""
    lengths = zip(reversed(mask.shape), (x.shape[-2:-1] for x in (inputs[1], inputs[0])), strict=False)
    return any(size != 1 and own == (1,) for size, own in lengths) or any(
        all(x.dim() < axis or (x.shape[-axis] == 1 and mask.shape[-axis] != 1) for x in inputs)
        for axis in range(3, mask.dim() + 1)
    )
