"""`eaves roofline`."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from eaves.cli import arguments, figures, machine
from eaves.cli.errors import UsageError
from eaves.cli.measure import measure_all
from eaves.cli.progress import progress
from eaves.cli.report import Report, Table
from eaves.cli.results import Measurement
from eaves.cli.roofline import findings
from eaves.cli.roofline.caches import Caches, find_caches
from eaves.cli.roofline.ceilings import Ceilings, measure_ceilings
from eaves.cli.roofline.loops import Profile, profile
from eaves.cli.roofline.page import Section, page
from eaves.cli.roofline.plots import calls_chart, loops_chart

SUMMARY = "measure this machine's ceilings, and chart eaves, its loops and its peers under them"
_DEFAULT = ("decode", "small", "large", "long")
_ROUNDS = 5
_READING = (
    "Every line is measured, and so is every time. Operations and bytes are counted: those of visible pairs, "
    "and each input and output once. The nearer a dot is to the bold line above it, the less is left to "
    "gain: memory binds under the slope, and f32 arithmetic under the flat part. Data that fits in a cache "
    "can pass the bold slope, and 16-bit products the bold flat."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_workloads(parser, " ".join(_DEFAULT))
    arguments.add_kernels(parser)
    arguments.add_threads(parser)
    arguments.add_rounds(parser, str(_ROUNDS))
    parser.add_argument(
        "-o", "--output", type=Path, default="roofline.html", metavar="FILE", help="default: %(default)s"
    )
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also write the chart of whole calls")
    parser.add_argument("--loops-svg", type=Path, metavar="FILE", help="and that of the first one's loops")


def run(args: argparse.Namespace) -> Report:
    workloads = arguments.selected_workloads(args, _DEFAULT)
    paths = [path for path in (args.output, args.svg, args.loops_svg) if path is not None]
    for path in paths:
        _check_destination(path)
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("--output, --svg and --loops-svg must name different files")

    here, rounds, caches = machine.set_up(args.threads), args.rounds or _ROUNDS, find_caches()
    results = measure_all(workloads, here.threads, rounds, args.against or (), args.timeout)
    ceilings = measure_ceilings(caches, here.threads, rounds)
    profiles = _profiles(results, ceilings, caches, rounds)

    compared: list[Table | str] = [figures.results_table(results), figures.LEGEND, *figures.notes(results)]
    warnings = findings.warnings(ceilings[-1], results)
    roofs: list[Table | str] = [findings.ceilings_table(ceilings), caches.describe()]
    drawing = calls_chart(here.cpu, ceilings[-1], results)
    loops = [
        Section(
            f"The loops of {name}: {x.workload.describe()}",
            [findings.verdict(x), findings.loops_table(x)],
            loops_chart(here.cpu, x),
        )
        for name, x in profiles.items()
    ]
    sections = [
        Section("Whole calls", [*warnings, _READING, *compared, _calls_table(results)], drawing),
        Section("Ceilings", [*roofs, findings.LOOPS_LEGEND]),
        *loops,
    ]
    texts = {args.output: page(here.describe(), sections), args.svg: drawing}
    if loops:  # there are none if eaves gave only wrong answers
        texts[args.loops_svg] = loops[0].drawing
    paths = [path for path in paths if path in texts]
    for path in paths:
        _write_whole(path, texts[path])

    data: dict[str, object] = {
        "machine": asdict(here),
        "caches": asdict(caches),
        "ceilings": asdict(ceilings[-1]),
        "one_thread_ceilings": asdict(ceilings[0]),
        "results": [
            result.to_dict() | {"profile": (x := profiles.get(result.workload.name)) and x.to_dict()}
            for result in results
        ],
        "warnings": warnings,
        "files": [str(path) for path in paths],
    }
    explained = [block for section in loops for block in section.blocks]
    written = f"Wrote {' and '.join(map(str, paths))}."
    blocks = [here.describe(), *roofs, *compared, *explained, findings.LOOPS_LEGEND, *warnings, written]
    return Report(data, blocks, ok=all(result.ok for result in results))


def _profiles(
    results: Sequence[Measurement], ceilings: Sequence[Ceilings], caches: Caches, rounds: int
) -> dict[str, Profile]:
    """Of the workloads that eaves ran and got right."""
    workloads = [result.workload for result in results if "eaves" in result.best_forms()]
    with progress(rounds * len(workloads)) as bar:
        bar.start("loops")
        return {w.name: profile(w, ceilings, caches, rounds, bar.advance) for w in workloads}


def _calls_table(results: Sequence[Measurement]) -> Table:
    table = Table(["workload", "call", "FLOP per byte"], 2)
    workloads = [result.workload for result in results]
    table.add_section([[w.name, w.describe(), f"{w.flops() / w.least_bytes():.1f}"] for w in workloads])
    return table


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
