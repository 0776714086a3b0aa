"""`eaves bench --model`: a whole transformers model, stock against eaves."""

import argparse
from collections.abc import Callable
from dataclasses import asdict, dataclass

from eaves._bench import machine
from eaves._bench.errors import UsageError
from eaves._bench.models.job import DECODER_JOBS, EAVES, ENCODER_JOBS, STOCK, Job
from eaves._bench.models.source import located
from eaves._bench.optional import check_installed
from eaves._bench.progress import progress
from eaves._bench.reference import relative_error
from eaves._bench.timing import Comparison, Timing, comparison_fields, in_turns, seconds_of
from eaves.cli import figures, spelling
from eaves.cli.report import Cell, Report, Table

ROUNDS = 3
_F32_LIMIT = 1e-3


@dataclass(frozen=True)
class _Outcome:
    name: str
    description: str
    error: float
    limit: float
    timings: dict[str, Timing]  # empty if the outputs differ

    @property
    def comparison(self) -> Comparison | None:
        return Comparison(self.timings[EAVES], self.timings[STOCK]) if self.timings else None

    def row(self) -> list[Cell | str]:
        if not self.timings:
            return [self.name, self.description, *"----", f"{self.error:.1e}", Cell("WRONG", "bad")]
        times = [show(t) for t in self.timings.values() for show in (figures.duration, figures.spread)]
        return [self.name, self.description, *times, f"{self.error:.1e}", figures.verdict(self.comparison)]

    def to_dict(self) -> dict[str, object]:
        timings = {side: timing.to_dict() for side, timing in self.timings.items()}
        return asdict(self) | {"timings": timings} | comparison_fields(self.comparison)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a whole model")
    group.add_argument("--model", metavar="NAME", help="a transformers model, by name or folder")
    group.add_argument(
        "--job",
        action="append",
        type=spelling.name,
        choices=DECODER_JOBS + ENCODER_JOBS,
        help="repeatable (default: all)",
    )
    group.add_argument(
        "--context", type=spelling.positive, metavar="N", help="tokens (default: 4000; 128 for an encoder)"
    )


def run(args: argparse.Namespace) -> Report:
    for package in ("torch", "transformers"):
        check_installed(package, "--model")
    source = located(args.model)  # before the imports, which take many seconds
    import torch

    from eaves._bench.models.kinds import jobs_of

    here, rounds = machine.set_up(args.threads), args.rounds or ROUNDS
    jobs = jobs_of(source, args.context)
    names = list(dict.fromkeys(args.job or jobs))
    if unknown := [name for name in names if name not in jobs]:
        raise UsageError(f"{args.model} has no job {unknown[0]}, only {', '.join(jobs)}")
    outcomes = []
    with torch.no_grad(), progress(rounds * len(names)) as bar:
        for name in names:
            bar.start(name)
            outcomes.append(_measure(name, jobs[name], rounds, bar.advance))

    table = Table(["job", "work", "stock", "+-", "eaves", "+-", "error", "eaves is"], 2)
    table.add_section([outcome.row() for outcome in outcomes])
    legend = (
        f'Stock is attn_implementation="sdpa" with DynamicCache. {figures.SPREAD_LEGEND} '
        "Error is eaves's relative RMS distance from the stock model's f32 output."
    )
    return Report(
        {"machine": asdict(here), "model": args.model, "jobs": [outcome.to_dict() for outcome in outcomes]},
        [f"{args.model} on {here.describe()}", table, legend],
        ok=all(outcome.timings for outcome in outcomes),
    )


def _measure(name: str, job: Job, rounds: int, after_round: Callable[[], None]) -> _Outcome:
    # These first calls also warm both models up.
    stock, ours = job.prepare(STOCK)(), job.prepare(EAVES)()
    exact = job.in_f32() if job.in_f32 else stock
    # Below f32 the whole model rounds, so eaves is held to the error that stock has itself.
    error, limit = relative_error([ours], [exact]), _F32_LIMIT + 2 * relative_error([stock], [exact])
    if not error <= limit < float("inf"):
        return _Outcome(name, job.description, error, limit, {})
    timers = {STOCK: lambda: seconds_of(job.prepare(STOCK)), EAVES: lambda: seconds_of(job.prepare(EAVES))}
    return _Outcome(name, job.description, error, limit, in_turns(timers, rounds, after_round))
