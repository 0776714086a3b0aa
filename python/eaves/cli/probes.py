"""The machine's ceilings, as calls to time: its rate of multiplications, and one read of two arrays."""

import functools
from dataclasses import dataclass

from eaves import _native
from eaves.cli.arrays import Array, contiguous
from eaves.cli.timing import Timer, seconds_of, timer_of

_LEAST_SECONDS = 0.005  # dwarfs the start of the threads


@dataclass(frozen=True)
class Probe:
    timer: Timer
    amount: float  # operations or bytes in one call


@functools.cache
def multiply_probe(compute: str, threads: int) -> Probe:
    rounds = 1024

    def burst() -> float:
        return _native.multiply_burst(rounds, compute, threads)

    while min(seconds_of(burst) for _ in range(3)) < _LEAST_SECONDS:
        rounds *= 2
    return Probe(timer_of(burst), burst())


def read_probe(first: Array, second: Array, threads: int) -> Probe:
    a, b = contiguous(first), contiguous(second)
    return Probe(timer_of(lambda: _native.read_once(a, b, threads)), a.nbytes + b.nbytes)
