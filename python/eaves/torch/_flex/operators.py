"""FlexAttention as torch operators, and its derivative.

They take a list of tensors, and a `Call` as text.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from eaves import _native
from eaves._torch import autograd, operators
from eaves._torch.context import is_traced
from eaves.torch._flex import blocks
from eaves.torch._flex.call import Call, parse
from eaves.torch._flex.graph import F64
from eaves.torch._flex.lowering import bind

# Up to this size, rounding a score to f32 changes its weight by less than 1e-5.
_LARGEST_ROUNDED_SCORE = 128


def _native_arguments(
    tensors: Sequence[Tensor], call: Call, parameters: Mapping[int, int] | None
) -> tuple[dict[str, Any], tuple[Any, ...]]:
    q, k = tensors[:2]
    sizes = [max(q.shape[0], k.shape[0]), *q.shape[1:3], k.shape[2]]
    block_mask = None
    if call.block_lists:
        rows, columns = (-(-length // size) for length, size in zip(sizes[2:], call.block_size, strict=True))
        lists = [tensors[index] for index in call.block_lists]
        partial = blocks.PARTIAL if call.mask_mod else blocks.FULL
        block_mask = blocks.states(lists, rows, columns, partial), call.block_size
    score_mod = bind(call.score_mod, tensors, sizes, parameters) if call.score_mod else None
    mask_mod = bind(call.mask_mod, tensors, sizes, None) if call.mask_mod else None
    bias = None if call.bias is None else tensors[call.bias]
    return {"scale": call.scale, "bias": bias, "return_lse": True}, (block_mask, score_mod, mask_mod)


def _forward(tensors: Sequence[Tensor], text: str) -> Any:
    """Returns out, lse, and each row's maximum and sum."""
    call = parse(text)
    _, _, stats = results = _native.flex_forward(tensors[:3], *_native_arguments(tensors, call, None))
    if not _needs_double(tensors, call, stats):
        return results
    return tuple(own.copy_(x) for own, x in zip(results, _forward(_doubled(tensors), text), strict=True))


def _needs_double(tensors: Sequence[Tensor], call: Call, stats: Tensor) -> bool:
    """Whether scores in f64 are so large that the softmax must be in f64 too, as with times of day."""
    has_double_bias = call.bias is not None and tensors[call.bias].dtype is torch.float64
    if stats.dtype is torch.float64 or not (
        has_double_bias or (call.score_mod and call.score_mod[-1].type == F64)
    ):
        return False
    return not (stats[..., 0].abs() <= _LARGEST_ROUNDED_SCORE).all()


def _doubled(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [*(x.double() for x in tensors[:3]), *tensors[3:]]


def _fake_forward(tensors: Sequence[Tensor], text: str) -> tuple[Tensor, Tensor, Tensor]:
    absent = [None] * (len(operators.TENSORS) + len(operators.SCALARS) - 3)
    return operators.fake_forward(*tensors[:3], *absent)


def _new_gradients(*arguments: Any) -> list[Tensor]:
    *_, tensors, _, wanted = arguments
    return [torch.empty_like(tensors[index]) for index in wanted]


def _backward(
    d_out: Tensor,
    d_lse: Tensor | None,
    out: Tensor,
    stats: Tensor,
    tensors: list[Tensor],
    text: str,
    wanted: list[int],
) -> list[Tensor]:
    """The gradients of the tensors with the indices in `wanted`."""
    call, gradients = parse(text), dict(zip(wanted, _new_gradients(tensors, text, wanted), strict=True))
    if _needs_double(tensors, call, stats):
        tensors, d_lse = _doubled(tensors), None if d_lse is None else d_lse.double()
        out, _, stats = _forward(tensors, text)
        exact = _backward(d_out.double(), d_lse, out, stats, tensors, text, wanted)
        return [own.copy_(x) for own, x in zip(gradients.values(), exact, strict=True)]
    built_in = (0, 1, 2, call.bias)
    captured = [index for index in wanted if index not in built_in]
    *starts, count = accumulate((tensors[index].numel() for index in captured), initial=0)
    parameters, sums = dict(zip(captured, starts, strict=True)), stats.new_empty(count, dtype=torch.float64)
    options, flex = _native_arguments(tensors, call, parameters)
    targets = [None if index is None else gradients.get(index) for index in built_in]
    _native.flex_backward(
        (*tensors[:3], out, stats), d_out, d_lse, options, targets, flex, sums if count else None
    )
    for index, start in parameters.items():
        gradients[index].copy_(sums[start : start + tensors[index].numel()].view(tensors[index].shape))
    return list(gradients.values())


_operator = torch.library.custom_op(
    "eaves::flex_attention",
    _forward,
    mutates_args=(),
    schema="(Tensor[] tensors, str call) -> (Tensor, Tensor, Tensor)",
)
_backward_operator = torch.library.custom_op(
    "eaves::flex_attention_backward",
    _backward,
    mutates_args=(),
    schema="(Tensor d_out, Tensor? d_lse, Tensor out, Tensor stats, Tensor[] tensors, str call, int[] wanted)"
    " -> Tensor[]",
)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    (tensors, ctx.text), (out, _, stats) = inputs, output
    ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(out, stats, *tensors)


def _differentiate(ctx: Any, needed: Sequence[bool], d_out: Tensor | None, d_lse: Tensor | None) -> list[Any]:
    out, stats, *tensors = ctx.saved_tensors
    d_out = out.new_zeros(()).expand_as(out) if d_out is None else d_out
    wanted = [index for index, is_needed in enumerate(needed) if is_needed]
    # In gradient mode, the operator records that it has no derivative of its own.
    direct = not torch.is_grad_enabled() and autograd.is_direct(d_out, d_lse, tensors)
    gradients = (_backward if direct else _backward_operator)(
        d_out, d_lse, out, stats, tensors, ctx.text, wanted
    )
    known = dict(zip(wanted, gradients, strict=True))
    return [known.get(index) for index in range(len(tensors))]


class _Eager(torch.autograd.Function):
    """Skips the dispatcher, whose first call of an operator takes seconds."""

    @staticmethod
    def forward(ctx: Any, text: str, *tensors: Tensor) -> Any:
        output = _forward(tensors, text)
        _save(ctx, (tensors, text), output)
        return output

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Any, ...]:
        return None, *_differentiate(ctx, ctx.needs_input_grad[1:], *output_gradients[:2])


def attend(tensors: list[Tensor], call: Call) -> Any:
    """Out, lse and the rows' statistics, with gradients."""
    return _operator(tensors, call.text()) if is_traced(*tensors) else _Eager.apply(call.text(), *tensors)


_operator.register_fake(_fake_forward)
_operator.register_autograd(
    lambda ctx, d_out, d_lse, _: (_differentiate(ctx, ctx.needs_input_grad[0], d_out, d_lse), None),
    setup_context=_save,
)
_backward_operator.register_fake(_new_gradients)
_backward_operator.register_autograd(autograd.refuse_second_derivative)
