"""How much the classes rely on the concepts, drawn from the metrics that measure it."""

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import LogLocator

from cwbench.leaderboard.grouping import Board
from cwbench.report.curves import (
    INTERVALS,
    LEGEND_INCHES,
    Series,
    add_legend,
    draw,
    estimate,
    fields,
)
from cwbench.report.exhibit import Absent, Exhibit, Exhibits, grid, short
from cwbench.report.matrices import FIRST_SEED, Detailed, detailed, heat_map
from cwbench.report.palette import Palette
from cwbench.support.files import slug

_MOST_CLASSES = 14
_SIGNIFICANT = 0.05
_PLAIN = "{x:.3g}"  # A logarithmic axis would write its ticks as formulas.
_ACCOUNTS = {
    "tcav_score": "The share of a class's images whose logit rises along the concept's vector: "
    "0.5 means no lean either way.",
    "weight": "The class's gradient, at unit length, as a non-negative sum of concept vectors. "
    "The residual is the length that they leave unexplained: near 1, they explain little.",
}


def unmeasured(board: Board) -> Exhibits:
    if names := [n for n in ("importance", "axis_importance") if n not in board.metrics]:
        names += ["attribution"] * ("attribution" not in board.metrics)
        reason = (
            f"Not measured. Repeat the runs with --metrics {','.join(names)}: "
            "the metrics that they have are kept."
        )
        yield Absent("Importance" if "importance" in names else "Importance of all axes", reason)


def overall(board: Board, palette: Palette) -> Exhibits:
    if not (concepts := board.concepts("importance")):
        return
    series = []
    for entry in board.entries:
        found = (estimate(entry, "importance", concept) for concept in concepts)
        if points := {at: point for at, point in enumerate(found) if point}:
            series.append(Series(entry.label, palette[entry], points))
    width = min(12, 2 + len(concepts) * max(0.5, 0.1 * len(series)))
    figure, (axes,) = grid(1, width, max(3.2, 0.2 * len(series) + 0.3), margin=LEGEND_INCHES)
    axes.axhline(1, color="0.4", linewidth=0.8)
    for band in range(1, len(concepts), 2):
        axes.axvspan(band - 0.5, band + 0.5, color="0.96", zorder=0)
    draw(axes, series, concepts, range(len(concepts)), join=False)
    values = [point.value for one in series for point in one.points.values()]
    if min(values) > 0 and max(values) > 3:
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=_PLAIN)
        axes.minorticks_off()
    axes.set_ylabel("importance")
    add_legend(figure, series)
    rows = [
        {"method": one.label, "concept": concepts[at]} | fields("importance", point)
        for one in series
        for at, point in one.points.items()
    ]
    caption = (
        "The paper's Equation 10: the class-balanced cross-entropy with the concept's axis "
        "permuted over the test set, over that without. At 1 the network does not use the axis; "
        f"the concept may still reach it by others. {INTERVALS[board.example.protocol]}"
    )
    yield Exhibit("importance", "Concept importance", caption, figure, rows)


def per_class(board: Board) -> Exhibits:
    found = [one for one in detailed(board, "importance", "per_class") if one.details["classes"]]
    if not found:
        return
    classes = found[0].details["classes"]
    matrices = [np.array(one.details["per_class"], float) for one in found]
    # Each method has an equal say in the choice, however large its values are.
    ranks = sum((-matrix.max(1)).argsort().argsort() for matrix in matrices)
    shown = np.sort(np.argsort(ranks, kind="stable")[:_MOST_CLASSES])
    names = [classes[row] for row in shown]
    width = 0.5 + 0.33 * min(matrices[0].shape[1], 24)
    figure, places = grid(len(found), max(width, 1.8), 1.2 + 0.2 * len(shown), margin=2.2)
    scale, rows = LogNorm(1, max(1.1, *(m[shown].max() for m in matrices)), clip=True), []
    for axes, one, matrix in zip(places, found, matrices, strict=True):
        concepts = one.record.setup.concepts
        image = heat_map(axes, matrix[shown], names, concepts, scale)
        axes.set_title(short(one.title))
        axes.tick_params(labelleft=axes.get_subplotspec().is_first_col())  # type: ignore[union-attr]
        rows += one.rows(
            [
                {"class": classes[i], "concept": concepts[j], "importance": value}
                for (i, j), value in np.ndenumerate(matrix)
            ]
        )
    ticks = np.geomspace(1, scale.vmax or 1, 5)
    bar = figure.colorbar(
        image, ax=places, label="importance", ticks=ticks, format=_PLAIN, aspect=40
    )
    bar.minorticks_off()
    caption = (
        "The paper's Figure 8: the same ratio, of the balanced binary cross-entropy of one class. "
        f"{FIRST_SEED}{_selection(len(shown), len(classes))}"
    )
    yield Exhibit("importance-per-class", "Concept importance per class", caption, figure, rows)


