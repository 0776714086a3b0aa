"""How measurements read in a table."""

from collections.abc import Sequence

from eaves.cli.report import Cell, Table
from eaves.cli.results import Measurement
from eaves.cli.timing import Timing
from eaves.cli.workloads import WORKLOADS

LEGEND = (
    "Time is the median round, +- half the distance between the quartiles. The roof is the f32 FMA peak over "
    "visible pairs, or one read of K and V where that is slower; 16-bit products can pass it. "
    "Memory is the peak beyond inputs and outputs."
)


def duration(timing: Timing) -> str:
    return seconds_text(timing.median)


def seconds_text(seconds: float) -> str:
    value, unit = next(
        ((seconds / size, unit) for size, unit in ((1, "s"), (1e-3, "ms")) if seconds >= size),
        (seconds * 1e6, "us"),
    )
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def spread(timing: Timing) -> str:
    return "-" if timing.spread is None else f"{timing.spread:.0%}"


def verdict(speedup: float | None) -> Cell:
    """A loss gets the same words and the same kind of figure as a win."""
    if speedup is None:
        return Cell("")
    if speedup >= 1:
        return Cell(f"{speedup:.2f}x faster", "good")
    return Cell(f"{1 / speedup:.2f}x SLOWER", "bad")


def results_table(results: Sequence[Measurement]) -> Table:
    table = Table(["workload", "contender", "time", "+-", "GFLOP/s", "roof", "memory", "eaves is"], 2)
    for result in results:
        rows: list[list[Cell | str]] = []
        for library, entry in result.best_forms().items():
            timing = result.timings[entry]
            rows.append(
                [
                    "" if rows else result.workload.name,
                    Cell(library, "strong") if library == "eaves" else f"{library} ({entry.form})",
                    duration(timing),
                    spread(timing),
                    f"{result.gflops(entry):.1f}",
                    f"{result.roof_share(entry):.0%}",
                    "-" if entry.extra_bytes is None else f"{entry.extra_bytes / 1e6:.1f} MB",
                    verdict(result.speedup(entry)),
                ]
            )
        if result.plain:
            cost = verdict(result.plain.median / result.seconds(result.best_forms()["eaves"]))
            rows.append(["", "eaves (plain)", duration(result.plain), spread(result.plain), "", "", "", cost])
        if rows:
            table.add_section(rows)
    return table


def notes(results: Sequence[Measurement]) -> list[str]:
    workloads = [result.workload for result in results]
    lines = [f"{w.name}: {w.describe()}." for w in workloads if w != WORKLOADS.get(w.name)]
    lines += [f"{result.workload.name}: {reason}." for result in results for reason in result.left_out]
    if any(result.plain for result in results):
        lines.append("eaves (plain) is the same shape without the workload's special data, type or option.")
    return lines
