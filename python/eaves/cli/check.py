"""`eaves check`."""

import argparse
from dataclasses import asdict

from eaves._bench import accuracy, machine
from eaves._bench.inputs import obstacle
from eaves._bench.optional import installed
from eaves._bench.progress import progress
from eaves.cli import arguments
from eaves.cli.report import Cell, Report, Table

SUMMARY = "compare answers with PyTorch and float64"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_threads(parser)


def run(args: argparse.Namespace) -> Report:
    here = machine.set_up(args.threads)
    skipped = {w.name: reason for w in accuracy.CASES if (reason := obstacle(w))}
    outcomes = []
    with progress(len(accuracy.CASES) - len(skipped)) as bar:
        for w in accuracy.CASES:
            if w.name not in skipped:
                bar.start(w.name)
                outcomes.append(accuracy.compare(w, here.threads))
                bar.advance()

    table = Table(["case", "call", "vs float64", "vs torch", "torch vs float64", "limit", "result"], 2)
    table.add_section([_row(outcome) for outcome in outcomes])
    wrong = [outcome.workload.name for outcome in outcomes if not outcome.ok]
    judges = "float64 and PyTorch" if installed("torch") else "float64 (PyTorch is not installed)"
    summary = f"MISMATCH in {', '.join(wrong)}." if wrong else f"All {len(outcomes)} cases match {judges}."
    data: dict[str, object] = {
        "machine": asdict(here),
        "cases": [asdict(outcome) | {"ok": outcome.ok} for outcome in outcomes],
        "skipped": skipped,
    }
    notes = [f"{name}: not run: {reason}." for name, reason in skipped.items()]
    legend = "Figures are the largest absolute differences."
    return Report(data, [here.describe(), table, legend, *notes, summary], ok=not wrong)


def _row(outcome: accuracy.Outcome) -> list[Cell | str]:
    errors = (outcome.against_float64, outcome.against_torch, outcome.torch_against_float64)
    return [
        outcome.workload.name,
        outcome.workload.describe(),
        *("-" if error is None else f"{error:.1e}" for error in errors),
        f"{outcome.limit:.0e}",
        Cell("ok", "good") if outcome.ok else Cell("MISMATCH", "bad"),
    ]
