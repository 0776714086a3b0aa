"""The kernels as torch operators, and their derivative.

Both operators take the options as flat operands: first `TENSORS`, then `SCALARS`. Eager calls skip the
dispatcher, which costs more than a small call, and use `EagerAttention` instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from eaves import _native
from eaves._torch import versions

# The type that each gets if it is given as plain numbers. Those with a gradient come first.
TENSORS: dict[str, torch.dtype | None] = {
    **dict.fromkeys(("q", "k", "v", "bias")),
    "sinks": torch.float64,
    **dict.fromkeys(("mask", "kv_lens", "q_offset")),
    "alibi_slopes": torch.float64,
    "seed": None,
    **dict.fromkeys(("k_scale", "v_scale"), torch.float64),
    **dict.fromkeys(("page_table", "cu_seqlens_q", "cu_seqlens_k")),
}
SCALARS = {
    "causal": "bool",
    "window_left": "SymInt",
    "window_right": "SymInt",
    "scale": "float",
    "softcap": "float",
    "dropout_p": "float",
    "compute": "str",
    "flush_denormals": "bool",
    "threads": "int",
    "out_dtype": "ScalarType",
}
_GRADIENTS = 5
DIFFERENTIABLE = tuple(TENSORS)[:_GRADIENTS]
SCHEMA = ", ".join(
    [f"Tensor {name}" for name in tuple(TENSORS)[:3]]
    + [f"Tensor? {name}" for name in tuple(TENSORS)[3:]]
    + [f"{kind}? {name}" for name, kind in SCALARS.items()]
)


def unpack(operands: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
    options = dict(zip((*TENSORS, *SCALARS), operands, strict=True))
    options["window"] = options.pop("window_left"), options.pop("window_right")
    return options.pop("q"), options.pop("k"), options.pop("v"), options


def forward(*operands: Any) -> Any:
    """Returns out, lse and the row statistics that the backward pass needs."""
    q, k, v, options = unpack(operands)
    return _native.forward(q, k, v, {**options, "return_lse": True}, True)


def fake_forward(*operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, options = unpack(operands)
    if options["cu_seqlens_q"] is not None or options["page_table"] is not None:
        rows = list(q.shape[:-1])
    elif max(q.ndim, k.ndim, v.ndim) == 2:
        rows = [q.shape[0]]
    else:
        heads = q.shape[-3] if q.ndim > 2 else 1
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])  # type: ignore[no-untyped-call]
        rows = [*batch, heads, q.shape[-2]]
    shape = [*rows, v.shape[-1]]
    out = torch.empty_permuted(
        shape, axis_order(q, len(shape)), dtype=options["out_dtype"] or q.dtype, device=q.device
    )
    sums = torch.float64 if q.dtype == torch.float64 else torch.float32
    return out, q.new_empty(rows, dtype=sums), q.new_empty([*rows, 2], dtype=sums)


def axis_order(q: Tensor, rank: int) -> list[int]:
    """The order that the native `Array::new_alike` chooses, for symbolic sizes."""
    order = list(range(rank))
    if q.ndim == rank and _typical(q.numel()) != 0:
        strides = [_typical(stride) for stride in q.stride()]
        places = [axis for axis in order[:-1] if _typical(q.shape[axis]) > 1 and strides[axis] != 0]
        for place, axis in zip(places, sorted(places, key=strides.__getitem__, reverse=True), strict=True):
            order[place] = axis
    return order


def depends_on_data(size: int | torch.SymInt) -> bool:
    """Whether a traced size is known only when the graph runs, so that nothing may branch on it."""
    if isinstance(size, int):
        return False
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols(size))


def _typical(size: Any) -> Any:
    """A size, or an example of one that depends on data. An axis of 0 or 1 would fit any order."""
    if not depends_on_data(size):
        return size
    expression = size.node.expr
    return int(expression.xreplace(dict.fromkeys(expression.free_symbols, 1 << 20)))


def _new_gradients(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, stats: Tensor, wanted: int, *operands: Any
) -> tuple[Tensor, ...]:
    """Bit i of `wanted` asks for operand i's gradient. An operator cannot return None for the others."""
    return tuple(
        torch.empty_like(operands[index]) if wanted >> index & 1 else stats.new_empty(0)
        for index in range(_GRADIENTS)
    )


