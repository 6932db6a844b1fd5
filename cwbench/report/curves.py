"""Purity and accuracy with their intervals: against each other, by layer and by concept count."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cwbench.leaderboard.flat import Flat
from cwbench.leaderboard.grouping import Board, Entry, partition
from cwbench.leaderboard.headings import labels, layer_name
from cwbench.records.statistics import Estimate, over_seeds
from cwbench.report.exhibit import SLANTED, Exhibit, Exhibits, grid, legend, short
from cwbench.report.palette import SHARED, Palette, Style

PURITY = "purity_auc"
INTERVALS = {
    "fair": "Bars: 95% intervals over photographs and seeds.",
    "frozen": "Bars: 95% intervals over photographs and seeds.",
    "paper": "Bars: one standard deviation over five parts of the test set.",
}
_MOST_CONCEPTS = 23
LEGEND_INCHES = 2.0


@dataclass(frozen=True)
class Series:
    """One method's estimates, by the index of a board or a concept."""

    label: str
    style: Style
    points: dict[int, Estimate]


def estimate(entry: Entry, metric: str, concept: str | None = None) -> Estimate | None:
    sample = entry.sample(metric, concept)
    return over_seeds(sample, entry.newest.rules) if sample else None


def fields(name: str, found: Estimate) -> Flat:
    return {name: found.value, f"{name}_low": found.low, f"{name}_high": found.high}


def purity_against_accuracy(board: Board, palette: Palette) -> Exhibits:
    accuracy = _accuracy([board])
    points = [
        (entry, x, y)
        for entry in board.entries
        if (x := estimate(entry, accuracy)) and (y := estimate(entry, PURITY))
    ]
    if not points:
        return
    figure, (axes,) = grid(1, 4.6, _height(len(points), 3.4), margin=LEGEND_INCHES)
    for entry, x, y in points:
        style = palette[entry]
        axes.hlines(y.value, *_ends(x), style["color"], linewidth=0.8, alpha=0.5)
        axes.vlines(x.value, *_ends(y), style["color"], linewidth=0.8, alpha=0.5)
        axes.plot(x.value, y.value, **style)
    axes.set(xlabel=f"accuracy ({accuracy})", ylabel="purity (AUC)")
    axes.grid()
    points.sort(key=lambda point: -point[2].value)
    add_legend(figure, [Series(entry.label, palette[entry], {}) for entry, *_ in points])
    rows = [{"method": e.label} | fields(accuracy, x) | fields(PURITY, y) for e, x, y in points]
    caption = (
        "Up and to the right is better. Methods that leave it frozen share a network's accuracy."
    )
    caption += f" {INTERVALS[board.example.protocol]}"
    yield Exhibit("purity-against-accuracy", "Purity against accuracy", caption, figure, rows)


def purity_by_layer(family: Sequence[Board], palette: Palette) -> Exhibits:
    if not (overall := _series(family, palette, PURITY)):
        return
    concepts = sorted({name for board in family for name in board.concepts(PURITY)})
    panels: list[tuple[str, str | None, list[Series]]] = [("mean of the concepts", None, overall)]
    panels += [(name, name, _series(family, palette, PURITY, name)) for name in concepts]
    layers, shown = [layer_name(board.example) for board in family], panels[: 1 + _MOST_CONCEPTS]
    figure, places = grid(len(shown), 2.9, 2.5, margin=LEGEND_INCHES)
    figure.set_figheight(_height(len(overall), figure.get_figheight()))
    for axes, (title, _, series) in zip(places, shown, strict=True):
        draw(axes, series, layers, range(len(layers)))
        axes.set(title=short(title), xlabel="layer")
        axes.sharey(places[0])
    places[0].autoscale(axis="y")
    figure.supylabel("purity (AUC)", fontsize="medium")
    add_legend(figure, overall)
    rows = [
        {"method": one.label, "concept": concept, "layer": layers[at]} | fields(PURITY, point)
        for _, concept, series in panels
        for one in series
        for at, point in one.points.items()
    ]
    caption = f"The paper's Figure 6. Chance is 0.5. {INTERVALS[family[0].example.protocol]}"
    if len(shown) < len(panels):
        caption += f" The first {_MOST_CONCEPTS} concepts are drawn; the CSV has all."
    yield Exhibit("purity-by-layer", "Purity by layer", caption, figure, rows)


def accuracy_by_layer(family: Sequence[Board], palette: Palette) -> Exhibits:
    layers = [layer_name(board.example) for board in family]
    return _accuracy_by("layer", family, palette, layers, range(len(layers)))


