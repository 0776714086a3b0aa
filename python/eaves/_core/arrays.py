"""Arrays of every kind: their types, and the conversions that the native module asks for."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from eaves import _native


class Array(Protocol):
    """A torch tensor, a NumPy array or any other DLPack producer on the CPU."""

    @property
    def __dlpack__(self) -> Any: ...


Integers: TypeAlias = int | Sequence[int] | Array
Floats: TypeAlias = float | Sequence[float] | Array

# The short names of the float types, and the names that torch, NumPy and ml_dtypes share.
LONG_NAMES = {
    "f32": "float32",
    "f64": "float64",
    "bf16": "bfloat16",
    "f16": "float16",
    "fp8-e4m3fn": "float8_e4m3fn",
    "fp8-e5m2": "float8_e5m2",
}
SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()}
# The native module lists the types of keys and values. An element is a number, or a block of `BLOCK` numbers.
BLOCK = 32
BLOCK_BYTES = {name: size for name, numbers, size in _native.storage_types() if numbers == BLOCK}
NUMBER_BYTES = {name: size / numbers for name, numbers, size in _native.storage_types()}


def is_tensor(value: object) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return isinstance(tensor, type) and isinstance(value, tensor)


def is_compiling() -> bool:
    """Whether torch.compile is reading this code, in which case it must not meet the native module."""
    compiler = sys.modules.get("torch.compiler")
    try:
        return compiler is not None and compiler.is_dynamo_compiling()
    except AttributeError:  # Another thread is still importing torch.
        return False


def dtype_name(argument: str, dtype: Any) -> str:
    """The short name of a float type given as torch's, as NumPy's or by name."""
    if isinstance(dtype, str):
        name = dtype
    elif isinstance(dtype, type):
        name = np.dtype(dtype).name
    else:
        name = str(dtype).removeprefix("torch.")
    name = SHORT_NAMES.get(name, name)
    if name not in LONG_NAMES:
        raise TypeError(f"{argument} is {dtype!r}; it must be one of {', '.join(LONG_NAMES.values())}")
    return name


def format_name(format: object) -> str:
    """The name of a block format, which GGUF writes in capitals."""
    if not isinstance(format, str):
        raise TypeError(f"format must be a str, but got {type(format).__name__}")
    if format.lower() not in BLOCK_BYTES:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(BLOCK_BYTES)}")
    return format.lower()


def storage_name(dtype: Any) -> str:
    """The short name of a type that a cache can store: a float type or a block format."""
    if isinstance(dtype, str) and dtype.lower() in BLOCK_BYTES:
        return dtype.lower()
    try:
        return dtype_name("dtype", dtype)
    except TypeError as error:
        raise TypeError(f"{error}, {', '.join(BLOCK_BYTES)}") from None


def row_bytes(storage: str, width: int) -> int:
    """The width must be a whole number of blocks."""
    return int(width * NUMBER_BYTES[storage])


def empty(shape: Sequence[int], order: Sequence[int], dtype: str) -> NDArray[Any]:
    """A new array whose axes lie in memory in `order`, outermost first."""
    element: Any = LONG_NAMES[dtype]
    if dtype == "bf16":
        try:
            import ml_dtypes
        except ImportError:
            raise TypeError("a bf16 result in NumPy needs ml_dtypes; install it or pass out_dtype") from None
        element = ml_dtypes.bfloat16
    if order == sorted(order):
        return np.empty(shape, element)
    return np.empty([shape[axis] for axis in order], element).transpose(np.argsort(order))


def as_kind_of(model: Any, result: NDArray[Any]) -> Any:
    """Hands a result to the library that made `model`, if that follows the array API standard."""
    try:
        return model.__array_namespace__().from_dlpack(result)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return result


def refuse_masked(argument: str, value: object) -> None:
    """Masked elements have no value, and the memory behind them would be read as one."""
    # NumPy imports the module on first use, and before that there are no such arrays.
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, masked.MaskedArray) and masked.is_masked(value):
        raise TypeError(
            f"{argument} is a masked array, and eaves has no masked elements; give them values with filled()"
        )


def as_numpy(array: Any) -> NDArray[Any]:
    return np.asarray(array) if isinstance(array, np.ndarray | np.generic) else np.from_dlpack(array)


def distinct_copy(array: NDArray[Any]) -> NDArray[Any]:
    """An aligned copy in this machine's byte order, in which broadcast axes have shrunk to size one."""
    distinct = array[(..., *(slice(None) if stride else slice(1) for stride in array.strides))]
    return distinct.astype(array.dtype.newbyteorder("="))


def native_copy(array: NDArray[Any]) -> NDArray[Any]:
    return np.broadcast_to(distinct_copy(array), array.shape)


def dense_rows(array: Any) -> NDArray[Any]:
    """An aligned, row-major copy, whose leading axes stay broadcast."""
    array = as_numpy(array)
    distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides[:-1])]
    return np.broadcast_to(distinct.copy(), array.shape)


def as_indices(rows: Sequence[Any]) -> NDArray[np.int64]:
    return np.array(rows, dtype=np.int64)


def as_list(argument: str, array: Any) -> Any:
    refuse_masked(argument, array)
    try:
        return (array if hasattr(array, "tolist") else np.from_dlpack(array)).tolist()
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{argument} must be numbers in CPU memory, but reading it failed: {error}") from None
