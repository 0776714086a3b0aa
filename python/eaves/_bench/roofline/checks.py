"""Checks the roofline's figures against each other. Other work on the machine makes them disagree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from eaves._bench.results import Measurement
from eaves._bench.roofline.ceilings import Ceilings, rate_text
from eaves._bench.roofline.loops import Profile
from eaves._bench.timing import seconds_text

_MOST_OF_PEAK = 1.05  # the clock's rate drifts by a few per cent
_AGREEMENT = 1.3  # of two timings of one thing
_MOST_TIMER_FACTOR = 1.6  # the timers slow a call of many tiny heads this much
_SLACK_SECONDS = 1e-5  # the profiled call reads its arguments in another way
LEAST_CORE_SHARE = 0.75


@dataclass(frozen=True)
class FailedCheck:
    text: str
    workload: str | None = None  # the one to time again; None for the ceilings, and all that rests on them


def of_machine(
    core_share: float, ceilings: Ceilings, results: Sequence[Measurement]
) -> Iterator[FailedCheck]:
    """Steady work slows everything alike, so that only the share of the cores gives it away."""
    if core_share < LEAST_CORE_SHARE:
        yield FailedCheck(f"other work took {1 - core_share:.0%} of the cores")
    for kind, peak in ceilings.gflops.items():
        seen = max(result.peaks.get(kind, 0) for result in results)
        if seen > _AGREEMENT * peak:
            rates = f"{rate_text(kind, peak)}, and {rate_text(kind, seen)} at another moment"
            yield FailedCheck(f"the {kind} peak was {rates}")


def of_workload(result: Measurement, profile: Profile) -> Iterator[FailedCheck]:
    """A loop may pass a bandwidth, when a nearer cache serves it, but never the peak of its arithmetic."""
    w, ours = result.workload, result.best_forms()["eaves"]
    for loop in profile.loops:
        if (share := loop.gflops / profile.ceilings.gflops[loop.arithmetic]) > _MOST_OF_PEAK:
            yield FailedCheck(f"{w.name}: {loop.name} ran at {share:.0%} of the {loop.arithmetic} peak")
    if (share := result.gflops(ours) / result.peaks[result.products]) > _MOST_OF_PEAK:
        yield FailedCheck(f"{w.name}: the call ran at {share:.0%} of the {result.products} peak", w.name)

    loops, whole = sum(loop.seconds for loop in profile.loops), result.seconds(ours)
    call = min(whole, profile.untimed_seconds)
    if _exceeds(loops, call):
        yield FailedCheck(f"{w.name}: the loops add up to {loops / call:.0%} of their call", w.name)
    # The table's call does more through autograd, or where the drop-in gets a mask as part of the bias.
    is_same_call = not (w.train or (w.bias and w.pattern != "full"))
    fastest = min(call, profile.seconds)
    slowest = max(profile.untimed_seconds, whole if is_same_call else 0)
    if _exceeds(slowest, fastest) or _exceeds(profile.seconds, fastest * _MOST_TIMER_FACTOR):
        both = f"{seconds_text(fastest)}, and {seconds_text(max(slowest, profile.seconds))} at another moment"
        yield FailedCheck(f"{w.name}: the call took {both}", w.name)


def _exceeds(seconds: float, other: float) -> bool:
    return seconds > _AGREEMENT * other + _SLACK_SECONDS
