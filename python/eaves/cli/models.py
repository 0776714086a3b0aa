"""`eaves bench --model`: a whole transformers model, stock against eaves."""

import argparse
from dataclasses import asdict

from eaves._bench import machine
from eaves._bench.errors import UsageError
from eaves._bench.models.job import DECODER_JOBS, ENCODER_JOBS
from eaves._bench.models.measure import Outcome, measure
from eaves._bench.models.source import located
from eaves._bench.optional import check_installed
from eaves._bench.progress import progress
from eaves.cli import figures, spelling
from eaves.cli.report import Cell, Report, Table

ROUNDS = 3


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


def run(args: argparse.Namespace, threads: int | None) -> Report:
    for package in ("torch", "transformers"):
        check_installed(package, "--model")
    source = located(args.model)  # before the imports, which take many seconds
    import torch

    from eaves._bench.models.kinds import jobs_of

    here, rounds = machine.set_up(threads), args.rounds or ROUNDS
    jobs = jobs_of(source, args.context)
    names = list(dict.fromkeys(args.job or jobs))
    if unknown := [name for name in names if name not in jobs]:
        raise UsageError(f"{args.model} has no job {unknown[0]}, only {', '.join(jobs)}")
    outcomes = []
    with torch.no_grad(), progress(rounds * len(names)) as bar:
        for name in names:
            bar.start(name)
            outcomes.append(measure(name, jobs[name], rounds, bar.advance))

    table = Table(["job", "work", "stock", "+-", "eaves", "+-", "error", "eaves is"], 2)
    table.add_section([_row(outcome) for outcome in outcomes])
    legend = (
        f'Stock is attn_implementation="sdpa" with DynamicCache. {figures.SPREAD_LEGEND} '
        "Error is eaves's relative RMS distance from the stock model's f32 output."
    )
    return Report(
        {"machine": asdict(here), "model": args.model, "jobs": [outcome.to_dict() for outcome in outcomes]},
        [f"{args.model} on {here.describe()}", table, legend],
        ok=all(outcome.timings for outcome in outcomes),
    )


def _row(job: Outcome) -> list[Cell | str]:
    if not job.timings:
        return [job.name, job.description, *"----", f"{job.error:.1e}", Cell("WRONG", "bad")]
    times = [show(t) for t in job.timings.values() for show in (figures.duration, figures.spread)]
    return [job.name, job.description, *times, f"{job.error:.1e}", figures.verdict(job.comparison)]
