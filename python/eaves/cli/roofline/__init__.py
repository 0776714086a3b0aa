"""`eaves roofline`."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from eaves._bench import machine
from eaves._bench.errors import UsageError
from eaves._bench.guard.runners import start_peers
from eaves._bench.results import Measurement
from eaves._bench.roofline.caches import find_caches
from eaves._bench.roofline.survey import take_survey
from eaves.cli import arguments, destination, figures
from eaves.cli.report import Report, Table
from eaves.cli.roofline import findings
from eaves.cli.roofline.page import Section, page
from eaves.cli.roofline.plots import calls_chart, loops_chart

SUMMARY = "measure this machine's ceilings, and chart eaves, its loops and its peers under them"
_DEFAULT = ("decode", "small", "large", "long")
_ROUNDS = 5
_READING = (
    "Every line is measured, and so is every time. Operations and bytes are counted: those of visible pairs, "
    "and each input and output once. The nearer a dot is to the bold line above it, the less is left to "
    "gain: memory binds under the slope, and arithmetic under the flat part, at the peak of the fastest "
    "products that the call's inputs allow. Data that fits in a cache can pass the bold slope."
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
        destination.check(path)
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("--output, --svg and --loops-svg must name different files")

    peer_options = arguments.peer_options(args)
    start_peers()
    here, caches = machine.set_up(args.threads), find_caches()
    found = take_survey(workloads, here.threads, args.rounds or _ROUNDS, peer_options, caches)
    results, ceilings, profiles = found.results, found.ceilings, found.profiles

    compared: list[Table | str] = [figures.results_table(results), figures.LEGEND, *figures.notes(results)]
    warnings, legend = findings.warnings(found), [findings.LOOPS_LEGEND] if profiles else []
    roofs: list[Table | str] = [findings.ceilings_table(ceilings), caches.describe()]
    drawing = calls_chart(here.cpu, found)
    loops = [
        Section(
            f"The loops of {name}: {x.workload.describe()}",
            [findings.verdict(x), findings.loops_table(x)],
            loops_chart(here.cpu, x),
        )
        for name, x in profiles.items()
    ]
    sections = [
        *(Section("No diagnosis", [warning]) for warning in warnings),
        Section("Whole calls", [_READING, *compared, _calls_table(results)], drawing),
        Section("Ceilings", [*roofs, *legend]),
        *loops,
    ]
    texts = {args.output: page(here.describe(), sections), args.svg: drawing}
    if loops:  # there are none on a busy machine, or if eaves gave only wrong answers
        texts[args.loops_svg] = loops[0].drawing
    paths = [path for path in paths if path in texts]
    for path in paths:
        destination.write(path, texts[path])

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
        "too_busy": bool(found.failed_checks),
        "failed_checks": found.failed_checks,
        "attempts": found.attempts,
        "files": [str(path) for path in paths],
    }
    explained = [block for section in loops for block in section.blocks]
    written = f"Wrote {' and '.join(map(str, paths))}."
    if args.loops_svg and not loops:
        written += f" There are no loops to draw, so {args.loops_svg} was not written."
    blocks = [here.describe(), *roofs, *compared, *explained, *legend, *warnings, written]
    return Report(data, blocks, ok=all(result.ok for result in results))


def _calls_table(results: Sequence[Measurement]) -> Table:
    table = Table(["workload", "call", "FLOP per byte"], 2)
    workloads = [result.workload for result in results]
    table.add_section([[w.name, w.describe(), f"{w.flops() / w.least_bytes():.1f}"] for w in workloads])
    return table
