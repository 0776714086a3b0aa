"""`eaves explain`."""

import argparse
from dataclasses import asdict

import eaves
from eaves._bench import machine
from eaves._bench.errors import UsageError
from eaves._bench.inputs import make_inputs, obstacle
from eaves._bench.peers.ours import attention_arguments
from eaves.cli import arguments
from eaves.cli.report import Report, Table

SUMMARY = "show what a call will do: back end, kernel, tiles and the type of each step"
_DEFAULT = "large"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_workloads(parser, _DEFAULT)
    arguments.add_threads(parser)


def run(args: argparse.Namespace) -> Report:
    workloads = arguments.selected_workloads(args, [_DEFAULT])
    here = machine.set_up(args.threads)
    plans = []
    blocks: list[Table | str] = []
    for w in workloads:
        if reason := obstacle(w):
            raise UsageError(f"{w.name}: {reason}")
        q, k, v, options = attention_arguments(w, make_inputs(w), here.threads)
        plan = eaves.explain(q, k, v, **options)
        plans.append({"workload": asdict(w), "plan": plan.to_dict()})
        blocks += [f"{w.name}: {w.describe()}{' (the forward pass)' if w.train else ''}", str(plan)]
    return Report({"machine": asdict(here), "plans": plans}, blocks)
