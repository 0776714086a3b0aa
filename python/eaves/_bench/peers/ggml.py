"""The few functions of ggml's C interface that run one operation on its CPU back end."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from eaves._bench.errors import UsageError

# The GGUF file format fixes these.
TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "iq4_nl": 20, "bf16": 30}
_CPU_LIBRARIES = ("libggml-cpu.so", "libggml-cpu.dylib")
_FOLDERS = (".", "lib", "bin", "build/bin")
_VECTOR_UNITS = ("avx512", "avx2", "neon")
# The structure stays opaque. It is a flag for each of 512 CPUs, and a few numbers.
_POOL_PARAMETER_BYTES = 4096


class Parameters(ctypes.Structure):
    """`ggml_init_params`."""

    _fields_ = (("bytes", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


# Each function's result, then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_backend_cpu_init": (c_void_p,),
    "ggml_backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "ggml_backend_cpu_set_threadpool": (None, c_void_p, c_void_p),
    "ggml_threadpool_params_init": (None, c_void_p, c_int),
    "ggml_threadpool_new": (c_void_p, c_void_p),
    "ggml_init": (c_void_p, Parameters),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
}


def find_library(path: Path) -> str:
    """`path` is the library, or the folder in which llama.cpp was built or installed."""
    path = path.expanduser().resolve()
    places = [path / folder / name for folder in _FOLDERS for name in _CPU_LIBRARIES]
    if found := next((place for place in (path, *places) if place.is_file()), None):
        return str(found)
    if path.is_dir():
        raise UsageError(
            f"--ggml: {path} holds no {_CPU_LIBRARIES[0]}; name the CPU back end's library itself"
        )
    raise UsageError(f"--ggml: there is no {path}")


@functools.cache
def library(path: str) -> ctypes.CDLL:
    loaded = ctypes.CDLL(path)
    for name, (result, *arguments) in _SIGNATURES.items():
        if not hasattr(loaded, name):
            raise OSError(f"it has no {name}; name ggml's CPU back end, such as {_CPU_LIBRARIES[0]}")
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def vector_unit(path: str) -> str:
    """The widest that the library was built for. Packaged builds often have none, and are far slower."""
    ggml = library(path)
    return next((unit for unit in _VECTOR_UNITS if getattr(ggml, f"ggml_cpu_has_{unit}")()), "generic")


@functools.cache
def graph_runner(path: str, threads: int) -> Callable[[int], int]:
    """As in llama.cpp, the threads outlive a graph. The runner returns ggml's status, 0 for success."""
    ggml = library(path)
    backend = ggml.ggml_backend_cpu_init()
    parameters = ctypes.create_string_buffer(_POOL_PARAMETER_BYTES)
    ggml.ggml_threadpool_params_init(parameters, threads)
    ggml.ggml_backend_cpu_set_n_threads(backend, threads)
    ggml.ggml_backend_cpu_set_threadpool(backend, ggml.ggml_threadpool_new(parameters))
    return functools.partial(ggml.ggml_backend_graph_compute, backend)
