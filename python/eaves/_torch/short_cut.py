"""The derivative of the drop-in's short cut. It leaves all that it can to the backward pass."""

from typing import Any

import torch
from torch import Tensor

from eaves import _native
from eaves._core.contract import Translation
from eaves._torch import operators


class ShortCut(torch.autograd.Function):
    """Takes query, key, value and mask, and then a tuple of the call's results, translation and scale."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        call: tuple[Tensor, Tensor, Translation, float | None] = arguments[4]
        out, stats, ctx.translation, ctx.scale = call
        ctx.save_for_backward(out, stats, *arguments[:4])
        return out

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        out, stats, q, k, v, mask = ctx.saved_tensors
        translation: Translation = ctx.translation
        given: dict[str, Any] = {"scale": ctx.scale, **translation.options}
        if translation.mask_option is not None:
            given[translation.mask_option] = mask
        if not torch.is_grad_enabled() and operators.are_plain(
            (*output_gradients, out, stats, q, k, v, mask)
        ):
            needed = ctx.needs_input_grad
            gradients = [torch.empty_like(x) if needed[at] else None for at, x in enumerate((q, k, v, mask))]
            _native.backward((q, k, v, out, stats), output_gradients[0], None, given, gradients, False)
            return *gradients, None
        given.update(q=q, k=k, v=v)
        if "q_offset" in given:
            given["q_offset"] = torch.full((), given["q_offset"], device="cpu")
        operands = [given.get(name) for name in (*operators.TENSORS, *operators.SCALARS)]
        return operators.differentiate(
            output_gradients[0], None, (out, stats), ctx.needs_input_grad, operands
        )


# `Function.apply` only adds what torch.func needs, and the short cut is not taken under that.
record = super(torch.autograd.Function, ShortCut).apply
