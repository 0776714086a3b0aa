"""A user's own llama-bench command, run with and without the plug-in."""

import os
from collections.abc import Sequence
from itertools import pairwise

from eaves._bench.errors import UsageError
from eaves._bench.llama_bench import SIZES, Form, Settings, best_rates
from eaves.cli.ggml import launch
from eaves.cli.report import Cell, Report, Table

ROUNDS = 2
_DEFAULTS = {("-d", "--n-depth"): "0,2048,8192", ("-n", "--n-gen"): "32", ("-r", "--repetitions"): "3"}
_RESERVED = ("-fa", "--flash-attn", "-o", "--output")
_BLOCK_TYPES = ("q", "iq")


def run(command: list[str], rounds: int) -> Report:
    if _has_option(command, _RESERVED):
        raise UsageError("--compare sets llama-bench's -fa and -o itself")
    for names, value in _DEFAULTS.items():
        if not _has_option(command, names):
            command = [*command, names[0], value]
    ours, stock = os.environ | launch.variables(), launch.stock_environment()
    # The plug-in goes first, so that one that gets no work is found out before the slow runs.
    forms = [Form("eaves", 1, ours, has_plugin=True), Form("stock -fa 1", 1, stock)]
    if not _quantises_values(command):
        forms.append(Form("stock -fa 0", 0, stock))

    return _report(best_rates(command, forms, rounds), [form.name for form in forms])


def _has_option(command: Sequence[str], names: Sequence[str]) -> bool:
    """llama.cpp reads underscores in a long option as hyphens."""
    return any(word.replace("_", "-") in names for word in command[1:])


def _quantises_values(command: list[str]) -> bool:
    """llama.cpp refuses that without flash attention."""
    return any(
        kind.startswith(_BLOCK_TYPES)
        for option, kinds in pairwise(command)
        if option.replace("_", "-") in ("-ctv", "--cache-type-v")
        for kind in kinds.split(",")
    )


def _report(best: dict[Settings, dict[str, float]], forms: list[str]) -> Report:
    tests = [dict(settings) for settings in best]
    if any(len(rates) < len(forms) for rates in best.values()):
        raise UsageError("llama-bench ran other tests with the plug-in than without")
    varied = [name for name in tests[0] if name not in SIZES and len({test[name] for test in tests}) > 1]
    order = [*forms[1:], forms[0]]
    table = Table([*varied, "job", "tokens before", *order, "gain"], text_columns=len(varied) + 1)
    rows: list[list[Cell | str]] = []
    results = []
    for test, rates in zip(tests, best.values(), strict=True):
        gain = rates[forms[0]] / max(rates[form] for form in forms[1:])
        jobs = {"prompt": test["n_prompt"], "generation": test["n_gen"]}
        job = ", ".join(f"{name} of {tokens}" for name, tokens in jobs.items() if tokens)
        figures = [str(test["n_depth"]), *(f"{rates[form]:.1f}" for form in order)]
        rows.append([*(str(test[name]) for name in varied), job, *figures, Cell(f"{gain:.2f}x", "strong")])
        results.append({"settings": test, "tokens_per_second": rates, "gain": gain})
    table.add_section(rows)
    note = "Tokens a second, the best of all runs. The gain is over stock's faster form."
    return Report({"tests": results}, [table, note])
