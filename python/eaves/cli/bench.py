"""`eaves bench`."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from eaves._bench import machine
from eaves._bench.errors import UsageError
from eaves._bench.guard.runners import start_peers
from eaves._bench.measure import measure_all
from eaves._bench.results import Measurement
from eaves._bench.workloads import WORKLOADS
from eaves.cli import arguments, figures, models, scaling, spelling
from eaves.cli.report import Report, Table

SUMMARY = "time eaves beside PyTorch, ONNX Runtime, OpenVINO and llama.cpp, or inside a whole model"
_ROUNDS = 7


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_workloads(parser, "all")
    arguments.add_kernels(parser)
    parser.add_argument(
        "--threads",
        type=spelling.counts,
        metavar="N[,N...]",
        help="for every library (default: all); several, as in 1,2,4, show the speed-up over the first",
    )
    parser.add_argument("--svg", type=Path, metavar="FILE", help="with several counts, also write a chart")
    arguments.add_rounds(parser, f"{_ROUNDS}, or {models.ROUNDS} for a model")
    parser.add_argument("--list", action="store_true", help="show the workloads and time nothing")
    models.add_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    threads, *more_threads = args.threads or [None]
    if args.model is not None:
        for_calls = ("shape", *arguments.TRAITS, "against", "ggml", "no_compile", "timeout", "svg")
        arguments.refuse(args, for_calls, "does not go with --model")
        if args.names or args.list:
            raise UsageError("workloads do not go with --model; choose among its jobs with --job")
        if more_threads:
            raise UsageError("--model takes one count in --threads; run it once for each")
        return models.run(args, threads)
    arguments.refuse(args, ("job", "context"), "needs --model")
    workloads = arguments.selected_workloads(args, list(WORKLOADS))
    if args.list:
        arguments.refuse(args, ("svg",), "does not go with --list")
        table = Table(["workload", "call", "GFLOP"], 2)
        table.add_section([[w.name, w.describe(), f"{w.flops() / 1e9:.3f}"] for w in workloads])
        return Report({"workloads": [asdict(w) for w in workloads]}, [table])

    peer_options = arguments.peer_options(args)
    if more_threads:
        return scaling.run(workloads, args.threads, args.rounds or _ROUNDS, peer_options, args.svg)
    arguments.refuse(args, ("svg",), "needs several thread counts, as in --threads 1,2,4")
    start_peers()
    here = machine.set_up(threads)
    results = measure_all(workloads, here.threads, args.rounds or _ROUNDS, peer_options)
    notes = [*figures.notes(results), *figures.absent_peers()]
    return Report(
        {"machine": asdict(here), "results": [result.to_dict() for result in results]},
        [here.describe(), figures.results_table(results), figures.LEGEND, *notes, *_tally(results)],
        ok=all(result.ok for result in results),
    )


def _tally(results: Sequence[Measurement]) -> list[str]:
    """A workload counts as its worst outcome against any peer."""
    ahead: list[str] = []
    tied: list[str] = []
    behind: list[str] = []
    for result in results:
        if comparisons := [x for entry in result.best_forms().values() if (x := result.comparison(entry))]:
            loses = any(x.speedup < 1 and not x.is_tie for x in comparisons)
            (behind if loses else tied if any(x.is_tie for x in comparisons) else ahead).append(
                result.workload.name
            )
    if not (count := len(ahead + tied + behind)):
        return []
    parts = [f"eaves is ahead of the best peer on {len(ahead)} of {count}"]
    parts += [
        f"{word} on {', '.join(names)}" for word, names in (("tied", tied), ("BEHIND", behind)) if names
    ]
    return [f"{', and '.join(parts)}."]
