"""Times each loop of our kernel, and finds the roof that binds it."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import eaves
from eaves import _native
from eaves._bench.inputs import make_inputs
from eaves._bench.peers.ours import attention_arguments
from eaves._bench.roofline.caches import Caches
from eaves._bench.roofline.ceilings import Ceilings, for_threads
from eaves._bench.timing import interleave
from eaves._bench.workloads import Workload

Total = tuple[str, float, float, float, float]  # name, seconds, operations, array bytes, scratch bytes
_GRADIENTS = ("dP", "dV", "dQ", "dK")


@dataclass(frozen=True)
class Loop:
    name: str
    seconds: float  # measured, and divided among the call's threads
    share: float  # of the time of all loops
    operations: float  # counted, like the bytes
    array_bytes: float
    scratch_bytes: float
    intensity: float  # operations for each byte of the traffic that takes longer
    roof: str
    least_seconds: float
    arithmetic: str  # the type whose peak limits its operations

    @property
    def gflops(self) -> float:
        return self.operations / self.seconds / 1e9

    @property
    def roof_share(self) -> float:
        return self.least_seconds / self.seconds

    @property
    def left(self) -> float:
        """The share of all loops' time that would go if this one ran at its roof."""
        return self.share * max(0.0, 1 - self.roof_share)

    def to_dict(self) -> dict[str, object]:
        return asdict(self) | {"gflops": self.gflops, "roof_share": self.roof_share, "left": self.left}


@dataclass(frozen=True)
class Profile:
    workload: Workload
    ceilings: Ceilings  # for the threads that the call uses
    level: str  # the nearest that holds the call's arrays
    seconds: float  # of the call with timers
    untimed_seconds: float
    loops: list[Loop]

    @property
    def timer_cost(self) -> float:
        return self.seconds / self.untimed_seconds - 1

    @property
    def outside_loops(self) -> float:
        """The share of the call spent on arguments and planning, and on waking and waiting for threads."""
        return max(0.0, 1 - sum(loop.seconds for loop in self.loops) / self.seconds)

    def to_dict(self) -> dict[str, object]:
        return {
            "threads": self.ceilings.threads,
            "level": self.level,
            "seconds": self.seconds,
            "untimed_seconds": self.untimed_seconds,
            "timer_cost": self.timer_cost,
            "outside_loops": self.outside_loops,
            "loops": [loop.to_dict() for loop in self.loops],
        }


def profile(
    w: Workload, measured: Sequence[Ceilings], caches: Caches, rounds: int, after_round: Callable[[], None]
) -> Profile:
    """Runs the call with and without timers, interleaved, and keeps the loops of the median round."""
    q, k, v, options = attention_arguments(w, make_inputs(w), measured[-1].threads)
    plan = eaves.explain(q, k, v, **options)
    gradients = [x.detach().clone() for x in (q, k, v)] if w.train else None
    totals: dict[float, list[Total]] = {}

    def timer(timed: bool) -> float:
        start = time.perf_counter()
        _, loops = _native.profile(q, k, v, options | {"seed": 0}, timed, gradients)
        seconds = time.perf_counter() - start
        if timed:
            totals[seconds] = loops
        return seconds

    timers = {timed: functools.partial(timer, timed) for timed in (True, False)}
    timings = interleave(timers, rounds, after_round, settle=False)
    seconds, untimed = (statistics.median_low(timings[timed].rounds) for timed in (True, False))
    ceilings = for_threads(measured, plan.threads)
    level = caches.level_holding(w.forward_bytes(), plan.threads)
    return Profile(
        w, ceilings, level, seconds, untimed, with_roofs(totals[seconds], ceilings, plan.compute, level)
    )


def with_roofs(totals: Sequence[Total], ceilings: Ceilings, compute: str, level: str) -> list[Loop]:
    """A loop takes at least as long as its arithmetic, as its array traffic, and as its scratch traffic."""
    whole = sum(seconds for _, seconds, *_ in totals)
    bandwidths = ceilings.gigabytes_per_second
    nearest = next(iter(bandwidths))
    products = {"QK": compute, "PV": "int16" if compute == "int8" else compute}
    products |= dict.fromkeys(_GRADIENTS, "bf16" if compute == "bf16" else "f32")
    loops = []
    for name, seconds, operations, array_bytes, scratch_bytes in totals:
        if not (seconds and operations):  # shorter than a tick of the clock
            continue
        peak = products.get(name, "f32")
        moving, source, moved = max(
            (array_bytes / bandwidths[level], level, array_bytes),
            (scratch_bytes / bandwidths[nearest], nearest, scratch_bytes),
        )
        least, roof = max((operations / ceilings.gflops[peak], peak), (moving, source))
        counts = (operations, array_bytes, scratch_bytes, operations / moved)
        times = (seconds / ceilings.threads, seconds / whole)
        loops.append(Loop(name, *times, *counts, roof, least / 1e9, peak))
    return loops
