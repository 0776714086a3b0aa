"""A user's own llama-bench command, run in turns with and without the plug-in."""

import json
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from eaves._bench.errors import UsageError
from eaves._bench.progress import progress
from eaves.cli.ggml import launch
from eaves.cli.report import Cell, Report, Table

ROUNDS = 2
_DEFAULTS = {("-d", "--n-depth"): "0,2048,8192", ("-n", "--n-gen"): "32", ("-r", "--repetitions"): "3"}
_RESERVED = (*launch.FLASH_ATTENTION, "-o", "--output")
_BLOCK_TYPES = ("q", "iq")
# What a row of llama-bench holds besides the settings of its test.
_OUTCOMES = ("avg_", "stddev_", "samples_", "test_time", "backends", "cpu_info", "flash_attn")
_SHOWN = ("n_prompt", "n_gen", "n_depth")

Settings = tuple[tuple[str, object], ...]


@dataclass(frozen=True)
class _Form:
    name: str
    flash_attention: int
    variables: dict[str, str]


def run(command: list[str], rounds: int) -> Report:
    if launch.has_option(command, _RESERVED):
        raise UsageError("--compare sets llama-bench's -fa and -o itself")
    for names, value in _DEFAULTS.items():
        if not launch.has_option(command, names):
            command = [*command, names[0], value]
    ours = launch.environment()
    stock = {name: value for name, value in ours.items() if name != launch.VARIABLE}
    # The plug-in goes first, so that one that gets no work is found out before the slow runs.
    forms = [_Form("eaves", 1, ours), _Form("stock -fa 1", 1, stock)]
    if not _quantises_values(command):
        forms.append(_Form("stock -fa 0", 0, stock))

    best: dict[Settings, dict[str, float]] = defaultdict(dict)
    with progress(rounds * len(forms)) as bar:
        for form in forms * rounds:
            bar.start(form.name)
            for settings, rate in _rates(command, form):
                best[settings][form.name] = max(rate, best[settings].get(form.name, 0))
            bar.advance()
    return _report(best, [form.name for form in forms])


def _quantises_values(command: list[str]) -> bool:
    """llama.cpp refuses that without flash attention."""
    return any(
        kind.startswith(_BLOCK_TYPES)
        for option, kinds in pairwise(command)
        if option.replace("_", "-") in ("-ctv", "--cache-type-v")
        for kind in kinds.split(",")
    )


def _rates(command: list[str], form: _Form) -> list[tuple[Settings, float]]:
    """Each test's best tokens a second."""
    done = subprocess.run(
        [*command, "-fa", str(form.flash_attention), "-o", "json"],
        env=form.variables,
        capture_output=True,
        text=True,
        errors="replace",
    )
    log = done.stderr.strip().splitlines()
    if done.returncode:
        raise UsageError(
            "\n".join([f"{command[0]!r} ended with status {done.returncode} ({form.name})", *log[-5:]])
        )
    try:
        rates = [
            (tuple(item for item in row.items() if not item[0].startswith(_OUTCOMES)), max(row["samples_ts"]))
            for row in json.loads(done.stdout)
            if all(name in row for name in _SHOWN)
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        rates = []
    if not rates:
        raise UsageError(f"--compare needs llama-bench, but {command[0]!r} printed none of its results")
    said = [line for line in log if line.startswith("eaves: ")]
    if launch.VARIABLE in form.variables and not any(line.startswith("eaves: served") for line in said):
        raise UsageError(
            "\n".join(["nothing to compare", *(said or [f"{command[0]!r} never loaded the plug-in"])])
        )
    return rates


def _report(best: dict[Settings, dict[str, float]], forms: list[str]) -> Report:
    tests = [dict(settings) for settings in best]
    if any(len(rates) < len(forms) for rates in best.values()):
        raise UsageError("llama-bench ran other tests with the plug-in than without")
    varied = [name for name in tests[0] if name not in _SHOWN and len({test[name] for test in tests}) > 1]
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
