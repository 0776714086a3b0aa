"""Draws dots under ceilings, as an SVG that needs nothing from outside."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from eaves._bench.roofline.ceilings import Ceilings
from eaves.cli.drawing import svg
from eaves.cli.drawing.axes import LogAxis, grid
from eaves.cli.drawing.labels import Box, Layout, Point, shortened, text_width
from eaves.cli.drawing.svg import GREY, INK

_WIDTH, _LEFT, _RIGHT = 800, 64, 776  # narrow, so that the text stays legible in a small window
_ROW, _MOST_LETTERS = 20, 88
Mark = tuple[str, str]  # colour and outline
Roof = tuple[
    str, Point, Point, bool
]  # its label, the end that the label prefers, the other, and if it is bold
# Outlines of different shapes stay apart where two libraries are equally fast, and without colour.
_MARKS = {
    "eaves": ("#c2410c", "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0"),
    "torch": ("#0969da", "M-4.5-4.5h9v9h-9z"),
    "onnxruntime": ("#1a7f37", "M0-6l6 10h-12z"),
    "openvino": ("#8250df", "M0-6l6 6l-6 6l-6-6z"),
    "llama.cpp": ("#57606a", "M-3-5h6l3 5l-3 5h-6l-3-5z"),
}
_OTHER_MARKS = (
    ("#bf3989", "M0 6l6-10h-12z"),
    ("#0e7490", "M-5-5l10 10m0-10l-10 10"),
    ("#7d4e00", "M-6 0h12m-6-6v12"),
)


@dataclass(frozen=True)
class Dot:
    library: str
    label: str
    intensity: float  # FLOP per byte
    gflops: float
    radius: float = 5
    roof: float | None = None  # the rate to draw a line to


def chart(
    title: str,
    x_title: str,
    ceilings: Ceilings,
    dots: Sequence[Dot],
    names: Mapping[str, str] | None = None,
    height: int = 600,
    bold: Collection[str] = ("f32",),
) -> str:
    """`names` replace the libraries' own in the legend, and `bold` names the peaks to stress."""
    others = itertools.cycle(_OTHER_MARKS)
    marks = {name: _MARKS.get(name) or next(others) for name in dict.fromkeys(dot.library for dot in dots)}
    legend, top = _legend(marks, names or {})
    frame = Box(_LEFT, top, _RIGHT, top + height - 110)

    peaks, bandwidths = ceilings.gflops.values(), ceilings.gigabytes_per_second.values()
    ridges = [ceilings.gflops["f32"] / max(bandwidths), max(peaks) / min(bandwidths)]
    across = [dot.intensity for dot in dots]
    low, high = min([ridges[0] / 12, *(x / 2 for x in across)]), max([ridges[1], *across]) * 6
    x = LogAxis(low, high, frame.left, frame.right)
    rates = [*peaks, *(rate for dot in dots for rate in (dot.gflops, dot.roof) if rate)]
    y = LogAxis(min(rates) / 1.7, max(rates) * 1.4, frame.bottom, frame.top)
    parts = [
        svg.text(shortened(title, _MOST_LETTERS), (_LEFT, 18), INK, 'font-weight="bold"'),
        *legend,
        *grid(x, y, x.ticks(), x_title, "GFLOP/s (counted work over measured time)"),
        *_contents(list(_roofs(ceilings, bold, x, y)), dots, marks, x, y, Layout(frame)),
    ]
    return svg.document(title, _WIDTH, int(frame.bottom) + 50, parts)


def _legend(marks: Mapping[str, Mark], names: Mapping[str, str]) -> tuple[list[str], float]:
    """Its elements, and where the room under it starts."""
    parts, left, level = [], float(_LEFT), 2.0 * _ROW
    for library, mark in marks.items():
        name = shortened(names.get(library, library), _MOST_LETTERS)
        if left > _LEFT and left + 18 + text_width(name) > _RIGHT:
            left, level = _LEFT, level + _ROW
        parts += [_mark(mark, (left + 6, level), 5, library), svg.text(name, (left + 18, level), INK)]
        left += text_width(name) + 40
    return parts, level + _ROW


def _roofs(ceilings: Ceilings, bold: Collection[str], x: LogAxis, y: LogAxis) -> Iterator[Roof]:
    highest, widest = max(ceilings.gflops.values()), max(ceilings.gigabytes_per_second.values())
    for name, label in ceilings.product_labels().items():
        peak = ceilings.gflops[name]
        yield label, (x.end, y(peak)), (x(max(x.low, peak / widest)), y(peak)), name in bold
    for name, label in ceilings.bandwidth_labels().items():
        rate = ceilings.gigabytes_per_second[name]
        first = max(x.low, y.low / rate)
        yield label, (x(first), y(first * rate)), (x(highest / rate), y(highest)), name == "memory"


def _contents(
    roofs: Sequence[Roof],
    dots: Sequence[Dot],
    marks: Mapping[str, Mark],
    x: LogAxis,
    y: LogAxis,
    layout: Layout,
) -> Iterator[str]:
    """Lines and dots first, so that the labels can keep clear of them all."""
    for _, start, end, is_bold in roofs:
        yield svg.line(start, end, INK if is_bold else GREY, f'stroke-width="{2 if is_bold else 1}"')
        layout.reserve_line(start, end)
    loose: list[tuple[str, Point, str]] = []
    for dot in sorted(dots, key=lambda dot: -dot.gflops):
        point, mark = (x(dot.intensity), y(dot.gflops)), marks[dot.library]
        if dot.roof:
            roof = (point[0], y(dot.roof))
            yield svg.line(point, roof, mark[0], 'stroke-width="1.5" stroke-dasharray="2 3"')
            layout.reserve_line(point, roof)
        yield _mark(mark, point, dot.radius, f"{dot.label}: {dot.gflops:.1f} GFLOP/s")
        layout.reserve(Box.around(point, dot.radius + 2, dot.radius + 2))
        loose.append((dot.label, point, mark[0]))

    labels = []
    for name, start, end, _ in roofs:
        if found := layout.place_along(name, start, end):
            labels.append(svg.label(name, found[0], INK, found[1]))
        else:
            loose.append((name, ((start[0] + end[0]) / 2, (start[1] + end[1]) / 2), INK))
    for name, point, colour in loose:
        if box := layout.place(name, point):
            yield svg.line(point, box.nearest_to(point), colour, 'stroke-opacity="0.45"')
            labels.append(svg.label(name, box.centre, colour))
    yield from labels


def _mark(mark: Mark, point: Point, radius: float, tooltip: str) -> str:
    colour, outline = mark
    return svg.shape(outline, point, radius / 5, colour, 0.85 if mark == _MARKS["eaves"] else 0.15, tooltip)
