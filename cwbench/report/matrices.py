"""Heat maps of the matrices that metrics keep in their details."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.image import AxesImage

from cwbench.leaderboard.flat import Flat
from cwbench.leaderboard.grouping import Board, Entry, partition
from cwbench.records import Record
from cwbench.report.exhibit import SLANTED, Exhibit, Exhibits, grid, short
from cwbench.support.files import digest

_MOST_WRITTEN_COLUMNS = 10
FIRST_SEED = "Each is from its method's lowest seed."


@dataclass(frozen=True)
class Detailed:
    """One run's details of a metric, and the entries that have the very same."""

    entries: list[Entry]
    record: Record
    details: dict[str, Any]

    @property
    def title(self) -> str:
        first, *others = self.entries
        if not others:
            return first.label
        return f"{first.label} and {len(others)} more"

    def rows(self, cells: Sequence[Flat]) -> list[Flat]:
        who = {"method": "; ".join(e.label for e in self.entries), "seed": self.record.seed}
        return [who | cell for cell in cells]


def detailed(board: Board, metric: str, key: str, merge: bool = False) -> list[Detailed]:
    """Of each entry's lowest seed whose details have `key`. Matrices do not bear averaging."""
    found = []
    for entry in board.entries:
        runs = [
            r for r in entry.records if metric in r.metrics and key in r.metrics[metric].details
        ]
        if runs:
            record = min(reversed(runs), key=lambda run: run.seed)
            found.append(Detailed([entry], record, record.metrics[metric].details))
    if not merge:
        return found
    alike = partition(found, lambda one: digest(one.details[key], one.record.setup.concepts))
    return [
        Detailed([one.entries[0] for one in same], same[0].record, same[0].details)
        for same in alike
    ]


def heat_map(
    axes: Axes,
    matrix: np.ndarray,
    rows: Sequence[str] | None,
    columns: Sequence[str] | None,
    scale: Normalize,
    colours: str = "Blues",
    marks: np.ndarray | None = None,
) -> AxesImage:
    """With names, and if it is narrow with its numbers, starred where `marks` is true."""
    image = axes.imshow(matrix, colours, scale, aspect="auto")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    if rows is not None:
        axes.set_yticks(range(len(rows)), list(map(short, rows)))
    if columns is None:
        return image
    axes.set_xticks(range(len(columns)), list(map(short, columns)), **SLANTED)
    dark = np.asarray(image.to_rgba(matrix))[..., :3] @ (0.3, 0.6, 0.1) < 0.5
    for (i, j), value in np.ndenumerate(matrix):
        text = f"{value:.{2 if abs(value) < 10 else 0}f}" * (len(columns) <= _MOST_WRITTEN_COLUMNS)
        if text := text + "*" * bool(marks is not None and marks[i, j]):
            ink = "white" if dark[i, j] else "black"
            axes.text(j, i, text, ha="center", va="center", size=7, color=ink, in_layout=False)
    return image


def similarity(board: Board) -> Exhibits:
    if not (found := detailed(board, "similarity_ratio", "matrix", merge=True)):
        return
    matrices = [np.array(one.details["matrix"], float) for one in found]
    side = 1.5 + 0.27 * min(len(matrices[0]), 24)
    figure, places = grid(len(found), side, side, columns=3, margin=0.7)
    signed = min(matrix.min() for matrix in matrices) < 0
    scale, colours = (Normalize(-1, 1), "RdBu") if signed else (Normalize(0, 1), "Blues")
    rows = []
    for axes, one, matrix in zip(places, found, matrices, strict=True):
        names = one.record.setup.concepts
        image = heat_map(axes, matrix, names, names, scale, colours)
        axes.set_title(short(one.title))
        cells = np.ndenumerate(matrix)
        rows += one.rows([{"a": names[i], "b": names[j], "ratio": v} for (i, j), v in cells])
    figure.colorbar(image, ax=places, label="similarity ratio", shrink=0.8)
    caption = (
        "The paper's Figure 5: the mean cosine between two concepts' examples, over that within "
        f"each. Near 0, the concepts point in different directions. {FIRST_SEED}"
    )
    yield Exhibit("similarity", "Similarity between concepts", caption, figure, rows)


def correlation(board: Board) -> Exhibits:
    if not (found := detailed(board, "axis_correlation", "matrix", merge=True)):
        return
    figure, places = grid(len(found), 2.5, 2.5, margin=0.7)
    rows = []
    for axes, one in zip(places, found, strict=True):
        matrix = np.array(one.details["matrix"], float)
        image = heat_map(axes, matrix, None, None, Normalize(0, 1))
        axes.set(title=short(one.title), xlabel="axis", aspect="equal")
        cells = np.ndenumerate(matrix)
        rows += one.rows([{"a": i, "b": j, "correlation": v} for (i, j), v in cells if i < j])
    figure.colorbar(image, ax=places, label="absolute correlation", shrink=0.8)
    caption = (
        f"The paper's Figure 7, for the first {len(matrix)} axes that vary. The table's "
        f"axis_correlation is the mean over all of them. {FIRST_SEED}"
    )
    yield Exhibit("correlation", "Correlation between axes", caption, figure, rows)
