"""Figures that hold photographs, which matplotlib draws."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import matplotlib.style
from matplotlib.figure import Figure

from cwbench.support.files import atomic

_DPI = 150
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
class Photographs:
    figure: Figure

    @property
    def size(self) -> tuple[int, int]:
        """On a page, in CSS pixels."""
        width, height = self.figure.get_size_inches()
        return round(96 * width), round(96 * height)

    def save(self, file: Path) -> None:
        kind = file.suffix[1:].lower()
        with atomic(file) as scratch:
            undated = {"CreationDate": None} if kind == "pdf" else None
            self.figure.savefig(scratch, format=kind, dpi=_DPI, metadata=undated)
        self.figure.set_layout_engine(None)  # The layout is half the cost, and stays the same.


@contextmanager
def styled() -> Iterator[None]:
    """Both draw and save within this: matplotlib makes its tick labels late."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield
