"""`eaves roofline`."""

import argparse
import os
from dataclasses import asdict
from pathlib import Path

from eaves.cli import arguments, figures, machine
from eaves.cli.errors import UsageError
from eaves.cli.measure import measure_all
from eaves.cli.report import Report, Table
from eaves.cli.roofline.ceilings import measure_ceilings
from eaves.cli.roofline.chart import Dot, chart
from eaves.cli.roofline.page import page

SUMMARY = "measure this machine's ceilings and chart eaves and its peers under them"
_DEFAULT = ("decode", "small", "large", "long")
_ROUNDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_workloads(parser, " ".join(_DEFAULT))
    arguments.add_threads(parser)
    arguments.add_rounds(parser, str(_ROUNDS))
    parser.add_argument(
        "-o", "--output", type=Path, default="roofline.html", metavar="FILE", help="default: %(default)s"
    )
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also write the chart alone")


def run(args: argparse.Namespace) -> Report:
    workloads = arguments.selected_workloads(args, _DEFAULT)
    paths = [path for path in (args.output, args.svg) if path is not None]
    for path in paths:
        _check_destination(path)
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError(f"--output and --svg are both {args.output}")

    here, rounds = machine.set_up(args.threads), args.rounds or _ROUNDS
    ceilings = measure_ceilings(here.threads, rounds)
    results = measure_all(workloads, here.threads, rounds)
    dots = [
        Dot(library, w.name, w.flops() / w.least_bytes(), result.gflops(entry))
        for w, result in zip(workloads, results, strict=True)
        for library, entry in result.best_forms().items()
    ]
    drawing = chart(ceilings, dots)
    blocks: list[Table | str] = [
        ceilings.describe(),
        figures.results_table(results),
        figures.LEGEND,
        *figures.notes(results),
    ]
    calls = Table(["workload", "call", "FLOP per byte"], 2)
    calls.add_section([[w.name, w.describe(), f"{w.flops() / w.least_bytes():.1f}"] for w in workloads])
    _write_whole(args.output, page(here.describe(), drawing, [*blocks, calls]))
    if args.svg:
        _write_whole(args.svg, drawing)

    data: dict[str, object] = {
        "machine": asdict(here),
        "ceilings": asdict(ceilings),
        "results": [result.to_dict() for result in results],
        "files": [str(path) for path in paths],
    }
    written = f"Wrote {' and '.join(map(str, paths))}."
    return Report(data, [here.describe(), *blocks, written], ok=all(result.ok for result in results))


def _check_destination(path: Path) -> None:
    """Fails before the measuring, not after it."""
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write {path}: {folder} is not a writable folder")


def _write_whole(path: Path, text: str) -> None:
    """An earlier file survives a write that fails half way."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
