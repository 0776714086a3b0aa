"""Attention and its gradients as torch operators. Exported programs hold their names and schemas.

Both take the options as flat operands: first `TENSORS`, then `SCALARS`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eaves import _native
from eaves._core.arrays import LONG_NAMES, distinct_copy, dtype_name, refuse_masked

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
GRADIENTS = 5
DIFFERENTIABLE = tuple(TENSORS)[:GRADIENTS]
TENSOR_OPTIONS = tuple(TENSORS)[3:]
SCHEMA = ", ".join(
    ["Tensor q", "Tensor k", "Tensor v"]
    + [f"Tensor? {name}" for name in TENSOR_OPTIONS]
    + [f"{kind}? {name}" for name, kind in SCALARS.items()]
)


def pack(arguments: dict[str, Any]) -> list[Any]:
    """q, k, v and the options as the operator's operands. It empties `arguments`."""
    window = arguments.pop("window", None)
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise TypeError(f"window must be a pair (left, right), but got {window!r}")
        arguments["window_left"], arguments["window_right"] = window
    dtype = arguments.get("out_dtype")
    if dtype is not None and not isinstance(dtype, torch.dtype):
        arguments["out_dtype"] = getattr(torch, LONG_NAMES[dtype_name("out_dtype", dtype)])
    seed = arguments.get("seed")
    if isinstance(seed, int) and 1 << 63 <= seed < 1 << 64:
        arguments["seed"] = seed - (1 << 64)

    operands = [as_tensor(name, arguments.pop(name)) if name in arguments else None for name in TENSORS]
    operands += [arguments.pop(name, None) for name in SCALARS]
    for name in arguments:
        raise TypeError(f"{name} is not an option of eaves.attention")
    return operands


def as_tensor(name: str, value: Any) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if not torch.compiler.is_dynamo_compiling():
        for part in value if isinstance(value, (list, tuple)) else [value]:
            refuse_masked(name, part)
    dtype = TENSORS[name]
    try:
        if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
            return torch.full((), value, dtype=dtype or torch.int64, device="cpu")
        if isinstance(value, range):  # torch would visit every element before it found a huge one too large.
            value = list(value)
        if not torch.compiler.is_dynamo_compiling() and isinstance(value, np.ndarray):
            return _from_numpy(value).to(dtype=dtype)
        return torch.as_tensor(value, dtype=dtype, device="cpu")
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} must convert to a tensor in a call that torch records: {error}") from None


def _from_numpy(array: NDArray[Any]) -> Tensor:
    """Shares the array's memory, unless it is laid out in a way that a tensor cannot be."""
    if array.dtype.isnative and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides):
        return torch.from_numpy(array)
    return torch.from_numpy(distinct_copy(array)).expand(array.shape)


def scalar_options(operands: Sequence[Any]) -> dict[str, Any]:
    options = dict(zip(SCALARS, operands[len(TENSORS) :], strict=True))
    options["window"] = options.pop("window_left"), options.pop("window_right")
    return options


def unpack(operands: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
    """Undoes `pack`."""
    q, k, v, *tensors = operands[: len(TENSORS)]
    return q, k, v, dict(zip(TENSOR_OPTIONS, tensors, strict=True), **scalar_options(operands))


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


def compute_gradients(
    d_out: Tensor,
    d_lse: Tensor | None,
    out: Tensor,
    stats: Tensor,
    tensors: Sequence[Any],
    options: dict[str, Any],
    needed: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """Runs the backward kernel. `tensors`, `needed` and the result start in the order of `DIFFERENTIABLE`."""
    q, k, v, bias = tensors[:4]
    needs_q, needs_k, needs_v, needs_bias, needs_sinks = needed[:GRADIENTS]
    targets = (
        torch.empty_like(q) if needs_q else None,
        torch.empty_like(k) if needs_k else None,
        torch.empty_like(v) if needs_v else None,
        torch.empty_like(bias) if needs_bias else None,
    )
    sums = _native.backward((q, k, v, out, stats), d_out, d_lse, options, targets, needs_sinks)
    if not needs_sinks:
        return *targets, None
    d_sinks = torch.empty_like(options["sinks"])
    return *targets, d_sinks.copy_(torch.tensor(sums, dtype=torch.float64, device="cpu").view_as(d_sinks))


def backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, stats: Tensor, wanted: int, *operands: Any
) -> tuple[Tensor, ...]:
    """Bit i of `wanted` asks for operand i's gradient. The others are empty: a result cannot be None."""
    needed = [bool(wanted >> index & 1) for index in range(GRADIENTS)]
    *_, options = unpack(operands)
    gradients = compute_gradients(d_out, d_lse, out, stats, operands, options, needed)
    return tuple(stats.new_empty(0) if gradient is None else gradient for gradient in gradients)


def _fake_backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, stats: Tensor, wanted: int, *operands: Any
) -> tuple[Tensor, ...]:
    return tuple(
        torch.empty_like(operands[index]) if wanted >> index & 1 else stats.new_empty(0)
        for index in range(GRADIENTS)
    )


attention = torch.library.custom_op(
    "eaves::attention", forward, mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor, Tensor)"
)
attention.register_fake(fake_forward)
attention_backward = torch.library.custom_op(
    "eaves::attention_backward",
    backward,
    mutates_args=(),
    schema=f"(Tensor d_out, Tensor? d_lse, Tensor out, Tensor stats, int wanted, {SCHEMA})"
    f" -> ({', '.join(['Tensor'] * GRADIENTS)})",
)
attention_backward.register_fake(_fake_backward)
