"""Higher derivatives for the calls that torch would give to its MATH kernel."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from eaves import _native
from eaves._torch import versions
from eaves.torch._report import Route, count
from eaves.torch._routing import Call


class SecondOrder(torch.autograd.Function):
    """Copies eaves' result. An ordinary backward pass goes on through it to eaves' kernel.

    One that may itself be differentiated is taken by torch's operators instead, with all the weights.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, seed: Tensor | None, *arguments: Any) -> Tensor:
        ctx.save_for_backward(seed, *arguments[:4])
        ctx.scalars = arguments[4:]
        return out.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (d_out,), needed = output_gradients, ctx.needs_input_grad[2:]
        if torch.compiler.is_dynamo_compiling():  # Compiled autograd in torch 2.6 cannot add None.
            pairs = zip_longest(ctx.saved_tensors[1:], needed)
            return d_out, None, *(torch.zeros_like(x) if need else None for x, need in pairs)
        again = torch.is_grad_enabled()
        if not again and versions.dual_level() < 0:
            return d_out, None, *(None for _ in needed)
        count(Route("torch", "backward pass that is differentiated again"))
        seed, *tensors = ctx.saved_tensors
        call = Call(*tensors, *ctx.scalars)
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            out = _unfused(call, seed)
        inputs = [x for x, need in zip(tensors, needed, strict=False) if need]
        gradients = iter(torch.autograd.grad(out, inputs, d_out, create_graph=again))
        return None, None, *(next(gradients) if need else None for need in needed)


def _unfused(call: Call, seed: Tensor | None) -> Tensor:
    """The call in torch's operators, with eaves' dropout pattern."""
    wide = torch.promote_types(call.query.dtype, torch.float32)
    query, key, value = (x.to(wide) for x in call[:3])
    mask = call.attn_mask
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0, -torch.inf)
    out, weights = torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, mask, 0.0, call.is_causal, scale=call.scale, enable_gqa=call.enable_gqa
    )
    if seed is not None:
        if call.enable_gqa:
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
        kept = _kept([*out.shape[:-1], key.shape[-2]], call.dropout_p, seed)
        out = (weights * kept) @ value * (1 / (1 - call.dropout_p) if call.dropout_p < 1 else 0)
    result: Tensor = out.to(call.query.dtype)
    return result


def _kept(shape: list[int], dropout_p: float, seed: Tensor) -> Tensor:
    """Which weights of this shape dropout keeps.

    The kernel stores no pattern, but a bias's gradient shows it. With equal scores and values of one, it is
    `(factor - out) / keys`, where a weight's factor is zero if it was dropped and else at least one.
    """
    one = torch.ones((), dtype=torch.float32, device="cpu")
    q, kv = one.expand(*shape[:-1], 1), one.expand(shape[-1], 1)
    options = {"bias": one.expand(shape), "dropout_p": dropout_p, "seed": seed}
    out, stats = _native.forward(q, kv, kv, options, True)
    d_bias = one.new_empty(shape)
    _native.backward((q, kv, kv, out, stats), q, None, options, (None, None, None, d_bias), False)
    return d_bias.mul_(shape[-1]).add_(out) > 0.5
