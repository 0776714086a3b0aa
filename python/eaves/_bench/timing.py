"""Interleaves the timing of contenders, so that a change in the machine's load reaches all of them alike."""

import functools
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Timer = Callable[[], float]
Burst = Callable[[float], float | None]  # the fastest call of a burst of that length, or None to give up

SETTLE_SECONDS = 0.06  # lets the last contender's threads stop spinning
BURST_SECONDS = 0.06
_LONG_CALL_SECONDS = 0.5  # a call this long needs no second one to warm the caches
_LEAST_SPREAD = 0.005  # less than this is printed as 0%, and one round has none


@dataclass(frozen=True)
class Timing:
    """Seconds per call in each round."""

    rounds: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def fastest(self) -> float:
        """What a ceiling is taken from: noise can only lower one, which would flatter everything under it."""
        return min(self.rounds)

    @property
    def spread(self) -> float | None:
        """Half the distance between the quartiles, as a share of the median; one round has none."""
        if len(self.rounds) < 2:
            return None
        low, _, high = statistics.quantiles(self.rounds, n=4, method="inclusive")
        return (high - low) / 2 / self.median

    def __str__(self) -> str:
        return f"{seconds_text(self.median)} +-{self.spread or 0:.0%}"

    def to_dict(self) -> dict[str, object]:
        return {"seconds": self.median, "spread": self.spread, "rounds": list(self.rounds)}


@dataclass(frozen=True)
class Comparison:
    ours: Timing
    theirs: Timing

    @property
    def speedup(self) -> float:
        """How many times as fast ours is."""
        return self.theirs.median / self.ours.median

    @property
    def is_tie(self) -> bool:
        """Whether the medians, each give or take its spread, overlap."""
        reach = sum(x.median * max(x.spread or 0, _LEAST_SPREAD) for x in (self.ours, self.theirs))
        return abs(self.ours.median - self.theirs.median) <= reach

    def __str__(self) -> str:
        return f"{self.speedup:.2f}x{', tied' * self.is_tie}"


def comparison_fields(comparison: Comparison | None) -> dict[str, object]:
    return {"eaves_speedup": comparison and comparison.speedup, "tie": comparison and comparison.is_tie}


def seconds_text(seconds: float) -> str:
    value, unit = next(
        ((seconds / size, unit) for size, unit in ((1, "s"), (1e-3, "ms")) if seconds >= size),
        (seconds * 1e6, "us"),
    )
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def timer_of(call: Callable[[], object]) -> Timer:
    return lambda: seconds_of(call)


def best_of_burst(timer: Timer, burst_seconds: float) -> float:
    best = total = timer()
    if total >= _LONG_CALL_SECONDS:
        return best
    while True:
        seconds = timer()
        best, total = min(best, seconds), total + seconds
        if total >= burst_seconds:
            return best


def burst_of(timer: Timer) -> Burst:
    return functools.partial(best_of_burst, timer)


def interleave_bursts(
    bursts: Mapping[Key, Burst], rounds: int, after_round: Callable[[], None], *, settle: bool = True
) -> dict[Key, Timing]:
    """In each round, runs one burst of each. One that gives up is not run again, and gets no timing."""
    seconds: dict[Key, list[float]] = {key: [] for key in bursts}
    for _ in range(rounds):
        for key in list(seconds):
            time.sleep(SETTLE_SECONDS if settle else 0)
            if (best := bursts[key](BURST_SECONDS)) is None:
                del seconds[key]
            else:
                seconds[key].append(best)
        after_round()
    return {key: Timing(tuple(each)) for key, each in seconds.items()}


def interleave(
    timers: Mapping[Key, Timer], rounds: int, after_round: Callable[[], None], *, settle: bool = True
) -> dict[Key, Timing]:
    """In each round every timer runs a short burst, of which the fastest call counts."""
    return interleave_bursts(
        {key: burst_of(timer) for key, timer in timers.items()}, rounds, after_round, settle=settle
    )
