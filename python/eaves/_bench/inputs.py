"""The seeded arrays of a workload."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import eaves
from eaves._bench.arrays import Array, can_store, stored
from eaves._bench.optional import installed
from eaves._bench.workloads import Workload
from eaves._core.arrays import row_bytes

_DENORMAL_SHARE, _DENORMAL_SCALE = 0.25, 1e-40
# Scores spread this widely put many softmax weights in f32's denormal range, and most below it.
_PEAKED_SCALE = 30.0


@dataclass(frozen=True)
class Pages:
    k: Array
    v: Array
    table: Array


@dataclass(frozen=True)
class Inputs:
    q: Array
    k: Array
    v: Array
    mask: Array | None
    bias: Array | None
    pages: Pages | None  # k and v once more, in shuffled pages
    blocks: tuple[eaves.Quantized, eaves.Quantized] | None = None  # k and v are then these, dequantised
    table: Array | None = None  # [H, L + S]: the bias of a head at `query - key + S`


def obstacle(w: Workload) -> str | None:
    """Why this machine cannot run the workload, if it cannot."""
    if w.train and not installed("torch"):
        return "gradients need torch"
    if w.flex and not installed("torch"):
        return "FlexAttention needs torch"
    for dtype in (w.dtype, w.without_blocks().kv_dtype):
        if dtype and not can_store(dtype):
            return f"{dtype} arrays need torch or ml_dtypes"
    if w.compute not in eaves.compute_types():
        return f"this CPU has no {w.compute} products, only {', '.join(eaves.compute_types())}"
    return None


def make_inputs(w: Workload) -> Inputs:
    random = np.random.default_rng(0)

    def draw(*shape: int) -> NDArray[np.float32]:
        values = random.standard_normal(shape, dtype=np.float32)
        if w.data == "denormal":
            values[random.random(shape) < _DENORMAL_SHARE] *= _DENORMAL_SCALE
        return values

    def kept(arrays: list[NDArray[np.float32]]) -> list[Array]:
        """k and v as they are stored, from one array if v lies inside k."""
        if w.blocks:
            k, *v = (eaves.quantize(stored(x), w.blocks) for x in arrays)
            inside = k.data[..., : row_bytes(w.blocks, w.value_width)]
            return [k, *(v or [eaves.Quantized(inside, w.blocks)])]
        k, *v = (stored(x, w.kv_dtype or w.dtype) for x in arrays)
        return [k, *(v or [k[..., : w.latent]])]

    pages = blocks = None
    if w.fused_qkv:
        packed = stored(draw(w.batch, w.keys, 3, w.heads, w.width), w.dtype)
        q, k, v = (packed[:, :, part].swapaxes(1, 2) for part in range(3))
    else:
        spread = np.float32(_PEAKED_SCALE if w.data == "peaked" else 1)
        q = stored(draw(w.batch, w.heads, w.queries, w.width) * spread, w.dtype)
        values = [draw(w.batch, w.kv_heads, w.keys, w.width) for _ in ("k" if w.latent else "kv")]
        k, v = kept(values)
        if w.blocks:
            blocks = k, v
            k, v = (stored(np.asarray(x.dequantize()), w.dtype) for x in blocks)
        if w.page_size:
            table = random.permutation(w.batch * w.keys // w.page_size)
            k_pages, v_pages = kept([_paged(x, table) for x in values])
            pages = Pages(k_pages, v_pages, stored(table.reshape(w.batch, -1)))
    mask = stored(visible(w)) if w.has_mask else None
    bias = stored(draw(1, w.heads, w.queries, w.keys), w.dtype) if w.bias else None
    relative = stored(draw(w.heads, w.queries + w.keys)) if w.score == "table" else None
    return Inputs(q, k, v, mask, bias, pages, blocks, relative)


def visible(w: Workload, rows: slice = slice(None)) -> NDArray[np.bool_]:
    """Which keys the queries in `rows` see, as [batch or 1, 1, rows, keys]."""
    first, end = (edge[:, :, rows] for edge in w.key_range())
    key = np.arange(w.keys)
    return (first <= key) & (key < end)


def _paged(values: NDArray[np.float32], table: NDArray[np.int64]) -> NDArray[np.float32]:
    """[B, H, S, E] as [page, H, page_size, E], with the n-th page of the batch at `table[n]`."""
    batch, heads, _, width = values.shape
    in_order = values.reshape(batch, heads, len(table) // batch, -1, width).swapaxes(1, 2)
    return in_order.reshape(len(table), heads, -1, width)[np.argsort(table)]
