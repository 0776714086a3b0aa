"""The check of torch's version, and the private functions of torch that direct calls use.

Those save time, or tell what no public function does. Where one is missing, a public one stands in, or
else the answer that sends a call through torch's dispatcher, which is slower and always right.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

OLDEST = "2.6"

if tuple(map(int, torch.__version__.split(".")[:2])) < tuple(map(int, OLDEST.split("."))):
    raise ImportError(f"eaves needs torch {OLDEST} or later, but {torch.__version__} is installed")


def private(path: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """The function at `torch.<path>`, or `otherwise` if this torch has none."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found or otherwise


def _empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# What inductor's graphs allocate with. It skips the dispatcher, which is most of `torch.empty`'s time.
empty_strided = private("_C._dynamo.guards._empty_strided_cpu", _empty_strided)
is_autocasting = private("_C._is_any_autocast_enabled", partial(torch.is_autocast_enabled, "cpu"))
has_storage = private("_C._has_storage", lambda _: False)
has_dispatch_mode = private("_C._len_torch_dispatch_stack", lambda: True)
has_transform = private("_C._are_functorch_transforms_active", lambda: True)
_is_jit_tracing = private("_C._is_tracing", private("jit.is_tracing", lambda: False))
# Negative unless tensors may carry forward-mode tangents.
dual_level: Callable[[], int] = partial(getattr, torch.autograd.forward_ad, "_current_level", 0)
increment_version = torch.autograd.graph.increment_version

# Each returns something true while operators are being recorded or transformed.
TRACERS = (has_dispatch_mode, _is_jit_tracing, has_transform)
