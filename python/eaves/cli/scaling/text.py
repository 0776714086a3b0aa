"""How scaling reads in a terminal: a table, bars and notes."""

from collections.abc import Iterator, Sequence

from eaves._bench.machine import threads_text
from eaves._bench.results import Measurement
from eaves._bench.scaling import Curve, Point
from eaves.cli import figures
from eaves.cli.report import Cell, Table

_BAR_WIDTH = 56


def legend(base: int) -> str:
    return (
        f"{figures.SPREAD_LEGEND} Used is how many threads eaves has work for. Speed-up is over "
        f"{threads_text(base)}, and efficiency is its share of the ideal, which the dots reach. "
        "The counts take turns; the last three columns come from other rounds, in which eaves and the peers "
        "take turns on that count."
    )


def table(curves: Sequence[Curve]) -> Table:
    ours = ["threads", "used", "time", "+-", "speed-up", "efficiency"]
    result = Table(["workload", *ours, "best peer", "its time", "eaves is"])
    for curve in curves:
        result.add_section(
            [
                ["" if index else curve.workload.name, *_ours(curve, point), *_best_peer(point.result)]
                for index, point in enumerate(curve.points)
            ]
        )
    return result


def _ours(curve: Curve, point: Point) -> list[Cell | str]:
    if point.timing is None:
        return [str(point.threads), "-", "not run" if point.result.ok else Cell("WRONG", "bad"), *"---"]
    speedup, efficiency = curve.speedup(point), curve.efficiency(point)
    return [
        str(point.threads),
        str(point.threads_used or "-"),
        figures.duration(point.timing),
        figures.spread(point.timing),
        Cell(f"{speedup:.2f}x", "strong") if speedup else "-",
        f"{efficiency:.0%}" if efficiency else "-",
    ]


def _best_peer(result: Measurement) -> list[Cell | str]:
    peers = [entry for library, entry in result.best_forms().items() if library != "eaves"]
    if not peers:
        return ["-", "-", ""]
    best = min(peers, key=result.seconds)
    time = figures.duration(result.timings[best])
    return [best.library, time, figures.verdict(result.comparison(best))]


def bars(curves: Sequence[Curve]) -> Iterator[str]:
    """A block for each workload, all on one scale."""
    lengths = [max(speedup, curve.ideal(point)) for curve in curves for point, speedup in curve.speedups()]
    scale = _BAR_WIDTH / max(lengths, default=1)
    for curve in curves:
        lines = []
        for point, speedup in curve.speedups():
            bar = ("#" * max(1, round(speedup * scale))).ljust(round(curve.ideal(point) * scale), ".")
            lines.append(f"{point.threads:>5} {speedup:>6.2f}x {bar}")
        if lines:
            yield "\n".join([f"{curve.workload.name}: speed-up by threads", *lines])


def left_out(curves: Sequence[Curve]) -> Iterator[str]:
    """Each reason once, with its counts unless it holds for all."""
    for curve in curves:
        for reason in dict.fromkeys(x for point in curve.points for x in point.result.left_out):
            counts = [point.threads for point in curve.points if reason in point.result.left_out]
            where = "" if len(counts) == len(curve.points) else f" on {threads_text(*counts)}"
            yield f"{curve.workload.name}{where}: {reason}."
