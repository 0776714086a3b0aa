"""Finds each label a place near its point, clear of the other labels, the dots and the lines."""

import math
import unicodedata
from dataclasses import dataclass

FONT_SIZE = 13
CHARACTER_WIDTH = 0.6 * FONT_SIZE  # of a monospace font, whose text can be measured without a browser
Point = tuple[float, float]


def text_width(text: str) -> float:
    return CHARACTER_WIDTH * sum(2 if unicodedata.east_asian_width(x) in "WF" else 1 for x in text)


def shortened(text: str, letters: int) -> str:
    """Cuts the middle, since the names of a user's kernels often differ only at the end."""
    while text_width(text) > letters * CHARACTER_WIDTH:
        middle = len(text) // 2
        text = f"{text[: middle - 1]}\N{HORIZONTAL ELLIPSIS}{text[middle + 1 :]}"
    return text


@dataclass(frozen=True)
class Box:
    left: float
    top: float
    right: float
    bottom: float

    @staticmethod
    def around(point: Point, half_width: float, half_height: float) -> "Box":
        x, y = point
        return Box(x - half_width, y - half_height, x + half_width, y + half_height)

    @property
    def centre(self) -> Point:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def overlaps(self, other: "Box") -> bool:
        across = self.left < other.right and other.left < self.right
        return across and self.top < other.bottom and other.top < self.bottom

    def contains(self, other: "Box") -> bool:
        across = self.left <= other.left and other.right <= self.right
        return across and self.top <= other.top and other.bottom <= self.bottom

    def nearest_to(self, point: Point) -> Point:
        return min(max(point[0], self.left), self.right), min(max(point[1], self.top), self.bottom)


class Layout:
    """The room that is left in a frame."""

    def __init__(self, frame: Box) -> None:
        self._frame = frame
        self._taken: list[Box] = []
        self._lines: list[Box] = []

    def reserve(self, box: Box) -> None:
        self._taken.append(box)

    def reserve_line(self, start: Point, end: Point) -> None:
        pieces = max(1, int(math.dist(start, end) / 6))
        for piece in range(pieces + 1):
            x, y = (a + (b - a) * piece / pieces for a, b in zip(start, end, strict=True))
            self._lines.append(Box.around((x, y), 3, 2))

    def _is_free(self, box: Box, *, over_lines: bool = False) -> bool:
        obstacles = self._taken if over_lines else self._taken + self._lines
        return self._frame.contains(box) and not any(map(box.overlaps, obstacles))

    def place_along(self, text: str, start: Point, end: Point) -> tuple[Point, float] | None:
        """The centre and the angle of a line's label, as near the line's start as there is room.

        It stands above a level line, and on a sloping one: those run too close together for anything else.
        """
        length, width, slopes = math.dist(start, end), text_width(text), start[1] != end[1]
        angle = math.atan2(end[1] - start[1], end[0] - start[0])

        def at(along: float) -> Point:
            return start[0] + along * math.cos(angle), start[1] + along * math.sin(angle) - (
                0 if slopes else 9
            )

        for first in range(8, int(length - width), 4):
            boxes = [Box.around(at(first + step), 6, 6.5) for step in range(0, int(width) + 6, 6)]
            if all(self._is_free(box, over_lines=slopes) for box in boxes):
                self._taken += boxes
                return at(first + width / 2), math.degrees(angle) if slopes else 0
        return None

    def place(self, text: str, point: Point) -> Box | None:
        """Takes the nearest free place, rather beside the point than above it; None in a full frame."""
        half_width, half_height = text_width(text) / 2 + 3, FONT_SIZE / 2 + 1
        reach = int(self._frame.right - self._frame.left)
        rise = int(self._frame.bottom - self._frame.top) // 4
        moves = [(out, 4 * up) for out in range(12, reach, 24) for up in range(-rise, rise + 1)]
        for out, up in sorted(moves, key=lambda move: math.hypot(1.5 * move[0], move[1])):
            for side in (1, -1):
                box = Box.around(
                    (point[0] + side * (out + half_width), point[1] + up), half_width, half_height
                )
                if self._is_free(box):
                    self.reserve(box)
                    return box
        return None
