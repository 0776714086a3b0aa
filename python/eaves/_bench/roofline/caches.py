"""The sizes of the CPU's data caches, as the operating system gives them."""

import math
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")
_UNITS = {"K": 1 << 10, "M": 1 << 20}


@dataclass(frozen=True)
class Cache:
    name: str
    size: int  # bytes in one instance
    instances: int

    def capacity(self, threads: int) -> int:
        return self.size * min(self.instances, threads)


@dataclass(frozen=True)
class Caches:
    levels: list[Cache]  # the nearest first
    source: str  # "system" or "assumed"

    def level_holding(self, size: int, threads: int) -> str:
        return next((cache.name for cache in self.levels if size <= cache.capacity(threads)), "memory")

    def working_sets(self, threads: int) -> dict[str, int]:
        """For each level, a size that fits it easily, and overflows the one before."""
        sizes, before = {}, 0
        for cache in self.levels:
            own = cache.capacity(threads)
            # A level that is hardly larger than the one before holds what that one evicts.
            sizes[cache.name] = math.isqrt(before * own) if 0 < 4 * before <= own else before + own // 2
            before = own
        return sizes

    def describe(self) -> str:
        sizes = ", ".join(f"{x.name} {x.instances} x {size_text(x.size)}" for x in self.levels)
        if self.source == "assumed":
            return f"The operating system gives no cache sizes, so these are ASSUMED: {sizes}."
        return f"Caches, as the operating system gives them: {sizes}."


def size_text(size: int) -> str:
    return f"{size / (1 << 10):.0f} KiB" if size < 1 << 20 else f"{round(size / (1 << 20), 1):g} MiB"


def find_caches() -> Caches:
    cpus = os.cpu_count() or 1
    try:
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "hw.cachesize", "hw.cacheconfig"]
            levels = from_sysctl(subprocess.run(command, capture_output=True, text=True).stdout, cpus)
        else:
            allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(cpus)
            levels = from_sysfs(_CPUS, allowed)
    except (OSError, ValueError):
        levels = []
    if levels:
        return Caches(levels, "system")
    assumed = [Cache("L1", 32 << 10, cpus), Cache("L2", 512 << 10, cpus), Cache("L3", 8 << 20, 1)]
    return Caches(assumed, "assumed")


def from_sysfs(root: Path, cpus: Iterable[int]) -> list[Cache]:
    """Where cores differ, the smallest cache of a level stands for all."""
    found: dict[int, dict[str, int]] = {}
    for folder in (folder for cpu in cpus for folder in root.glob(f"cpu{cpu}/cache/index*")):
        kind, level, size, sharers = (
            (folder / name).read_text().strip() for name in ("type", "level", "size", "shared_cpu_list")
        )
        count = int(size.rstrip("KM")) * _UNITS.get(size[-1], 1)
        if kind != "Instruction" and count and int(level) <= 3:
            found.setdefault(int(level), {})[sharers] = count
    return [Cache(f"L{level}", min(sizes.values()), len(sizes)) for level, sizes in sorted(found.items())]


def from_sysctl(text: str, cpus: int) -> list[Cache]:
    """Two lines, of sizes and of the CPUs that share an instance. Both begin with main memory."""
    sizes, sharers = ([int(word) for word in line.split()[1:4]] for line in text.splitlines())
    levels = enumerate(zip(sizes, sharers, strict=True), 1)
    return [Cache(f"L{n}", size, max(1, cpus // each)) for n, (size, each) in levels if size and each]
