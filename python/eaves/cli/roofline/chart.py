"""Draws the roofline as an SVG that needs nothing from outside."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from eaves.cli.roofline.ceilings import Ceilings
from eaves.cli.roofline.labels import CHARACTER_WIDTH, FONT_SIZE, Box, Layout, Point

_WIDTH, _HEIGHT = 1040, 680
_FRAME = Box(64, 40, _WIDTH - 16, _HEIGHT - 52)
_INK, _GRID, _FAINT = "#1f2328", "#e6e8eb", "#6e7781"
# Outlines of different shapes stay apart where two libraries are equally fast, and without colour.
_MARKS = {
    "eaves": ("#c2410c", "m-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0"),
    "torch": ("#0969da", "m-4.5-4.5h9v9h-9z"),
    "onnxruntime": ("#1a7f37", "m0-6l6 10h-12z"),
    "openvino": ("#8250df", "m0-6l6 6l-6 6l-6-6z"),
}
_OTHER_MARK = (_INK, "m-5 0h10m-5-5v10")


@dataclass(frozen=True)
class Dot:
    library: str
    subject: str
    intensity: float  # FLOP per byte
    gflops: float


@dataclass(frozen=True)
class _LogAxis:
    low: float
    high: float
    start: float  # pixels
    end: float

    def __call__(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return self.start + share * (self.end - self.start)

    def ticks(self) -> list[float]:
        decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        values = (step * 10.0**decade for decade in decades for step in (1, 2, 5))
        return [value for value in values if self.low <= value <= self.high]


def chart(ceilings: Ceilings, dots: Sequence[Dot]) -> str:
    peaks, bandwidths = ceilings.gflops.values(), ceilings.gigabytes_per_second.values()
    ridges = [peak / bandwidth for peak in peaks for bandwidth in bandwidths]
    intensities = [*ridges, *(dot.intensity for dot in dots)]
    x = _LogAxis(min(intensities) / 3, max(intensities) * 4, _FRAME.left, _FRAME.right)
    rates = [*peaks, x.low * min(bandwidths), *(dot.gflops for dot in dots)]
    y = _LogAxis(min(rates) / 1.3, max(rates) * 1.3, _FRAME.bottom, _FRAME.top)
    layout = Layout(_FRAME)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'font-family="ui-monospace, Menlo, Consolas, monospace" font-size="{FONT_SIZE}">',
        "<title>Roofline of attention kernels</title>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>',
        *_axes(x, y),
        *_legend(dots),
        *_contents(ceilings, dots, x, y, layout),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _axes(x: _LogAxis, y: _LogAxis) -> Iterator[str]:
    for value in x.ticks():
        yield _line((x(value), _FRAME.top), (x(value), _FRAME.bottom), _GRID)
        yield _text(f"{value:g}", (x(value), _FRAME.bottom + 14), _FAINT, 'text-anchor="middle"')
    for value in y.ticks():
        yield _line((_FRAME.left, y(value)), (_FRAME.right, y(value)), _GRID)
        yield _text(f"{value:g}", (_FRAME.left - 8, y(value)), _FAINT, 'text-anchor="end"')
    title = "FLOP per byte of inputs and outputs (counted)"
    yield _text(title, ((x.start + x.end) / 2, _HEIGHT - 14), _INK, 'text-anchor="middle"')
    turned = 'text-anchor="middle" transform="rotate(-90)"'
    yield _text("GFLOP/s (measured)", (-(y.start + y.end) / 2, 14), _INK, turned)


def _legend(dots: Sequence[Dot]) -> Iterator[str]:
    left = _FRAME.left + 6
    for library in dict.fromkeys(dot.library for dot in dots):
        yield _mark(library, (left, 18), library)
        yield _text(library, (left + 12, 18), _INK)
        left += len(library) * CHARACTER_WIDTH + 40


def _contents(
    ceilings: Ceilings, dots: Sequence[Dot], x: _LogAxis, y: _LogAxis, layout: Layout
) -> Iterator[str]:
    """Lines and dots first, so that the labels can keep clear of them all."""
    highest, widest = max(ceilings.gflops.values()), max(ceilings.gigabytes_per_second.values())
    labels: list[tuple[str, Point, str]] = []
    for name, peak in ceilings.product_labels().items():
        start, end = (x(peak / widest), y(peak)), (x.end, y(peak))
        style = 'stroke-width="2"' if peak == ceilings.gflops["f32"] else 'stroke-dasharray="6 4"'
        yield _line(start, end, _INK, style)
        layout.reserve_line(start, end)
        labels.append((name, start, _INK))
    for name, bandwidth in ceilings.bandwidth_labels().items():
        start, end = (x.start, y(x.low * bandwidth)), (x(highest / bandwidth), y(highest))
        yield _line(start, end, _INK, 'stroke-width="2"')
        layout.reserve_line(start, end)
        labels.append((name, ((3 * start[0] + end[0]) / 4, (3 * start[1] + end[1]) / 4), _INK))
    for dot in sorted(dots, key=lambda dot: -dot.gflops):
        point, name = (x(dot.intensity), y(dot.gflops)), f"{dot.library} {dot.subject}"
        yield _mark(dot.library, point, f"{name}: {dot.gflops:.1f} GFLOP/s")
        layout.reserve(Box.around(point, 7, 7))
        labels.append((name, point, _MARKS.get(dot.library, _OTHER_MARK)[0]))
    for name, point, colour in labels:
        if box := layout.place(name, point):
            yield _line(point, box.nearest_to(point), colour, 'stroke-opacity="0.45"')
            length = f'class="label" textLength="{len(name) * CHARACTER_WIDTH:.1f}"'
            yield _text(name, (box.left + 3, (box.top + box.bottom) / 2), colour, length)


def _mark(library: str, point: Point, tooltip: str) -> str:
    colour, outline = _MARKS.get(library, _OTHER_MARK)
    opacity = 1 if library == "eaves" else 0.15
    paint = f'stroke="{colour}" stroke-width="1.5" fill="{colour}" fill-opacity="{opacity}"'
    return (
        f'<path d="M{point[0]:.1f} {point[1]:.1f}{outline}" {paint}><title>{escape(tooltip)}</title></path>'
    )


def _line(start: Point, end: Point, colour: str, attributes: str = "") -> str:
    path = f"M{start[0]:.1f} {start[1]:.1f}L{end[0]:.1f} {end[1]:.1f}"
    return f'<path d="{path}" stroke="{colour}" {attributes}/>'


def _text(text: str, point: Point, colour: str, attributes: str = "") -> str:
    """`point` is level with the middle of the letters."""
    place = f'x="{point[0]:.1f}" y="{point[1] + FONT_SIZE / 3:.1f}"'
    return f'<text {place} fill="{colour}" {attributes}>{escape(text)}</text>'
