"""Markers, and the key that names them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from matplotlib.markers import MarkerStyle
from matplotlib.transforms import Affine2D

from cwbench.report.charts.svg import (
    Panel,
    Point,
    element,
    fitted,
    line,
    of_methods,
    path,
    short,
    width,
)

_KEY_TOP, _KEY_LINE = 36, 19


@dataclass(frozen=True)
class Style:
    colour: str
    marker: Any = "o"
    """As matplotlib spells it."""
    hollow: bool = False
    dashes: str | None = None

    def mark(self, at: Point, size: float = 8) -> str:
        paint = {"fill": "white" if self.hollow else self.colour, "stroke": self.colour}
        if self.marker == "o":
            return element("circle", cx=at[0], cy=at[1], r=size / 2, **paint)
        place = f"translate({at[0]:.1f} {at[1]:.1f})"
        return element("path", d=_outline(self.marker, size), transform=place, **paint)

    def join(self, points: Sequence[Point]) -> str:
        return line(points, self.colour, stroke_width=1.5, stroke_dasharray=self.dashes)

    def bar(self, start: Point, end: Point) -> str:
        return line([start, end], self.colour, stroke_opacity=0.4)


@dataclass(frozen=True)
class Keyed:
    """A line of a key."""

    label: str
    style: Style
    methods: Sequence[str]
    shown: bool


def key(lines: Sequence[Keyed]) -> Panel:
    """Hidden lines take no room. The page closes up the lines again when the choice changes."""
    parts, place = [], 0
    for one in lines:
        sample = one.style.join([(8, 0), (34, 0)]), one.style.mark((21, 0))
        words, down = (
            fitted(short(one.label), 40, 0),
            f"translate(0 {_KEY_TOP + _KEY_LINE * place})",
        )
        parts.append(of_methods(one.methods, *sample, words, shown=one.shown, transform=down))
        place += one.shown
    longest = max(width(short(one.label)) for one in lines)
    stack = element("g", "".join(parts), data_key_top=_KEY_TOP, data_key_line=_KEY_LINE)
    return Panel(52 + longest, _KEY_TOP + _KEY_LINE * place, "Key to the methods", [stack])


@cache
def _outline(marker: Any, size: float) -> str:
    style = MarkerStyle(marker)
    size *= {"s": 0.9, "D": 0.9, "*": 1.4}.get(marker, 1.3 if isinstance(marker, tuple) else 1.1)
    shape = style.get_path().transformed(style.get_transform() + Affine2D().scale(size, -size))
    return "".join(path(np.asarray(part).tolist()) for part in shape.to_polygons(closed_only=False))
