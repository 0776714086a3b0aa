"""Calls that torch has to see: it casts them, differentiates them or records them as operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad

from eaves._torch import versions  # It refuses an old torch, so it comes first.

# isort: split
from eaves import _native
from eaves._core.arrays import LONG_NAMES, distinct_copy, dtype_name, refuse_masked
from eaves._core.blocks import Quantized
from eaves._torch import block_operators, operators, seeds

_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def attention(q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
    q, k, v = autocast_inputs(q, k, v, options)
    arguments = {"q": q, "k": k, "v": v, **options}
    formats = [x.format if isinstance(x, Quantized) else None for x in (k, v)]
    for name, x in (("k", k), ("v", v)):
        if isinstance(x, Quantized):
            arguments[name] = x.data
    wanted = differentiated(arguments)
    compiling = torch.compiler.is_dynamo_compiling()
    traced = compiling or _native.is_traced(list(arguments.values()))
    if not wanted and not (traced and isinstance(q, Tensor)):
        return _native.forward(q, k, v, options, False)

    if wanted and any(formats):
        raise ValueError(
            f"{wanted[0]} requires a gradient, but a call with {formats[0] or formats[1]} keys or values "
            "has none; use torch.no_grad(), or dequantize them"
        )
    for name in ("q", "k", "v"):
        if not isinstance(arguments[name], Tensor):
            kind = type(arguments[name]).__name__
            raise TypeError(f"{name} must be a tensor in a call that torch records, but got {kind}")
    if wanted:
        _check_differentiable(wanted, arguments)
    target, return_lse = arguments.pop("out", None), arguments.pop("return_lse", False)
    if return_lse is not None and not isinstance(return_lse, (bool, np.bool_)):
        raise TypeError(f"return_lse must be a bool, but got {type(return_lse).__name__}")
    if target is not None:
        if not isinstance(target, Tensor):
            raise TypeError(
                f"out must be a tensor in a call that torch records, but got {type(target).__name__}"
            )
        arguments["out_dtype"] = target.dtype
    if traced and isinstance(arguments.get("seed"), Tensor):
        arguments["seed"] = seeds.kept(arguments["seed"])

    function: Callable[..., Any] = operators.attention
    operands = _operands(arguments)
    if any(formats):
        function, operands = block_operators.attention, [*formats, *operands]
    elif not traced:
        function = operators.EagerAttention.apply
    elif not compiling and versions.has_transform():
        function = operators.Attention.apply
    out, lse, _ = function(*operands)
    if target is not None:
        if target.shape != out.shape:
            raise ValueError(f"out has shape {list(target.shape)}; it must be {list(out.shape)}")
        out = target.copy_(out)
    return (out, lse) if return_lse else out


def autocast(*arrays: Any) -> Sequence[Any]:
    """Casts as autocast does for torch's own attention."""
    if not torch.is_autocast_enabled("cpu"):
        return arrays
    dtype = torch.get_autocast_dtype("cpu")
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in _AUTOCAST else x for x in arrays]


def autocast_inputs(q: Any, k: Any, v: Any, options: Mapping[str, Any]) -> Sequence[Any]:
    if options.get("page_table") is not None:  # Casting would copy every page, used or not.
        return *autocast(q), k, v
    return autocast(q, k, v)


def differentiated(arguments: Mapping[str, object]) -> list[str]:
    """The names of the arguments that need a gradient. Forward-mode tangents are refused."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    if versions.dual_level() >= 0:
        for name, tensor in tensors.items():
            if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
                raise NotImplementedError(f"{name} has a tangent, but eaves has no forward-mode derivative")
    return [name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()]


def _check_differentiable(wanted: list[str], arguments: Mapping[str, Any]) -> None:
    obstacles = {
        "out=": arguments.get("out") is not None,
        "page_table": arguments.get("page_table") is not None,
        "fp8 keys": arguments["k"].dtype in _FP8,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ValueError(
                f"{wanted[0]} requires a gradient, but a call with {obstacle} has none; use torch.no_grad()"
            )
    for name in wanted:
        if name not in operators.DIFFERENTIABLE:
            raise ValueError(f"{name} requires a gradient, but eaves has none for it; detach it")


def _operands(arguments: dict[str, Any]) -> list[Any]:
    """The arguments in the operator's order and types."""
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

    operands = [
        _as_tensor(name, arguments.pop(name)) if name in arguments else None for name in operators.TENSORS
    ]
    operands += [arguments.pop(name, None) for name in operators.SCALARS]
    for name in arguments:
        raise TypeError(f"{name} is not an option of eaves.attention")
    return operands


def _as_tensor(name: str, value: Any) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if not torch.compiler.is_dynamo_compiling():
        for part in value if isinstance(value, (list, tuple)) else [value]:
            refuse_masked(name, part)
    dtype = operators.TENSORS[name]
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


def merge(outs: Sequence[Any], lses: Sequence[Any], sinks: Any) -> tuple[Any, Any]:
    """`eaves.merge` in torch's own operators, where it must be differentiated or recorded.

    Unlike an operator of our own, they work on any device and under every transform, compiled too.
    """
    parts = [*outs, *lses, sinks]
    if not (
        torch.compiler.is_dynamo_compiling()
        or differentiated({f"part {index}": part for index, part in enumerate(parts)})
        or _native.is_traced(parts)
    ):
        return _native.merge(outs, lses, sinks)
    shapes = [list(out.shape) for out in outs]
    rows = [list(lse.shape) for lse in lses]
    if not outs or any(shape != shapes[0] for shape in shapes) or rows != [shape[:-1] for shape in shapes]:
        raise ValueError(f"outs and lses have shapes {shapes} and {rows}; they must be [..., Ev] and [...]")

    logits = list(lses)
    if sinks is not None:
        per_head, heads = torch.as_tensor(_as_tensor("sinks", sinks), dtype=lses[0].dtype), rows[0][-2:-1]
        if per_head.ndim > 1 or [per_head.numel()] != (heads or [1]):
            raise ValueError(
                f"sinks has shape {list(per_head.shape)}; it must be {heads or [1]}, one per head"
            )
        logits.append(per_head.reshape(*heads, 1).expand_as(lses[0]))
    stacked = torch.stack(logits)
    unseen = stacked.isneginf()
    blind = unseen.all(0)
    stacked = stacked.masked_fill(blind, 0)
    weights = stacked.softmax(0)[: len(outs), ..., None]
    values = torch.stack(list(outs)).masked_fill(unseen[: len(outs), ..., None], 0)
    return (weights * values).sum(0).to(outs[0].dtype), stacked.logsumexp(0).masked_fill(blind, -torch.inf)