def all_axes(board: Board, palette: Palette) -> Exhibits:
    if not (found := detailed(board, "axis_importance", "axes")):
        return
    figure, places = grid(len(found), 2.7, 2.3)
    rows = []
    for axes, one in zip(places, found, strict=True):
        values, concepts = np.array(one.details["axes"], float), one.record.setup.concepts
        own = dict(zip(concepts, one.details["concepts"], strict=False))
        ordered = np.sort(values)[::-1]
        axes.plot(np.arange(1, len(values) + 1), ordered, color="0.5", linewidth=1)
        ranks = [1 + (values > value).sum() for value in own.values()]
        axes.plot(ranks, list(own.values()), **palette[one.entries[0]])[0].set(linestyle="")
        leading = sorted(own, key=own.__getitem__, reverse=True)[:5]
        lines = [f"top channel ({values.argmax()})  {values.max():.2f}"]
        lines += [f"{short(name)}  {own[name]:.2f}" for name in leading]
        text = axes.text(1, 1, "\n".join(lines), size=7.5, ha="right", va="top")
        text.set(transform=axes.transAxes, in_layout=False)
        axes.set(title=short(one.title), xlabel="rank among the channels")
        owner = {axis: name for name, own in one.details["named"].items() for axis in own}
        rows += one.rows(
            [{"axis": i, "concept": owner.get(i), "importance": v} for i, v in enumerate(values)]
            + [{"axis": None, "concept": name, "importance": v} for name, v in own.items()]
        )
    figure.supylabel("importance", fontsize="medium")
    caption = (
        "The paper's supplement F.5. Line: the importance of every channel, on "
        f"{found[0].details['images']} test images drawn evenly from the classes. Markers: the "
        f"concepts on the same images, at the rank that they would take. {FIRST_SEED}"
    )
    yield Exhibit("importance-of-all-axes", "Importance of all axes", caption, figure, rows)


def attribution(board: Board) -> Exhibits:
    for one in detailed(board, "attribution", "quantities"):
        yield _account(one)


def _account(one: Detailed) -> Exhibit:
    """The first quantity by class and concept, beside those that have one number for a class."""
    classes, concepts = one.details["classes"], one.record.setup.concepts
    tables = {name: np.array(table, float) for name, table in one.details["quantities"].items()}
    first, *rest = tables
    beside = [name for name in rest if name != "p_value" and tables[name].shape[1] == 1]
    matrix = np.hstack([tables[name] for name in (first, *beside)])
    by_concept = tables[first].shape[1] == len(concepts)
    columns = [*(concepts if by_concept else [first]), *beside]
    marks = np.zeros(matrix.shape, bool)
    caption = _ACCOUNTS.get(first, f"The method's own {first}.")
    if "p_value" in tables:
        marks[:, : tables["p_value"].shape[1]] = tables["p_value"] <= _SIGNIFICANT
        caption += f" Starred: p ≤ {_SIGNIFICANT}, not corrected for the number of tests."
    lean = abs(tables[first] - 0.5 * (first == "tcav_score")).max(1)
    shown = np.sort(np.lexsort((-lean, -marks.sum(1)))[: 3 * _MOST_CLASSES])
    figure, (axes,) = grid(1, 2.8 + 0.45 * min(len(columns), 24), 1.2 + 0.19 * len(shown))
    scale = Normalize(min(0, matrix.min()), max(1, matrix.max()))
    colours = "RdBu" if first == "tcav_score" else "Blues"
    names = [classes[row] for row in shown]
    image = heat_map(axes, matrix[shown], names, columns, scale, colours, marks[shown])
    figure.colorbar(image, label=short(first), aspect=40)
    rows = one.rows(
        [
            {
                "class": classes[i],
                "concept": None
                if name in beside or table.shape[1] < len(concepts)
                else concepts[j],
                "quantity": name,
                "value": value,
            }
            for name, table in tables.items()
            for (i, j), value in np.ndenumerate(table)
        ]
    )
    caption += f" Seed {one.record.seed}.{_selection(len(shown), len(classes))}"
    name = f"attribution-{slug(one.record.method)}-{one.entries[0].key[:6]}"
    return Exhibit(name, f"Attribution by {one.title}", caption, figure, rows)


def _selection(shown: int, classes: int) -> str:
    if shown == classes:
        return ""
    return f" The {shown} of {classes} classes that rely most on a concept; the CSV has all."
