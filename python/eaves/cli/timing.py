"""Times contenders in turns, so that a change in the machine's mood reaches all of them alike."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Timer = Callable[[], float]

SETTLE_SECONDS = 0.06  # lets the last contender's threads stop spinning
BURST_SECONDS = 0.06
_LONG_CALL_SECONDS = 0.5  # a call this long needs no second one to warm the caches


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

    def to_dict(self) -> dict[str, object]:
        return {"seconds": self.median, "spread": self.spread, "rounds": list(self.rounds)}


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def timer_of(call: Callable[[], object]) -> Timer:
    return lambda: seconds_of(call)


def _best_of_burst(timer: Timer) -> float:
    time.sleep(SETTLE_SECONDS)
    best = total = timer()
    if total >= _LONG_CALL_SECONDS:
        return best
    while True:
        seconds = timer()
        best, total = min(best, seconds), total + seconds
        if total >= BURST_SECONDS:
            return best


def in_turns(timers: Mapping[Key, Timer], rounds: int, after_round: Callable[[], None]) -> dict[Key, Timing]:
    """In each round every timer runs a short burst, of which the fastest call counts."""
    turns = []
    for _ in range(rounds):
        turns.append({key: _best_of_burst(timer) for key, timer in timers.items()})
        after_round()
    return {key: Timing(tuple(turn[key] for turn in turns)) for key in timers}
