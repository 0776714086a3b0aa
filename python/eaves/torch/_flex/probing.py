"""Running torch on small tensors in the midst of a call, to learn what this release does."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes


@contextmanager
def unrecorded() -> Iterator[None]:
    """Keeps such work from the tracers and modes that may be active."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@functools.cache
def rounds_once(dtype: torch.dtype) -> bool:
    """Whether an f64 is rounded straight to this narrow float. Older releases go by way of f32."""
    with unrecorded():
        return torch.tensor(1 + torch.finfo(dtype).eps / 2 + 2**-40, dtype=torch.float64).to(dtype).item() > 1
