"""Finds each label a place near its point, clear of the other labels, the dots and the lines."""

import math
from dataclasses import dataclass

FONT_SIZE = 12
CHARACTER_WIDTH = 0.6 * FONT_SIZE  # of a monospace font, whose text can be measured without a browser
Point = tuple[float, float]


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

    def reserve(self, box: Box) -> None:
        self._taken.append(box)

    def reserve_line(self, start: Point, end: Point) -> None:
        pieces = max(1, int(math.dist(start, end) / 6))
        for piece in range(pieces + 1):
            x, y = (a + (b - a) * piece / pieces for a, b in zip(start, end, strict=True))
            self.reserve(Box.around((x, y), 3, 2))

    def place(self, text: str, point: Point) -> Box | None:
        """Takes the nearest free place, rather beside the point than above it; None in a full frame."""
        half_width, half_height = len(text) * CHARACTER_WIDTH / 2 + 3, FONT_SIZE / 2 + 1
        reach = int(self._frame.right - self._frame.left)
        rise = int(self._frame.bottom - self._frame.top) // 4
        moves = [(out, 4 * up) for out in range(12, reach, 24) for up in range(-rise, rise + 1)]
        for out, up in sorted(moves, key=lambda move: math.hypot(1.5 * move[0], move[1])):
            for side in (1, -1):
                box = Box.around(
                    (point[0] + side * (out + half_width), point[1] + up), half_width, half_height
                )
                if self._frame.contains(box) and not any(map(box.overlaps, self._taken)):
                    self.reserve(box)
                    return box
        return None
