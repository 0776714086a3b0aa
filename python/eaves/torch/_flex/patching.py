"""Routes torch's `flex_attention` under a patch.

It is a Python function that refuses gradients on a CPU before it reaches any operator, so its code is
exchanged. The function stays the same object, so names that were imported earlier follow.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as _stock

from eaves.torch._flex import compiled, entry

_function: Any = _stock.flex_attention
_original: Any = FunctionType(_function.__code__, _function.__globals__, argdefs=_function.__defaults__)
_original.__kwdefaults__, _original.__annotations__ = _function.__kwdefaults__, _function.__annotations__


def install(undo: ExitStack) -> None:
    undo.callback(setattr, _function, "__code__", _function.__code__)
    undo.callback(vars(_function).pop, "__signature__", None)
    _function.__signature__ = inspect.signature(_original)
    _function.__code__ = _stand_in.__code__


def _stand_in(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Any,
    block_mask: Any,
    scale: Any,
    enable_gqa: Any,
    return_lse: Any,
    kernel_options: Any,
    **later: Any,
) -> Any:
    # This runs with the globals and the defaults of torch's function.
    from eaves.torch._flex.patching import patched

    return patched(
        (query, key, value), score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, later
    )


def patched(
    inputs: tuple[Tensor, Tensor, Tensor],
    score_mod: Callable[..., Any] | None,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Any,
    later: dict[str, Any],
) -> Any:
    arguments, return_aux = (score_mod, block_mask, scale, enable_gqa, return_lse), later.get("return_aux")

    def decline() -> Any:
        return _original(*inputs, *arguments, kernel_options, **later)

    if any(name != "return_aux" for name in later) or not all(isinstance(x, Tensor) for x in inputs):
        return decline()
    if not torch.compiler.is_dynamo_compiling():
        return compiled.route(inputs, lambda: entry.serve(inputs, *arguments, return_aux, None), decline)
    if not inputs[0].is_cpu or inputs[0].is_nested:
        return decline()
    wants_lse = return_lse or (return_aux is not None and return_aux.lse)
    fallback: Any = _stock._apply_kernel_options(*inputs, wants_lse, kernel_options)
    return entry.serve(inputs, *arguments, return_aux, fallback)
