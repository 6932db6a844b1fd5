"""A figure with its numbers, and the style that all figures share."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cwbench.leaderboard.flat import Flat, to_csv
from cwbench.leaderboard.headings import printable
from cwbench.support.files import atomic

SLANTED: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
"""For tick labels that would collide."""
_DPI = 150
_LONGEST_NAME = 36
_STYLE = {
    "text.parse_math": False,  # A name such as $x$ stays text.
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "0.92",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "image.interpolation": "nearest",
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
}


@dataclass(frozen=True)
class Exhibit:
    name: str
    """Of its files."""
    title: str
    caption: str
    figure: Figure
    rows: list[Flat]

    def save(self, folder: Path) -> None:
        for kind in ("png", "pdf"):
            save_figure(self.figure, folder / f"{self.name}.{kind}")
        write_text(folder / f"{self.name}.csv", to_csv(self.rows))


@dataclass(frozen=True)
class Absent:
    """Stands where an exhibit would, and says why it does not."""

    title: str
    reason: str


Exhibits = Iterator[Exhibit | Absent]


@contextmanager
def styled() -> Iterator[None]:
    """Both draw and save within this: matplotlib makes its tick labels late."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def grid(
    panels: int, width: float, height: float, columns: int = 4, margin: float = 0
) -> tuple[Figure, list[Axes]]:
    """Panels of so many inches in even rows, with a `margin` beside them for a legend."""
    rows = ceil(panels / columns)
    columns = ceil(panels / rows)
    figure = Figure((columns * width + margin, rows * height), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(panels)]


def legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    drawn = figure.legend(handles, ["x"] * len(labels), loc="outside right upper")
    # Set afterwards, since matplotlib would hide a label that begins with an underscore.
    for text, label in zip(drawn.get_texts(), labels, strict=True):
        text.set_text(short(label))


def short(name: str) -> str:
    """A name that fits a figure. Its CSV has the whole of it."""
    text, half = printable(name), _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}"


def save_figure(figure: Figure, path: Path) -> None:
    kind = path.suffix[1:].lower()
    with atomic(path) as scratch:
        undated = {"CreationDate": None} if kind == "pdf" else None
        figure.savefig(scratch, format=kind, dpi=_DPI, metadata=undated)
    figure.set_layout_engine(None)  # The layout is half the cost, and is the same next time.


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
