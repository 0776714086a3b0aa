"""Draws speed-up against threads, as an SVG that needs nothing from outside."""

import itertools
from collections.abc import Iterator, Sequence

from eaves._bench.machine import threads_text
from eaves._bench.scaling import Curve
from eaves.cli.drawing import svg
from eaves.cli.drawing.axes import LogAxis, grid
from eaves.cli.drawing.labels import Box, Layout, Point, shortened, text_width
from eaves.cli.drawing.svg import GREY, INK

_WIDTH, _HEIGHT, _MOST_LETTERS = 800, 540, 88
_FRAME = Box(64, 40, 790, 490)
_LINES_END = 600  # the names stand to the right of this
_COLOURS = ("#c2410c", "#0969da", "#1a7f37", "#8250df", "#bf3989", "#0e7490", "#7d4e00")
_DOT = "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0"


def chart(cpu: str, counts: Sequence[int], curves: Sequence[Curve]) -> str:
    """The first count is the base. Both axes are logarithmic, since counts tend to double."""
    base, ends = counts[0], (min(counts), max(counts))
    heights = [n / base for n in ends] + [speedup for curve in curves for _, speedup in curve.speedups()]
    x = LogAxis(ends[0], ends[1], _FRAME.left, _LINES_END)
    y = LogAxis(min(heights) / 1.15, max(heights) * 1.15, _FRAME.bottom, _FRAME.top)
    first, last = ((x(n), y(n / base)) for n in ends)
    title = f"Scaling of eaves on {cpu}"
    parts = [
        svg.text(shortened(title, _MOST_LETTERS), (_FRAME.left, 18), INK, 'font-weight="bold"'),
        *grid(x, y, _ticks(counts, x), "threads", f"speed-up over {threads_text(base)}"),
        svg.line(first, last, GREY, 'stroke-width="1.5" stroke-dasharray="6 4"'),
        *_contents(curves, x, y, (first, last)),
    ]
    return svg.document(title, _WIDTH, _HEIGHT, parts)


def _ticks(counts: Sequence[int], x: LogAxis) -> list[int]:
    """The counts whose numbers have room, from the largest down."""
    ticks: list[int] = []
    for count in sorted(counts, reverse=True):
        if not ticks or x(ticks[-1]) - x(count) > text_width(f"{ticks[-1]} "):
            ticks.append(count)
    return ticks


def _contents(curves: Sequence[Curve], x: LogAxis, y: LogAxis, ideal: tuple[Point, Point]) -> Iterator[str]:
    """Lines and dots first, so that the names can keep clear of them all."""
    layout = Layout(_FRAME)
    layout.reserve_line(*ideal)
    names = [("ideal", ideal[1], GREY)]
    for curve, colour in zip(curves, itertools.cycle(_COLOURS)):
        name, speedups = curve.workload.name, curve.speedups()
        places = [(x(point.threads), y(speedup)) for point, speedup in speedups]
        for start, end in itertools.pairwise(places):
            yield svg.line(start, end, colour, 'stroke-width="2"')
            layout.reserve_line(start, end)
        for place, (point, speedup) in zip(places, speedups, strict=True):
            tooltip = f"{name}, {threads_text(point.threads)}: {speedup:.2f}x"
            if point.threads_used not in (None, point.threads):
                tooltip += f", with {point.threads_used} used"
            yield svg.shape(_DOT, place, 1, colour, 0.85, tooltip)
        if places:
            names.append((name, places[-1], colour))
    for name, place, colour in names:
        if box := layout.place(name, place):
            yield svg.line(place, box.nearest_to(place), colour, 'stroke-opacity="0.45"')
            yield svg.label(name, box.centre, colour)
