"""The machine's ceilings, as calls to time: its rates of multiplication, and reads of two arrays."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from eaves import _native
from eaves.cli.arrays import Array, contiguous
from eaves.cli.timing import Timer, seconds_of, timer_of

LEAST_SECONDS = 0.008  # dwarfs the start of the threads


@dataclass(frozen=True)
class Probe:
    timer: Timer
    amount: float  # operations or bytes in one call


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


def cached_read_probe(first: Array, second: Array, threads: int) -> Probe:
    """Reads two small vectors again and again."""
    share = len(first) // threads
    passes = _enough(lambda passes: _native.read(first[:share], second[:share], passes, 1))
    return read_probe(first, second, threads, passes)


def _enough(load: Callable[[int], object]) -> int:
    """How often to repeat a load. It runs on one thread: on a busy machine, waking others passes for work."""
    count = 1
    while (seconds := min(seconds_of(functools.partial(load, count)) for _ in range(3))) < LEAST_SECONDS / 8:
        count *= 2
    return max(count, round(count * LEAST_SECONDS / seconds))
