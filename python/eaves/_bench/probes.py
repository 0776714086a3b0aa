"""The machine's ceilings, as calls to time: its rates of multiplication, and reads of two arrays."""

import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

import eaves
from eaves import _native
from eaves._bench.arrays import Array, as_numpy, contiguous
from eaves._bench.inputs import Inputs
from eaves._bench.timing import Timer, seconds_of, timer_of
from eaves._bench.workloads import Workload

LEAST_SECONDS = 0.008  # dwarfs the start of the threads
_SHARE_CALLS = 25  # together, many of the scheduler's time slices
_LEAST_READ_BYTES, _MOST_PASSES = 1 << 25, 1000


@dataclass(frozen=True)
class Probe:
    timer: Timer
    amount: float  # operations or bytes in one call


def product_types() -> list[str]:
    """The products that the back end has. `compute_types()` says more: some are accepted without them."""
    x = np.zeros((1, 1, 64), np.float16)
    blocks = eaves.quantize(x, "q8_0")

    def runs(kind: str) -> bool:
        kv = blocks if kind.startswith("int") else x
        q = x if kind == "f16" else np.zeros((1, 512, 64), np.float32)
        return eaves.explain(q, kv, kv, compute=kind).compute == kind

    return list(filter(runs, eaves.compute_types()))


@functools.cache
def multiply_probe(kind: str, threads: int) -> Probe:
    """`kind` is a type of vector product, or `scalar`."""

    def burst(rounds: int, threads: int) -> float:
        if kind == "scalar":
            return _native.scalar_burst(rounds, threads)
        return _native.multiply_burst(rounds, kind, threads)

    rounds = _enough(lambda rounds: burst(rounds, 1))
    return Probe(timer_of(lambda: burst(rounds, threads)), burst(rounds, threads))


def read_probe(first: Array, second: Array, threads: int, passes: int = 1) -> Probe:
    a, b = contiguous(first), contiguous(second)
    return Probe(timer_of(lambda: _native.read(a, b, passes, threads)), passes * (a.nbytes + b.nbytes))


def keys_probe(w: Workload, inputs: Inputs, threads: int) -> Probe:
    """Reads as much of K and V as some query sees. A little is read often, to dwarf the call's cost."""
    k, v = (as_numpy(x.data).view("f2") for x in inputs.blocks) if inputs.blocks else (inputs.k, inputs.v)
    count = w.seen_bytes() // (2 * k.itemsize)
    k = contiguous(k).reshape(-1)
    # Where v lies inside k, the two halves of k are all that there is to read.
    k, v = k[:count], k[count : 2 * count] if w.latent else contiguous(v).reshape(-1)[:count]
    return read_probe(k, v, threads, min(_MOST_PASSES, max(1, _LEAST_READ_BYTES // w.seen_bytes())))


def cached_read_probe(first: Array, second: Array, threads: int) -> Probe:
    """Reads two small vectors again and again."""
    share = len(first) // threads
    passes = _enough(lambda passes: _native.read(first[:share], second[:share], passes, 1))
    return read_probe(first, second, threads, passes)


def core_share(threads: int) -> float:
    """The share of the time for which threads that always have work get a core: 1 on an idle machine."""
    count, load = min(threads, _native.default_threads()), multiply_probe("f32", 1).timer

    def share(_: int) -> float:
        start, used = time.perf_counter(), time.thread_time()
        for _ in range(_SHARE_CALLS):
            load()
        return (time.thread_time() - used) / (time.perf_counter() - start)

    with ThreadPoolExecutor(count) as pool:
        return statistics.mean(pool.map(share, range(count)))


def _enough(load: Callable[[int], object]) -> int:
    """How often to repeat a load. It runs on one thread: on a busy machine, waking others passes for work."""
    count = 1
    while (seconds := min(seconds_of(functools.partial(load, count)) for _ in range(3))) < LEAST_SECONDS / 8:
        count *= 2
    return max(count, round(count * LEAST_SECONDS / seconds))
