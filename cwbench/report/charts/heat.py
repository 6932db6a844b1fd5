"""Heat maps, and the bar that explains their colours."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Normalize
from PIL import Image

from cwbench.report.charts.svg import MUTED, Panel, element, fitted, short, text, turned, width

_MOST_WRITTEN_COLUMNS = 10
_UNNAMED_SIDE = 176
_BAR = 130


@dataclass(frozen=True)
class Colours:
    scale: Normalize
    name: str = "Blues"

    def of(self, values: np.ndarray) -> np.ndarray:
        """(..., 3) bytes."""
        return colormaps[self.name](self.scale(values), bytes=True)[..., :3]

    def bar(self, title: str) -> Panel:
        shares = np.linspace(1, 0, 64)[:, None]
        parts = [_image(colormaps[self.name](shares, bytes=True)[..., :3], 30, 28, 12, _BAR)]
        for share in (0, 0.5, 1):
            value = float(self.scale.inverse(share))
            parts.append(text(f"{value:.3g}", 47, 28 + _BAR * (1 - share), fill=MUTED))
        parts.append(turned(short(title), 16, 28 + _BAR / 2, -90, "middle"))
        return Panel(84, _BAR + 40, f"Colours of {title}", parts)


def heat_map(
    heading: str,
    matrix: np.ndarray,
    rows: Sequence[str],
    columns: Sequence[str],
    colours: Colours,
    marks: np.ndarray | None = None,
) -> Panel:
    """With names, and if it is narrow with its numbers, starred where `marks` is true."""
    if matrix.shape != (len(rows), len(columns)):
        raise ValueError(f"a matrix of {matrix.shape} has {len(rows)} × {len(columns)} names")
    rows, columns = list(map(short, rows)), list(map(short, columns))
    written = len(columns) <= _MOST_WRITTEN_COLUMNS
    across, down, top = 34 if written else 16, 20 if written else 16, 28
    left = 14 + max(*map(width, rows), 0.77 * width(columns[0]) - across / 2)
    right, bottom = left + across * len(columns), top + down * len(rows)
    pixels = colours.of(matrix)
    parts = [_heading(heading, right), _image(pixels, left, top, right - left, bottom - top)]
    parts += [fitted(name, left - 5, top + down * (i + 0.5), "end") for i, name in enumerate(rows)]
    fits = max(map(width, columns)) < across
    for j, name in enumerate(columns):
        x = left + across * (j + 0.5)
        parts.append(
            text(name, x, bottom + 9, "middle")
            if fits
            else turned(name, x + 3, bottom + 7, -40, "end")
        )
    dark, numbers = pixels @ (0.3, 0.6, 0.1) < 128, []
    for (i, j), value in np.ndenumerate(matrix):
        number = f"{value:z.{2 if abs(value) < 10 else 0}f}" * written
        if number := number + "*" * bool(marks is not None and marks[i, j]):
            at = left + across * (j + 0.5), top + down * (i + 0.5)
            numbers.append(text(number, *at, fill="white" if dark[i, j] else None))
    parts.append(element("g", "".join(numbers), font_size=10.5, text_anchor="middle"))
    size = max(right, _heading_width(heading)) + 8, bottom + 22 + 0.72 * max(map(width, columns))
    return Panel(*size, f"Heat map of {heading}", parts)


def unnamed_heat_map(heading: str, matrix: np.ndarray, colours: Colours) -> Panel:
    side = _UNNAMED_SIDE
    parts = [text(short(heading), 8, 14, font_weight="bold")]
    parts.append(_image(colours.of(matrix), 8, 28, side, side))
    size = max(side + 8, _heading_width(heading)) + 8, side + 38
    return Panel(*size, f"Heat map of {heading}", parts)


def _heading(heading: str, right: float) -> str:
    return text(short(heading), max(right, _heading_width(heading)), 14, "end", font_weight="bold")


def _heading_width(heading: str) -> float:
    return 8 + 1.25 * width(short(heading))


def _image(pixels: np.ndarray, x: float, y: float, wide: float, high: float) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    return element(
        "image",
        href=f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
        x=x,
        y=y,
        width=wide,
        height=high,
        preserveAspectRatio="none",
        image_rendering="optimizeSpeed",  # Sharp cells: for the converter, and then for browsers.
        style="image-rendering:pixelated",
    )
