"""How measurements read in a table."""

from collections.abc import Sequence

from eaves._bench.peers import PEERS, installed_peers
from eaves._bench.results import Measurement
from eaves._bench.timing import Comparison, Timing, seconds_text
from eaves._bench.workloads import WORKLOADS, Workload
from eaves.cli.report import Cell, Table

SPREAD_LEGEND = (
    "Time is the median round, +- half the distance between the quartiles; times that overlap are a tie."
)
LEGEND = (
    f"{SPREAD_LEGEND} The roof is the visible pairs at the peak of the fastest products that the inputs "
    "allow, or one read of the visible K and V where that is slower. "
    "Memory is the peak beyond inputs and outputs."
)


def duration(timing: Timing) -> str:
    return seconds_text(timing.median)


def spread(timing: Timing) -> str:
    return "-" if timing.spread is None else f"{timing.spread:.0%}"


def verdict(comparison: Comparison | None) -> Cell:
    """A loss gets the same words and the same kind of figure as a win."""
    if comparison is None:
        return Cell("")
    if comparison.is_tie:
        return Cell("tied")
    if comparison.speedup > 1:
        return Cell(f"{comparison.speedup:.2f}x faster", "good")
    return Cell(f"{1 / comparison.speedup:.2f}x SLOWER", "bad")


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
                    verdict(result.comparison(entry)),
                ]
            )
        if result.plain:
            cost = verdict(Comparison(result.timings[result.best_forms()["eaves"]], result.plain))
            rows.append(["", "eaves (plain)", duration(result.plain), spread(result.plain), "", "", "", cost])
        if rows:
            table.add_section(rows)
    return table


def changed_workloads(workloads: Sequence[Workload]) -> list[str]:
    return [f"{w.name}: {w.describe()}." for w in workloads if w != WORKLOADS.get(w.name)]


def absent_peers() -> list[str]:
    packages = [name for peer in PEERS if peer not in installed_peers() for name in peer.packages]
    return [f"To time more peers: pip install {' '.join(packages)}"] if packages else []


def notes(results: Sequence[Measurement]) -> list[str]:
    lines = changed_workloads([result.workload for result in results])
    lines += [f"{result.workload.name}: {reason}." for result in results for reason in result.left_out]
    timed = [result for result in results if result.timings]
    for kind in dict.fromkeys(x.products for x in timed if x.products != "f32"):
        names = ", ".join(x.workload.name for x in timed if x.products == kind)
        lines.append(f"The peak is that of {kind} products for {names}.")
    if above := [x.workload.name for x in timed if max(map(x.roof_share, x.timings)) > 1]:
        lines.append(
            f"Above the roof: {', '.join(above)}. Other work slowed the probes, or a library multiplies with "
            "units that eaves cannot measure, such as int8 ones."
        )
    if any(result.plain for result in results):
        lines.append("eaves (plain) is the same shape without the workload's special data, type or option.")
    return lines
