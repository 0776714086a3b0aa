"""`merge` as a torch operator, and its derivative. The parts are stacked along a new first axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _native


def _forward(outs: Tensor, lses: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    return _native.merge(outs.contiguous().unbind(), lses.unbind(), sinks)


def _fake_forward(outs: Tensor, lses: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])


merge = torch.library.custom_op(
    "eaves::merge",
    _forward,
    mutates_args=(),
    schema="(Tensor outs, Tensor lses, Tensor? sinks) -> (Tensor, Tensor)",
)


class Merge(torch.autograd.Function):
    """The derivative is in torch's own operators, so it can be differentiated again."""

    generate_vmap_rule = True

    @staticmethod
    def forward(outs: Tensor, lses: Tensor, sinks: Tensor | None) -> Any:
        return merge(outs, lses, sinks)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        d_out, d_lse = output_gradients
        outs, logits, sinks = ctx.saved_tensors
        parts, d_out = outs.shape[0], d_out.to(logits.dtype)
        # A sink is one more part, whose output is zero.
        if sinks is not None:
            per_head = sinks.to(logits.dtype).unsqueeze(-1)
            logits = torch.cat([logits, per_head.expand_as(logits[:1])])
            outs = torch.cat([outs, torch.zeros_like(outs[:1])])
        # A part that saw no key may hold anything, and a row that saw none has no weights.
        unseen = logits.isneginf()
        weights = logits.masked_fill(unseen.all(0), 0).softmax(0).masked_fill(unseen, 0)
        d_weights = (outs.masked_fill(unseen[..., None], 0) * d_out).sum(-1)
        d_logits = weights * (d_weights - (weights * d_weights).sum(0) + d_lse)
        d_sinks = None if sinks is None else d_logits[parts:].sum(-1).sum_to_size(sinks.shape)
        return weights[:parts, ..., None] * d_out, d_logits[:parts], d_sinks


merge.register_fake(_fake_forward)
merge.register_autograd(Merge.backward, setup_context=Merge.setup_context)
