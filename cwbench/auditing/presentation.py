"""An audit in words, and as a figure."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Column, Table

from cwbench.auditing import table as verdicts
from cwbench.support.console import inert

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SENTENCES = {
    verdicts.RAISES: "{concept} raises the logit of {class}, by {size}.",
    verdicts.LOWERS: "{concept} lowers the logit of {class}, by {size}.",
    verdicts.SENSITIVE: (
        "Adding {concept} would {move} the logit of {class}, but there is no clear sign that it "
        "does so in these images."
    ),
    verdicts.NO_EVIDENCE: "{concept} can be read, but there is no evidence that {class} uses it.",
    verdicts.UNREADABLE: "{concept} cannot be read here, so nothing follows for {class}.",
    verdicts.TIED: (
        "{concept} hardly varies within a class, so it cannot be told from the class. "
        "--method leace takes the two together."
    ),
}
_LEGEND = (
    "TCAV: the share of the class's images whose logit rises towards the concept. p: against "
    "shuffled labels; the verdicts use the adjusted one, corrected for all {rows} rows (Holm). "
    "Effect: the logit with the concept less without it, by {method}, with a 95% interval. "
    "AUC: how well the concept is read in held-out examples."
)


def sentences(rows: pd.DataFrame) -> Iterator[str]:
    for row in rows.to_dict("records"):
        words = {str(key): value for key, value in row.items()}
        words["move"] = "raise" if row["tcav_score"] > 0.5 else "lower"
        yield _SENTENCES[row["verdict"]].format(size=f"{abs(row['effect']):.2f}", **words)


def print_audit(table: pd.DataFrame) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for (layer, name), rows in table.groupby(["layer", "class"], sort=False):
        images, recognised = rows["images"].iloc[0], rows["recognised"].iloc[0]
        heading = (
            f"{name} at {layer}: {images} images, of which the model recognises {recognised:.0%}"
        )
        console.print(inert(heading), style="bold")
        numbers = ("TCAV", "p", "adjusted", "effect", "95% interval", "AUC")
        grid = Table(
            Column("concept", overflow="fold"),
            *(Column(header, justify="right", no_wrap=True) for header in numbers),
            box=box.SIMPLE_HEAD,
            show_edge=False,
            padding=(0, 0, 0, 1),
        )
        for row in rows.itertuples():
            grid.add_row(
                inert(str(row.concept)),
                f"{row.tcav_score:.2f}",
                f"{row.p_value:.2g}",
                f"{row.p_adjusted:.2g}",
                f"{row.effect:+.2f}",
                f"{row.effect_low:+.2f} to {row.effect_high:+.2f}",
                f"{row.auc:.2f}",
            )
        console.print(grid)
        console.print("", *map(inert, sentences(rows)), "", sep="\n", soft_wrap=True)
    console.print(
        inert(_LEGEND.format(rows=len(table), method=table["method"].iloc[0])), style="dim"
    )


def plot_audit(table: pd.DataFrame) -> "Figure":
    """The TCAV scores and the effects in a table from `cwbench.audit`, a colour for each layer."""
    from matplotlib.figure import Figure

    pairs = list(dict.fromkeys(zip(table["class"], table["concept"], strict=True)))
    layers = list(table.groupby("layer", sort=False))
    height = min(1.6 + len(pairs) * (0.2 + 0.1 * len(layers)), 200)
    figure = Figure((8, height), layout="constrained")
    scores, effects = figure.subplots(1, 2, sharey=True)
    lines = []
    for number, (_, rows) in enumerate(layers):
        offset, colour = 0.6 * ((number + 0.5) / len(layers) - 0.5), f"C{number}"
        y = [
            pairs.index(pair) + offset for pair in zip(rows["class"], rows["concept"], strict=True)
        ]
        fills = [colour if p <= verdicts.ERROR_RATE else "white" for p in rows["p_adjusted"]]
        lines.append(effects.hlines(y, rows["effect_low"], rows["effect_high"], colour))
        for axes, column in ((scores, "tcav_score"), (effects, "effect")):
            axes.scatter(rows[column], y, facecolors=fills, edgecolors=colour, zorder=3)
    scores.set_yticks(range(len(pairs)), [inert(f"{a}: {b}") for a, b in pairs], parse_math=False)
    scores.set(xlim=(-0.05, 1.05), ylim=(len(pairs) - 0.5, -0.5), xlabel="TCAV score")
    effects.set_xlabel("Effect on the logit, with its 95% interval")
    for axes, middle in ((scores, 0.5), (effects, 0)):
        axes.axvline(middle, color="0.7", linewidth=1)
    names, title = [f" {layer}" for layer, _ in layers], "Filled: adjusted p ≤ 0.05"
    figure.legend(lines, names, loc="outside upper center", ncols=4, frameon=False, title=title)
    return figure
