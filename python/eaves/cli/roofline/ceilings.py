"""The lines of the roofline: a rate for each type of product, and for each level of memory."""

from dataclasses import dataclass

import numpy as np

import eaves
from eaves.cli.probes import Probe, multiply_probe, read_probe
from eaves.cli.progress import progress
from eaves.cli.timing import in_turns

MEMORY_BYTES = 1 << 30  # well past the last-level cache


@dataclass(frozen=True)
class Ceilings:
    gflops: dict[str, float]  # by compute type; has "f32"
    gigabytes_per_second: dict[str, float]  # by level; has "memory"

    def product_labels(self) -> dict[str, float]:
        return {
            f"{name} peak {rate:.0f} {'GOP/s' if name == 'int16' else 'GFLOP/s'}": rate
            for name, rate in self.gflops.items()
        }

    def bandwidth_labels(self) -> dict[str, float]:
        return {f"{name} {rate:.1f} GB/s": rate for name, rate in self.gigabytes_per_second.items()}

    def describe(self) -> str:
        return f"Measured ceilings: {', '.join([*self.product_labels(), *self.bandwidth_labels()])}."


def measure_ceilings(threads: int, rounds: int) -> Ceilings:
    products = {name: multiply_probe(name, threads) for name in eaves.compute_types() if name != "auto"}
    # Ones, because untouched zeros would all be one page.
    first, second = np.ones((2, MEMORY_BYTES // 8), np.float32)
    reads = {"memory": read_probe(first, second, threads)}
    with progress(rounds) as bar:
        bar.start("ceilings")
        timings = in_turns({name: x.timer for name, x in (products | reads).items()}, rounds, bar.advance)

    def rates(probes: dict[str, Probe]) -> dict[str, float]:
        return {name: probe.amount / timings[name].fastest / 1e9 for name, probe in probes.items()}

    return Ceilings(rates(products), rates(reads))
