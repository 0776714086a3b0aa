"""The lines of the roofline: a rate for each kind of arithmetic, and for each level of memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from eaves._bench.probes import Probe, cached_read_probe, multiply_probe, product_types, read_probe
from eaves._bench.progress import progress
from eaves._bench.roofline.caches import Caches
from eaves._bench.timing import interleave

MEMORY_BYTES = 1 << 30  # or four times the last cache, if that is more
_PAGE = 4096
_SHARE_FLOATS = 256  # each thread reads whole multiples of this, so that no tail is left out


@dataclass(frozen=True)
class Ceilings:
    threads: int
    gflops: dict[str, float]  # by "scalar" or compute type; has "f32"
    gigabytes_per_second: dict[str, float]  # by level, the nearest first; has "memory"
    working_bytes: dict[str, int]  # what was read to measure each level

    def raised_to(self, peaks: Sequence[Mapping[str, float]]) -> "Ceilings":
        highest = {kind: max([own, *(x.get(kind, 0) for x in peaks)]) for kind, own in self.gflops.items()}
        return replace(self, gflops=highest)

    def product_labels(self) -> dict[str, str]:
        return {name: f"{name} peak {rate_text(name, rate)}" for name, rate in self.gflops.items()}

    def bandwidth_labels(self) -> dict[str, str]:
        return {name: f"{name} {rate_text(name, rate)}" for name, rate in self.gigabytes_per_second.items()}


def rate_text(roof: str, rate: float) -> str:
    unit = "GB/s" if roof.startswith(("memory", "L")) else "GOP/s" if roof.startswith("int") else "GFLOP/s"
    return f"{rate:.{1 if rate < 100 else 0}f} {unit}"


def for_threads(measured: Sequence[Ceilings], threads: int) -> Ceilings:
    """Between one thread and all, a call gets its share of all, but never less than one thread gets."""
    one, every = measured[0], measured[-1]
    if threads in (1, every.threads):
        return one if threads == 1 else every

    def scaled(alone: dict[str, float], together: dict[str, float]) -> dict[str, float]:
        return {name: max(alone[name], rate * threads / every.threads) for name, rate in together.items()}

    bandwidths = scaled(one.gigabytes_per_second, every.gigabytes_per_second)
    return Ceilings(threads, scaled(one.gflops, every.gflops), bandwidths, every.working_bytes)


def measure_ceilings(caches: Caches, threads: int, rounds: int) -> list[Ceilings]:
    """On one thread and then, if there are more, on all."""
    kinds = ["scalar", *product_types()]
    memory_bytes = max(MEMORY_BYTES, 4 * max(cache.capacity(threads) for cache in caches.levels))
    memory = _aligned_ones(memory_bytes)
    counts = sorted({1, threads})
    probes: dict[tuple[int, str], Probe] = {}
    working: dict[int, dict[str, int]] = {count: {} for count in counts}
    for count in counts:
        probes |= {(count, kind): multiply_probe(kind, count) for kind in kinds}
        for level, size in (caches.working_sets(count) | {"memory": memory_bytes}).items():
            step = _SHARE_FLOATS * count
            half = max(1, size // memory.itemsize // 2 // step) * step
            make = read_probe if level == "memory" else cached_read_probe
            probes[count, level] = make(memory[:half], memory[half : 2 * half], count)
            working[count][level] = 2 * half * memory.itemsize
    with progress(rounds) as bar:
        bar.start("ceilings")
        # These share one pool of threads, so none has to wait for another's to stop.
        timings = interleave({key: x.timer for key, x in probes.items()}, rounds, bar.advance, settle=False)

    def rates(count: int, names: Sequence[str]) -> dict[str, float]:
        return {name: probes[count, name].amount / timings[count, name].fastest / 1e9 for name in names}

    return [Ceilings(n, rates(n, kinds), rates(n, list(working[n])), working[n]) for n in counts]


def _aligned_ones(size: int) -> NDArray[np.float32]:
    """Ones, because untouched zeros would all be one page; aligned, because a split load counts twice."""
    floats = np.ones((size + _PAGE) // 4, np.float32)
    return floats[-floats.ctypes.data % _PAGE // 4 :]
