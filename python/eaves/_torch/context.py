"""What torch's present state means for a call: tracing, autocast and differentiation."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from eaves import _native
from eaves._torch import versions

_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)


def is_traced(*arguments: object) -> bool:
    """Whether a call on these is being recorded. It must then be an operator, and may read no values."""
    return torch.compiler.is_dynamo_compiling() or _native.is_traced(arguments)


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
