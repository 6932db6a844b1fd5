"""Tables in Markdown. Every name is escaped, so it stays text."""

import re
from collections.abc import Sequence

from cwbench.leaderboard import wording
from cwbench.leaderboard.headings import printable
from cwbench.leaderboard.tables import Cell, Table

_SIGNS = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;"} | {sign: f"\\{sign}" for sign in "\\`*[]|~$#"}
)


def render(tables: Sequence[Table]) -> str:
    blocks = []
    for table in tables:
        blocks += [
            f"### {_escaped(table.heading)}",
            "\n".join(f"| {' | '.join(line)} |" for line in _lines(table)),
            _escaped(" ".join(wording.legend(table) + wording.notes(table))),
        ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _lines(table: Table) -> list[list[str]]:
    observed = wording.has_facts(table)
    titles = ["observed"] * observed + list(map(wording.title, table.columns))
    lines = [
        ["rank", "method", "seeds", *map(_escaped, titles)],
        ["---:", ":---", "---:", *[":---"] * len(titles)],
    ]
    for row in table.rows:
        start = [wording.rank(row), _escaped(row.entry.label), wording.seeds(row)]
        lines.append([*start, *[wording.facts(row.entry)] * observed, *map(_cell, row.cells)])
    return lines


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return "-"
    value, span = wording.numbers(cell.estimate)[0], wording.span(cell.estimate)
    value = rf"**{value}**\*" if cell.best else value
    return f"{value} ({span})" if span else value


def _escaped(text: str) -> str:
    # An underscore within a word is never emphasis.
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", printable(text).translate(_SIGNS))
