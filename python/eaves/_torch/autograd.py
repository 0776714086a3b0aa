"""Attention's derivative: the operator's for traced calls, and an eager function's, with one `backward`.

Both take q, k, v and then the tensor options, with the bias and the sinks first. Their context holds:
- `saved_tensors`: out, the row statistics, and those tensors;
- `names`: the options that the tensors after v stand for;
- `scalars`: the other options.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from eaves import _native
from eaves._torch import operators, versions
from eaves._torch.context import is_traced
from eaves._torch.operators import GRADIENTS, TENSOR_OPTIONS, TENSORS


def is_direct(d_out: Tensor, d_lse: Tensor | None, saved: Sequence[Any]) -> bool:
    """Whether a backward pass can skip the dispatcher."""
    if torch.compiler.is_dynamo_compiling() or _native.is_traced((d_out, d_lse, *saved)):
        return False
    # The gradients of `is_grads_batched` look like plain tensors, but have no storage.
    return bool(versions.has_storage(d_out) and (d_lse is None or versions.has_storage(d_lse)))


def _backward(ctx: Any, d_out: Any, d_lse: Any = None, _d_stats: Any = None) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    if d_out is None and d_lse is None:
        return (None,) * len(needed)
    out, stats, *tensors = saved = ctx.saved_tensors
    if d_out is None:
        d_out = out.new_zeros(()).expand_as(out)
    options = dict(zip(ctx.names, tensors[3:]), **ctx.scalars)  # noqa: B905  `strict` would slow a tiny call.
    # Gradient mode is on here only if the caller may differentiate again.
    if not torch.is_grad_enabled() and is_direct(d_out, d_lse, saved):
        gradients = operators.compute_gradients(d_out, d_lse, out, stats, tensors, options, needed)
    else:
        gradients = _recorded_gradients(d_out, d_lse, out, stats, tensors, options, needed)
    return gradients + (None,) * (len(needed) - GRADIENTS)


def _recorded_gradients(
    d_out: Tensor,
    d_lse: Tensor | None,
    out: Tensor,
    stats: Tensor,
    tensors: Sequence[Any],
    options: dict[str, Any],
    needed: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """`compute_gradients` where torch has to see it."""
    wanted = sum(1 << index for index in range(GRADIENTS) if needed[index])
    q, k, v, *_ = tensors
    operands = operators.pack({"q": q, "k": k, "v": v, **options})
    # Under the batching of `is_grads_batched`, only the operator itself records its refusal.
    may_differentiate = torch.is_grad_enabled() and (is_traced(d_out, d_lse) or is_direct(d_out, d_lse, ()))
    function = _Gradients.apply if may_differentiate else operators.attention_backward
    gradients = function(d_out, d_lse, out, stats, wanted, *operands)
    return tuple(gradient if needed[index] else None for index, gradient in enumerate(gradients))


def refuse_second_derivative(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError(
        "eaves has no second derivative of attention; use torch's MATH back end for that call"
    )


class _Gradients(torch.autograd.Function):
    """Puts a node in the graph that refuses a second derivative, which would otherwise be a silent zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        d_out, d_lse, *others = arguments
        direct = is_direct(d_out, d_lse, others)
        return (operators.backward if direct else operators.attention_backward)(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        pass

    backward = staticmethod(refuse_second_derivative)


class OperatorAttention(torch.autograd.Function):
    """The operator with its derivative. torch.func needs them as a function; the rest of torch does not."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*operands: Any) -> Any:
        return operators.attention(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        out, _, stats = output
        ctx.mark_non_differentiable(stats)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, stats, *inputs[: len(TENSORS)])
        ctx.names, ctx.scalars = TENSOR_OPTIONS, operators.scalar_options(inputs)

    backward = staticmethod(_backward)


class EagerAttention(torch.autograd.Function):
    """Skips the dispatcher, which costs more than a small call.

    Its last input is `(names, scalars, results)`. With no results it runs the kernel, and returns out and
    lse. The drop-in's fast path has run it already, passes out and the statistics, and gets out.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.names, ctx.scalars, results = inputs[-1]
        if results is not None:
            ctx.save_for_backward(*results, *inputs[:-1])
            return results[0]
        q, k, v, *tensors, _ = inputs
        options = dict(zip(ctx.names, tensors, strict=True), **ctx.scalars, return_lse=True)
        out, lse, stats = _native.forward(q, k, v, options, True)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, stats, *inputs[:-1])
        return out, lse

    backward = staticmethod(_backward)


# For the fast path. `Function.apply` only adds what torch.func needs, and that never takes the fast path.
record = super(torch.autograd.Function, EagerAttention).apply

operators.attention.register_autograd(_backward, setup_context=OperatorAttention.setup_context)
operators.attention_backward.register_autograd(refuse_second_derivative)
