"""Logarithmic axes, and their grid."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from eaves.cli.drawing import svg
from eaves.cli.drawing.svg import GREY, GRID, INK


@dataclass(frozen=True)
class LogAxis:
    low: float
    high: float
    start: float  # pixels
    end: float

    def __call__(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return self.start + share * (self.end - self.start)

    def ticks(self) -> list[float]:
        decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        steps = (1, 2, 5) if abs(self(10) - self(1)) > 140 else (1,)
        values = (step * 10.0**decade for decade in decades for step in steps)
        return [value for value in values if self.low <= value <= self.high]


def grid(x: LogAxis, y: LogAxis, x_ticks: Sequence[float], x_title: str, y_title: str) -> Iterator[str]:
    middle = 'text-anchor="middle"'
    for value in x_ticks:
        yield svg.line((x(value), y.end), (x(value), y.start), GRID)
        yield svg.text(f"{value:g}", (x(value), y.start + 14), GREY, middle)
    for value in y.ticks():
        yield svg.line((x.start, y(value)), (x.end, y(value)), GRID)
        yield svg.text(f"{value:g}", (x.start - 6, y(value)), GREY, 'text-anchor="end"')
    yield svg.text(x_title, ((x.start + x.end) / 2, y.start + 36), INK, middle)
    yield svg.text(y_title, (14, (y.start + y.end) / 2), INK, middle, -90)
