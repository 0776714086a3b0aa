"""Runs a call on eaves, and allows the program all that torch's kernel for that call would.

torch has two on the CPU. The fused one lays its result out like the query, and saves its arguments and
its result for the backward pass. MATH is made of ordinary operators: its result is contiguous, neither
that nor the arguments need stay as they are, and it has derivatives of any order.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from eaves._core import drop_in
from eaves._torch import versions
from eaves.torch._routing import Call
from eaves.torch._second_order import SecondOrder

_CHOICE = torch.ops.aten._fused_sdp_choice.default
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


def serve(call: Call) -> Tensor:
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = call
    differentiated = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call[:4])
    if differentiated and not _is_fused(call):
        return _train_like_math(call)
    # The fused kernel saves a bool mask's conversion to floats, so the program may reuse the mask.
    if differentiated and mask is not None and mask.dtype is torch.bool:
        mask = _copy(mask)
    if differentiated and not versions.has_dispatch_mode():
        query, key, value = map(_with_tokens_outermost, (query, key, value))
    out = drop_in.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    if query.is_contiguous() or not _is_fused(call):
        return out.contiguous()
    return laid_out_like(query, out)


def laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    """`out`, copied if its strides are not those that `empty_like(query)` has."""
    if out.stride() == query.stride():
        return out
    like_query = torch.empty_like(query)
    return out if out.stride() == like_query.stride() else like_query.copy_(out)


def _with_tokens_outermost(x: Tensor) -> Tensor:
    """The same tensor, whose gradient will lie in memory as the fused kernel's does: `[B, L, H, E]`."""
    if not x.requires_grad or x.dim() < 3 or x.transpose(-2, -3).is_contiguous():
        return x
    alias = x.view_as(x)
    alias.register_hook(  # type: ignore[no-untyped-call]
        lambda gradient: (
            gradient if gradient is None else gradient.transpose(-2, -3).contiguous().transpose(-2, -3)
        )
    )
    return alias


def _is_fused(call: Call) -> bool:
    # Without MATH, torch raises where it cannot fuse, and eaves can serve those calls too.
    if not torch.backends.cuda.math_sdp_enabled():  # type: ignore[no-untyped-call]
        return call.query.shape[-1:] == call.value.shape[-1:]
    # By the ordinary way, a fake tensor would get the choice for the meta device.
    choice = _CHOICE.redispatch(_CPU, *call[:6], scale=call.scale, enable_gqa=call.enable_gqa)
    return bool(choice != SDPBackend.MATH.value)


def _train_like_math(call: Call) -> Tensor:
    query, key, value = (x.clone(memory_format=torch.contiguous_format) for x in call[:3])
    mask = None if call.attn_mask is None else _copy(call.attn_mask)
    options: dict[str, Any] = {"dropout_p": call.dropout_p, "scale": call.scale}
    out: Tensor = drop_in.attend(query, key, value, mask, call.is_causal, call.enable_gqa, options)
    if versions.has_dispatch_mode():  # A compiled graph has no second derivative.
        return out.clone(memory_format=torch.contiguous_format)
    return cast(Tensor, SecondOrder.apply(out, options.get("seed"), query, key, value, mask, *call[4:]))


def _copy(mask: Tensor) -> Tensor:
    """A copy in which broadcast axes stay so, unless each element needs a gradient of its own."""
    if mask.requires_grad or mask.layout is not torch.strided:
        return mask.clone()
    return distinct(mask).clone().expand(mask.shape)


def distinct(mask: Tensor) -> Tensor:
    """The view in which each broadcast axis has size one."""
    return mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride())]
