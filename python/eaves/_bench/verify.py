"""Takes a contender's answer, and tells a rounded one from a wrong one."""

from dataclasses import dataclass

import numpy as np

from eaves._bench.arrays import as_float64, is_array
from eaves._bench.errors import ContenderError
from eaves._bench.memory import with_peak_growth
from eaves._bench.peers.forms import Call
from eaves._bench.reference import Exact, arrays_of, relative_error
from eaves._bench.workloads import Workload

_LIMITS = {"f32": 1e-4, "int16": 2e-3, "int8": 1e-2, "f16": 2e-2, "bf16": 2e-2}  # relative RMS errors
_BLOCK_LIMIT = 1e-2  # a little over what storing k and v as q8_0 costs


@dataclass(frozen=True)
class Answer:
    arrays: list[Exact]
    extra_bytes: int | None


def answer_of(call: Call) -> Answer:
    """A first call also shows the memory that later ones keep or allocate again."""
    returned, growth = with_peak_growth(call)
    got = arrays_of(returned)
    if not all(map(is_array, got)):
        raise _wrong(f"it returned {type(returned).__name__}, not an array")
    extra_bytes = None if growth is None else max(0, growth - sum(x.nbytes for x in got))
    return Answer([as_float64(x) for x in got], extra_bytes)


def checked_error(answer: Answer, expected: list[Exact], w: Workload, *, is_ours: bool) -> float:
    """The relative error of a right answer; a wrong one raises."""
    got = answer.arrays
    shapes, right = (", ".join(str(x.shape) for x in arrays) for arrays in (got, expected))
    if shapes != right:
        raise _wrong(f"its shape is {shapes or 'missing'}, not {right}")
    if not is_ours and not w.train:
        # Libraries disagree on a query that sees no key, and nobody reads that row.
        first, end = w.key_range()
        got = [np.where(first < end, x, 0) for x in got]
    error = relative_error(got, expected)
    # A peer may round its queries to the keys' type, as llama.cpp does.
    limit = max(_LIMITS[w.dtype], _LIMITS.get(w.compute if is_ours else w.kv_dtype or w.dtype, 0))
    if w.may_round_to_blocks if is_ours else w.blocks:
        limit = max(limit, _BLOCK_LIMIT)
    # Each library drops other weights, so dropout is judged by the noise that it should add.
    noise = (w.dropout / (1 - w.dropout)) ** 0.5
    if not noise / 2 <= error <= limit + 2 * noise:
        raise _wrong(f"its relative error against float64 is {error:.1e}")
    return error


def _wrong(detail: str) -> ContenderError:
    return ContenderError("wrong", f"it gave a WRONG ANSWER: {detail}")
