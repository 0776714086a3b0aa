"""Arrays of the library in use: torch tensors where torch is installed, else NumPy arrays."""

import functools
import sys
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eaves._bench.optional import installed, require
from eaves._core.arrays import LONG_NAMES, is_tensor

Array = Any
_TYPE_NAMES = LONG_NAMES | {"fp8": LONG_NAMES["fp8-e4m3fn"]}
_NUMPY_TYPES = ("f32", "f16")


def can_store(dtype: str) -> bool:
    return dtype in _NUMPY_TYPES or installed("torch") or installed("ml_dtypes")


def stored(values: NDArray[Any], dtype: str | None = None) -> Array:
    """`values` rounded to `dtype`, in memory that the library in use allocated and aligned."""
    if installed("torch"):
        import torch

        tensor = torch.from_numpy(values)
        return tensor.to(getattr(torch, _TYPE_NAMES[dtype]) if dtype else tensor.dtype, copy=True)
    if dtype is None:
        return values
    library = np if dtype in _NUMPY_TYPES else require("ml_dtypes", dtype)
    return values.astype(getattr(library, _TYPE_NAMES[dtype]))


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def fingerprint(array: Array) -> object:
    """Changes when the array's shape or any of its bits does."""
    if isinstance(array, np.ndarray):
        bits = contiguous(array).view(np.uint8)
    else:
        bits = array.detach().contiguous().flatten().view(sys.modules["torch"].uint8).numpy()
    return tuple(array.shape), zlib.crc32(bits.data)


def contiguous(array: Array) -> Array:
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array.contiguous()


def as_numpy(array: Array) -> NDArray[Any]:
    """A dense NumPy array of the same type, sharing memory where it can."""
    return np.asarray(contiguous(array))


def as_bits(array: Array) -> NDArray[Any]:
    """Like `as_numpy`, but bf16, which NumPy lacks, comes labelled as f16."""
    if not str(array.dtype).endswith("bfloat16"):
        return as_numpy(array)
    half = np.float16 if isinstance(array, np.ndarray) else require("torch", "bf16").float16
    return as_numpy(array.view(half))


def from_bits(bits: NDArray[Any], dtype: str) -> Array:
    """Undoes `as_bits` without a copy."""
    return _bf16_viewer()(bits) if dtype == "bf16" else bits


@functools.cache
def _bf16_viewer() -> Callable[[NDArray[Any]], Array]:
    if installed("torch"):
        import torch

        return lambda bits: torch.from_numpy(bits).view(torch.bfloat16)
    bf16 = require("ml_dtypes", "bf16").bfloat16
    return lambda bits: bits.view(bf16)


def as_float64(array: Array) -> NDArray[np.float64]:
    return np.asarray(array if isinstance(array, np.ndarray) else array.detach().double(), np.float64)
