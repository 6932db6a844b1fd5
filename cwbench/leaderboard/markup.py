"""Tables in Markdown and LaTeX. Every name is escaped, so it stays text."""

import re
from collections.abc import Callable, Sequence

from cwbench.leaderboard import wording
from cwbench.leaderboard.headings import printable
from cwbench.leaderboard.tables import Cell, Table

_MARKDOWN = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;"} | {sign: f"\\{sign}" for sign in "\\`*[]|~$#"}
)
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "]": "{]}",
        "–": "--",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
    }
)


def markdown(tables: Sequence[Table]) -> str:
    blocks = []
    for table in tables:
        header, *rows = _lines(table, _markdown_text, "**{}**")
        rule = ["---:", ":---", "---:", *[":---"] * len(table.columns)]
        blocks += [
            f"### {_markdown_text(table.heading)}",
            "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows)),
            _markdown_text(" ".join(wording.legend(table) + table.notes)),
        ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex(tables: Sequence[Table]) -> str:
    lines = [r"% Needs \usepackage{booktabs}."]
    for table in tables:
        header, *rows = (
            " & ".join(line) + r" \\" for line in _lines(table, _latex_text, r"\textbf{{{}}}")
        )
        caption = " ".join([f"{table.heading}.", *wording.legend(table), *table.notes])
        lines += [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{_latex_text(caption)}}}",
            rf"\begin{{tabular}}{{rlr{'l' * len(table.columns)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def _markdown_text(text: str) -> str:
    # An underscore within a word is never emphasis.
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", printable(text).translate(_MARKDOWN))


def _latex_text(text: str) -> str:
    return printable(text).translate(_LATEX)


def _lines(table: Table, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """The header and the rows, escaped."""

    def text(cell: Cell | None) -> str:
        if cell is None:
            return "-"
        value, span = escape(wording.value(cell)), escape(wording.span(cell.estimate))
        if cell.best:
            value = bold.format(escape(wording.number(cell.estimate.value))) + escape("*")
        return f"{value} ({span})" if span else value

    names = [
        f"{column.name} {wording.ARROWS[column.direction]}".strip() for column in table.columns
    ]
    return [list(map(escape, ["rank", "method", "seeds", *names]))] + [
        [
            *map(escape, (wording.rank(row, table), row.entry.label, wording.seeds(row))),
            *map(text, row.cells),
        ]
        for row in table.rows
    ]
