"""Runs a llama-bench command in several forms, interleaved, and reads its results."""

import json
import subprocess
from collections import defaultdict
from dataclasses import dataclass

from eaves._bench.errors import UsageError
from eaves._bench.progress import progress

# What a row of llama-bench holds besides the settings of its test.
_OUTCOMES = ("avg_", "stddev_", "samples_", "test_time", "backends", "cpu_info", "flash_attn")
SIZES = ("n_prompt", "n_gen", "n_depth")

Settings = tuple[tuple[str, object], ...]


@dataclass(frozen=True)
class Form:
    name: str
    flash_attention: int
    variables: dict[str, str]
    has_plugin: bool = False


def best_rates(command: list[str], forms: list[Form], rounds: int) -> dict[Settings, dict[str, float]]:
    """For each of the command's tests, each form's best tokens a second."""
    best: dict[Settings, dict[str, float]] = defaultdict(dict)
    with progress(rounds * len(forms)) as bar:
        for form in forms * rounds:
            bar.start(form.name)
            for settings, rate in _rates(command, form):
                best[settings][form.name] = max(rate, best[settings].get(form.name, 0))
            bar.advance()
    return best


def _rates(command: list[str], form: Form) -> list[tuple[Settings, float]]:
    """One run."""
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
            if all(name in row for name in SIZES)
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        rates = []
    if not rates:
        raise UsageError(f"--compare needs llama-bench, but {command[0]!r} printed none of its results")
    said = [line for line in log if line.startswith("eaves: ")]
    if form.has_plugin and not any(line.startswith("eaves: served") for line in said):
        raise UsageError(
            "\n".join(["nothing to compare", *(said or [f"{command[0]!r} never loaded the plug-in"])])
        )
    return rates
