"""The right answer to a workload, in float64 NumPy, and how far another answer is from it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from eaves import Quantized
from eaves._bench.arrays import Array, as_float64, as_numpy
from eaves._bench.inputs import Inputs, visible
from eaves._bench.workloads import Workload
from eaves._core.arrays import BLOCK_BYTES

Exact = NDArray[np.float64]
Bytes = NDArray[np.uint8]
_SCORES_AT_ONCE = 1 << 21


def exact_answer(w: Workload, inputs: Inputs) -> list[Exact]:
    """The output or, for training, the gradients of q, k and v when the output's gradient is q.

    Dropout is left out. Queries are taken in bands, so that long inputs fit in memory.
    """
    q = as_float64(inputs.q)
    k, v = map(_values_of, inputs.blocks) if inputs.blocks else map(as_float64, (inputs.k, inputs.v))
    out = np.zeros((*q.shape[:-1], w.value_width))
    gradients = [np.zeros_like(x) for x in (q, k, v)] if w.train else []
    scale, group, band = w.width**-0.5, w.heads // w.kv_heads, max(1, _SCORES_AT_ONCE // w.keys)
    for start in range(0, w.queries, band):
        rows = slice(start, start + band)
        seen = visible(w, rows)[:, 0]
        distance = np.arange(w.queries)[rows, None] - np.arange(w.keys)
        for item, head in np.ndindex(w.batch, w.heads):
            queries, keys, values = q[item, head, rows], k[item, head // group], v[item, head // group]
            scores, slope = queries @ keys.T * scale, scale
            if w.softcap:
                scores = w.softcap * np.tanh(scores / w.softcap)
                slope = scale * (1 - (scores / w.softcap) ** 2)
            if w.score == "alibi":
                scores -= float(w.slopes()[head]) * np.abs(distance + w.keys - w.queries)
            if inputs.table is not None:
                scores += as_float64(inputs.table[head])[distance + w.keys]
            if inputs.bias is not None:
                scores += as_float64(inputs.bias[0, head, rows])
            weights = _softmax(scores, seen[item % len(seen)])
            out[item, head, rows] = weights @ values
            if w.train:
                d_weights = queries @ values.T
                d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) * slope
                gradients[0][item, head, rows] = d_scores @ keys
                gradients[1][item, head // group] += d_scores.T @ queries
                gradients[2][item, head // group] += weights.T @ queries
    return gradients or [out]


def _values_of(blocks: Quantized) -> Exact:
    """Decodes ggml's bytes without eaves."""
    rows = as_numpy(blocks.data).reshape(-1, BLOCK_BYTES[blocks.format])
    return _DECODERS[blocks.format](rows).reshape(blocks.shape)


def _half(rows: Bytes, start: int) -> Exact:
    """The f16 number at this offset in each block."""
    return rows[:, start : start + 2].copy().view("<f2").astype(np.float64)


def _nibbles(codes: Bytes) -> NDArray[np.int64]:
    """The low halves of the bytes come first."""
    return np.hstack([codes & 15, codes >> 4]).astype(np.int64)


def _five_bits(codes: Bytes) -> NDArray[np.int64]:
    """The highest bits of all codes come first."""
    return _nibbles(codes[:, 4:]) + 16 * np.unpackbits(codes[:, :4], axis=1, bitorder="little")


_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
# From the bytes of one block a row, to its numbers.
_DECODERS: dict[str, Callable[[Bytes], Exact]] = {
    "q8_0": lambda rows: _half(rows, 0) * rows[:, 2:].view(np.int8),
    "q4_0": lambda rows: _half(rows, 0) * (_nibbles(rows[:, 2:]) - 8),
    "q4_1": lambda rows: _half(rows, 0) * _nibbles(rows[:, 4:]) + _half(rows, 2),
    "q5_0": lambda rows: _half(rows, 0) * (_five_bits(rows[:, 2:]) - 16),
    "q5_1": lambda rows: _half(rows, 0) * _five_bits(rows[:, 4:]) + _half(rows, 2),
    "iq4_nl": lambda rows: _half(rows, 0) * _IQ4_LEVELS[_nibbles(rows[:, 2:])],
}


def _softmax(scores: Exact, seen: NDArray[np.bool_]) -> Exact:
    """Rows that see no key get zeros."""
    top = scores.max(-1, keepdims=True, where=seen, initial=-np.inf)
    weights: Exact = np.exp(scores - top, out=np.zeros_like(scores), where=seen)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    return weights


def arrays_of(answer: Array | Sequence[Array]) -> list[Array]:
    """A call returns one output or a tuple of gradients."""
    return list(answer) if isinstance(answer, tuple | list) else [answer]


def _pairs(got: Sequence[Array], expected: Sequence[Array]) -> list[tuple[Exact, Exact]] | None:
    if [tuple(x.shape) for x in got] != [tuple(x.shape) for x in expected]:
        return None
    pairs = [(as_float64(a), as_float64(b)) for a, b in zip(got, expected, strict=True)]
    return pairs if all(np.isfinite(x).all() for pair in pairs for x in pair) else None


def largest_error(got: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest absolute difference; infinite for another shape or a value that is not finite."""
    pairs = _pairs(got, expected)
    return max(float(np.abs(a - b).max()) for a, b in pairs) if pairs else math.inf


def relative_error(got: Sequence[Array], expected: Sequence[Array]) -> float:
    """The worst array's RMS error over its RMS; infinite for another shape or a value that is not finite."""
    pairs = _pairs(got, expected)
    if not pairs:
        return math.inf
    return max(float(np.linalg.norm(a - b) / (np.linalg.norm(b) or math.sqrt(b.size))) for a, b in pairs)