def _backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, stats: Tensor, wanted: int, *operands: Any
) -> tuple[Tensor, ...]:
    gradients = _new_gradients(d_out, d_lse, out, stats, wanted, *operands)
    *targets, d_sinks = _only(wanted, gradients)
    q, k, v, options = unpack(operands)
    sums = _native.backward((q, k, v, out, stats), d_out, d_lse, options, targets, d_sinks is not None)
    if d_sinks is not None:
        d_sinks.copy_(torch.tensor(sums, dtype=torch.float64, device="cpu").view_as(d_sinks))
    return gradients


def _are_batched(*gradients: Tensor | None) -> bool:
    """The gradients of `is_grads_batched` look like plain tensors, but have no storage."""
    if torch.compiler.is_dynamo_compiling() or _native.is_traced(gradients):
        return False
    return not all(versions.has_storage(d) for d in gradients if d is not None)


def are_plain(operands: Sequence[Any], gradients: int = 1) -> bool:
    """Whether a backward call can skip the dispatcher. The operands start with this many gradients."""
    if torch.compiler.is_dynamo_compiling() or _native.is_traced(operands):
        return False
    return all(d is None or versions.has_storage(d) for d in operands[:gradients])


def _only(wanted: int, gradients: Sequence[Tensor]) -> list[Tensor | None]:
    return [gradient if wanted >> index & 1 else None for index, gradient in enumerate(gradients)]


attention = torch.library.custom_op(
    "eaves::attention", forward, mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor, Tensor)"
)
attention_backward = torch.library.custom_op(
    "eaves::attention_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor d_out, Tensor? d_lse, Tensor out, Tensor stats, int wanted, {SCHEMA})"
    f" -> ({', '.join(['Tensor'] * _GRADIENTS)})",
)


class Attention(torch.autograd.Function):
    """The derivative, in the form that torch.func and the operator both need."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*operands: Any) -> Any:
        return attention(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        out, _, stats = output
        ctx.mark_non_differentiable(stats)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, stats, *inputs[: len(TENSORS)])
        ctx.scalars = inputs[len(TENSORS) :]

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        d_out, d_lse, _ = output_gradients
        if d_out is None and d_lse is None:
            return (None,) * len(ctx.needs_input_grad)
        out, stats, *tensors = ctx.saved_tensors
        if d_out is None:
            d_out = out.new_zeros(()).expand_as(out)
        return differentiate(d_out, d_lse, (out, stats), ctx.needs_input_grad, [*tensors, *ctx.scalars])


def differentiate(
    d_out: Tensor,
    d_lse: Tensor | None,
    saved: tuple[Tensor, Tensor],
    needed: Sequence[bool],
    operands: Sequence[Any],
) -> tuple[Tensor | None, ...]:
    """One gradient or None for each of `needed`, which starts like the operands. `saved` is out and stats."""
    wanted = sum(1 << index for index in range(_GRADIENTS) if needed[index])
    # Gradient mode is on here only if the caller may differentiate again.
    # Under the batching of `is_grads_batched`, only the operator records its refusal to.
    again = torch.is_grad_enabled() and not _are_batched(d_out, d_lse)
    function = AttentionBackward.apply if again else AttentionBackward.forward
    gradients = function(d_out, d_lse, *saved, wanted, *operands)
    return (*_only(wanted, gradients), *[None] * (len(needed) - _GRADIENTS))


class EagerAttention(torch.autograd.Function):
    """The same in the older form, which torch calls without inspecting a signature each time."""

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Any:
        output = forward(*operands)
        Attention.setup_context(ctx, operands, output)
        return output

    backward = staticmethod(Attention.backward)


class AttentionBackward(torch.autograd.Function):
    """Puts a node in the graph that refuses a second derivative, which would otherwise be a silent zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*operands: Any) -> Any:
        return (_backward if are_plain(operands, 2) else attention_backward)(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> NoReturn:
        raise NotImplementedError(
            "eaves has no second derivative of attention; use torch's MATH back end for that call"
        )


attention.register_fake(fake_forward)
attention.register_autograd(Attention.backward, setup_context=Attention.setup_context)
attention_backward.register_fake(_new_gradients)
attention_backward.register_autograd(
    AttentionBackward.backward, setup_context=AttentionBackward.setup_context
)
