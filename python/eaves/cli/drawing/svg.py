"""The few SVG elements that a chart needs. All text is escaped here."""

import cmath
import math
from html import escape

from eaves.cli.drawing.labels import FONT_SIZE, Point, text_width

INK, GRID, GREY, PAPER = "#1f2328", "#e6e8eb", "#59636e", "#fff"


def document(title: str, width: int, height: int, parts: list[str]) -> str:
    """It brings its own paper, so that it reads the same on a light and a dark page."""
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" role="img" font-family="ui-monospace, Menlo, Consolas, monospace" '
        f'font-size="{FONT_SIZE}">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="{PAPER}"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])


def line(start: Point, end: Point, colour: str, attributes: str = "") -> str:
    path = f"M{start[0]:.1f} {start[1]:.1f}L{end[0]:.1f} {end[1]:.1f}"
    return f'<path d="{path}" stroke="{colour}" {attributes}/>'


def shape(outline: str, point: Point, scale: float, colour: str, opacity: float, tooltip: str) -> str:
    place = f'transform="translate({point[0]:.1f} {point[1]:.1f}) scale({scale:.2f})"'
    paint = f'stroke="{colour}" stroke-width="1.5" fill="{colour}" fill-opacity="{opacity}"'
    return f'<path d="{outline}" {place} {paint}><title>{escape(tooltip)}</title></path>'


def text(words: str, point: Point, colour: str, attributes: str = "", degrees: float = 0) -> str:
    """`point` is level with the middle of the letters."""
    place = f'x="{point[0]:.1f}" y="{point[1] + FONT_SIZE / 3:.1f}"'
    if degrees:
        place += f' transform="rotate({degrees:.1f} {point[0]:.1f} {point[1]:.1f})"'
    return f'<text {place} fill="{colour}" {attributes}>{escape(words)}</text>'


def label(words: str, centre: Point, colour: str, degrees: float = 0) -> str:
    """Text of a known width in any font, with a rim that keeps lines off its letters."""
    size = f'class="label" text-anchor="middle" textLength="{text_width(words):.1f}"'
    rim = f'stroke="{PAPER}" stroke-width="3" stroke-linejoin="round" paint-order="stroke"'
    drawn = text(words, centre, colour, f"{size} {rim}", degrees)
    if not degrees:
        return drawn
    # Turned text stands in a gap of its own line.
    reach = cmath.rect(text_width(words) / 2 + 3, math.radians(degrees))
    start, end = ((centre[0] + side * reach.real, centre[1] + side * reach.imag) for side in (-1, 1))
    return line(start, end, PAPER, 'stroke-width="5"') + drawn
