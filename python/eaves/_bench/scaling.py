"""Times workloads on several numbers of threads."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import eaves
from eaves._bench.inputs import Inputs, make_inputs
from eaves._bench.machine import set_torch_threads, threads_text
from eaves._bench.measure import measure_all
from eaves._bench.peers import PeerOptions
from eaves._bench.peers.ours import attention_arguments, eaves_call
from eaves._bench.progress import progress
from eaves._bench.results import Measurement
from eaves._bench.timing import Timer, Timing, best_of_burst, interleave_bursts, timer_of
from eaves._bench.workloads import Workload


@dataclass(frozen=True)
class Point:
    """One workload on one number of threads."""

    threads: int
    result: Measurement  # eaves beside the peers
    timing: Timing | None = None  # eaves beside its other counts; None if it was wrong or not run
    threads_used: int | None = None


@dataclass(frozen=True)
class Curve:
    workload: Workload
    points: list[Point]  # the first is the base

    def speedup(self, point: Point) -> float | None:
        base = self.points[0].timing
        return base.median / point.timing.median if base and point.timing else None

    def ideal(self, point: Point) -> float:
        return point.threads / self.points[0].threads

    def efficiency(self, point: Point) -> float | None:
        speedup = self.speedup(point)
        return speedup and speedup / self.ideal(point)

    def speedups(self) -> list[tuple[Point, float]]:
        """The points that have one, fewest threads first."""
        ordered = sorted(self.points, key=lambda point: point.threads)
        return [(point, speedup) for point in ordered if (speedup := self.speedup(point))]

    def to_dict(self) -> dict[str, object]:
        points = [
            {
                "threads": point.threads,
                "threads_used": point.threads_used,
                "timing": point.timing and point.timing.to_dict(),
                "speedup": self.speedup(point),
                "efficiency": self.efficiency(point),
                "result": point.result.to_dict(),
            }
            for point in self.points
        ]
        return {"workload": asdict(self.workload), "points": points}


def measure_scaling(
    workloads: Sequence[Workload], counts: Sequence[int], rounds: int, peer_options: PeerOptions
) -> list[Curve]:
    """A peer is built for one count, so each count gets a whole run. Then eaves's counts take turns."""
    runs = {}
    for count in counts:
        set_torch_threads(count)
        runs[count] = measure_all(workloads, count, rounds, peer_options, f", {threads_text(count)}")
    curves = []
    with progress(rounds * len(workloads)) as bar:
        for index, w in enumerate(workloads):
            bar.start(f"{w.name}, every count")
            results = {count: run[index] for count, run in runs.items()}
            curves.append(Curve(w, _points(w, results, rounds, bar.advance)))
    return curves


def _points(
    w: Workload, results: dict[int, Measurement], rounds: int, after_round: Callable[[], None]
) -> list[Point]:
    points = {count: Point(count, result) for count, result in results.items()}
    if verified := [count for count, result in results.items() if "eaves" in result.best_forms()]:
        inputs = make_inputs(w)
        bursts = {n: functools.partial(_burst, n, timer_of(eaves_call(w, inputs, n)[1])) for n in verified}
        for count, timing in interleave_bursts(bursts, rounds, after_round).items():
            points[count] = Point(count, results[count], timing, _threads_used(w, inputs, count))
    return list(points.values())


def _burst(threads: int, timer: Timer, seconds: float) -> float:
    set_torch_threads(threads)  # which the drop-in follows
    return best_of_burst(timer, seconds)


def _threads_used(w: Workload, inputs: Inputs, threads: int) -> int | None:
    if w.flex or w.train:  # a plan covers neither
        return None
    q, k, v, options = attention_arguments(w, inputs, threads)
    return eaves.explain(q, k, v, **options).threads