def accuracy_by_concept_count(family: Sequence[Board], palette: Palette) -> Exhibits:
    sizes = [len(board.example.setup.concepts) for board in family]
    counts = sorted(set(sizes))
    places = [counts.index(size) for size in sizes]
    return _accuracy_by("number of concepts", family, palette, list(map(str, counts)), places)


def _accuracy_by(
    what: str, family: Sequence[Board], palette: Palette, ticks: list[str], places: Sequence[int]
) -> Exhibits:
    accuracy = _accuracy(family)
    if not (series := _series(family, palette, accuracy)):
        return
    # Methods that read one network share a line, though some were not run at every point.
    longest = sorted(series, key=lambda one: -len(one.points))
    alike = partition(
        longest,
        lambda one: next(s.label for s in longest if one.points.items() <= s.points.items()),
    )
    merged = [_together(same, grey=same is max(alike, key=len)) for same in alike]
    figure, (axes,) = grid(1, 4.6, _height(len(merged), 3.2), margin=LEGEND_INCHES)
    draw(axes, merged, ticks, places)
    axes.set(xlabel=what, ylabel=f"accuracy ({accuracy})")
    add_legend(figure, merged)
    rows = [
        {"method": one.label, what: ticks[places[at]]}
        | {"concepts": ",".join(family[at].example.setup.concepts)}
        | fields(accuracy, point)
        for one in series
        for at, point in one.points.items()
    ]
    caption = f"The paper's supplement B. {INTERVALS[family[0].example.protocol]}"
    for same in alike:
        if len(same) > 1:
            caption += f" One line stands for {', '.join(one.label for one in same)}."
    name = f"accuracy-by-{what.replace(' ', '-')}"
    yield Exhibit(name, f"Accuracy by {what}", caption, figure, rows)


def draw(
    axes: Axes, series: Sequence[Series], ticks: list[str], places: Sequence[int], join: bool = True
) -> None:
    """Point i goes at the tick `places[i]`. A line joins the means at the ticks."""
    step = min(0.12, (0.4 if join else 0.8) / max(len(series), 1))
    for number, one in enumerate(series):
        shift, colour = step * (number - (len(series) - 1) / 2), one.style["color"]
        x = np.array([places[at] for at in one.points]) + shift
        y = np.array([point.value for point in one.points.values()])
        low, high = np.array([_ends(point) for point in one.points.values()]).T
        axes.vlines(x, low, high, colour, linewidth=0.8, alpha=0.6)
        if join:
            means = [y[x == place].mean() for place in np.unique(x)]
            axes.plot(np.unique(x), means, **one.style)[0].set(marker="", linewidth=1.1)
        size = 0.8 * one.style["markersize"]
        axes.plot(x, y, **one.style)[0].set(linestyle="", markersize=size)
    slant = {} if sum(map(len, ticks)) <= 32 else SLANTED
    axes.set_xticks(range(len(ticks)), list(map(short, ticks)), **slant)
    axes.set_xlim(-0.5, len(ticks) - 0.5)
    axes.grid(axis="y")


def add_legend(figure: Figure, series: Sequence[Series]) -> None:
    handles = [Line2D([], [], linewidth=1.1, **one.style) for one in series]
    legend(figure, handles, [one.label for one in series])


def _series(
    family: Sequence[Board], palette: Palette, metric: str, concept: str | None = None
) -> list[Series]:
    placed = [(at, entry) for at, board in enumerate(family) for entry in board.entries]
    methods = partition(placed, lambda pair: pair[1].key)
    names = labels([pairs[0][1].newest for pairs in methods])
    series = [
        Series(
            name,
            palette[pairs[0][1]],
            {at: found for at, entry in pairs if (found := estimate(entry, metric, concept))},
        )
        for name, pairs in zip(names, methods, strict=True)
    ]
    return sorted((one for one in series if one.points), key=lambda one: one.label)


def _together(same: Sequence[Series], grey: bool) -> Series:
    first, *others = same
    if not others:
        return first
    label = f"{first.label} and {len(others)} more"
    return Series(label, SHARED if grey else first.style, first.points)


def _accuracy(boards: Sequence[Board]) -> str:
    return "top1" if any("top1" in board.metrics for board in boards) else "balanced_accuracy"


def _ends(found: Estimate) -> tuple[float, float]:
    if found.low is None or found.high is None:
        return found.value, found.value
    return found.low, found.high


def _height(legend_lines: int, least: float) -> float:
    return max(least, 0.2 * legend_lines + 0.3)
