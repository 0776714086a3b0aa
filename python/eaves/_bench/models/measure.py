"""Verifies and times one job on the stock model and on eaves."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

from eaves._bench.models.job import EAVES, STOCK, Job
from eaves._bench.reference import relative_error
from eaves._bench.timing import Comparison, Timing, comparison_fields, interleave, seconds_of

_F32_LIMIT = 1e-3


@dataclass(frozen=True)
class Outcome:
    name: str
    description: str
    error: float
    limit: float
    timings: dict[str, Timing]  # empty if the outputs differ

    @property
    def comparison(self) -> Comparison | None:
        return Comparison(self.timings[EAVES], self.timings[STOCK]) if self.timings else None

    def to_dict(self) -> dict[str, object]:
        timings = {side: timing.to_dict() for side, timing in self.timings.items()}
        return asdict(self) | {"timings": timings} | comparison_fields(self.comparison)


def measure(name: str, job: Job, rounds: int, after_round: Callable[[], None]) -> Outcome:
    # These first calls also warm both models up.
    stock, ours = job.prepare(STOCK)(), job.prepare(EAVES)()
    exact = job.in_f32() if job.in_f32 else stock
    # Below f32 the whole model rounds, so eaves is held to the error that stock has itself.
    error, limit = relative_error([ours], [exact]), _F32_LIMIT + 2 * relative_error([stock], [exact])
    if not error <= limit < float("inf"):
        return Outcome(name, job.description, error, limit, {})
    timers = {STOCK: lambda: seconds_of(job.prepare(STOCK)), EAVES: lambda: seconds_of(job.prepare(EAVES))}
    return Outcome(name, job.description, error, limit, interleave(timers, rounds, after_round))
