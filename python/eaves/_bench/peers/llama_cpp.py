"""llama.cpp's flash-attention kernel, from a ggml library that the user names."""

import ctypes
import functools
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eaves import Quantized
from eaves._bench.arrays import as_bits, as_float64
from eaves._bench.errors import ContenderError
from eaves._bench.inputs import Inputs, visible
from eaves._bench.peers import ggml
from eaves._bench.peers.forms import Call, Contender, additive_mask, folded
from eaves._bench.workloads import Workload

NAME = "llama.cpp"
_MASK_ROWS = 64  # older versions want a whole number of these
_GRAPH_BYTES = 1 << 20  # for the graph and the tensors' headers


def contenders(path: str) -> list[Contender]:
    """Loads the library. A form's name says what the library was built for."""
    form, name = functools.partial(_flash, path), f"flash, {ggml.vector_unit(path)} build"
    return [Contender(NAME, name, form), Contender(NAME, f"{name}, folded", functools.partial(folded, form))]


def _flash(path: str, w: Workload, inputs: Inputs, threads: int) -> Call:
    if reason := _obstacle(w):
        raise ContenderError("unsupported", reason)
    library, run, kv_dtype = ggml.library(path), ggml.graph_runner(path, threads), w.kv_dtype or w.dtype
    # Its queries and its output are f32 whatever the cache holds.
    q = as_float64(inputs.q).astype(np.float32)
    k, v = (x.data for x in inputs.blocks) if inputs.blocks else (inputs.k, inputs.v)
    operands = [(q, "f32"), (as_bits(k), kv_dtype), (as_bits(v), kv_dtype)]
    if w.pattern != "full" or w.bias:
        operands.append((_mask(w, inputs), "f16"))
    arena = np.empty(sum(x.nbytes for x, _ in operands) + q.nbytes + _GRAPH_BYTES, np.uint8)
    context = library.ggml_init(ggml.Parameters(arena.nbytes, arena.ctypes.data, False))
    weakref.finalize(arena, library.ggml_free, context)

    tensors = [None] * 4
    for index, (array, dtype) in enumerate(operands):
        shape = Quantized(array, dtype).shape if dtype == w.blocks else array.shape
        tensors[index] = library.ggml_new_tensor_4d(context, ggml.TYPES[dtype], *shape[::-1])
        ctypes.memmove(library.ggml_get_data(tensors[index]), array.tobytes(), array.nbytes)
    node = library.ggml_flash_attn_ext(context, *tensors, w.width**-0.5, 0.0, w.softcap or 0.0)
    graph = library.ggml_new_graph(context)
    library.ggml_build_forward_expand(graph, node)
    shape = (w.batch, w.queries, w.heads, w.value_width)
    offset = library.ggml_get_data(node) - arena.ctypes.data
    out = np.frombuffer(arena, np.float32, math.prod(shape), offset).reshape(shape).swapaxes(1, 2)

    def call() -> NDArray[np.float32]:
        if status := run(graph):
            raise RuntimeError(f"ggml returned the status {status}")
        return out

    return call


def _obstacle(w: Workload) -> str | None:
    if w.train or w.dropout or w.page_size or w.kv_dtype == "fp8":
        return "it has no backward pass, dropout, pages or fp8"
    if w.score:
        return "it has no score functions"
    if w.bias and w.dtype == "f32":
        return "its bias is f16, too coarse for an f32 call"
    return None


def _mask(w: Workload, inputs: Inputs) -> NDArray[Any]:
    """It has no causal flag, and finds the hidden tiles in an additive mask."""
    mask = additive_mask(w, inputs)
    mask = np.where(visible(w), 0, -np.inf) if mask is None else mask
    rows = ((0, 0), (0, 0), (0, -w.queries % _MASK_ROWS), (0, 0))
    return np.pad(mask.astype(np.float16), rows, constant_values=-np.inf)
