"""Remakes the tables and the picture that come from the published records: `make results`.

In a page, `<!-- cwbench ARGUMENTS -->` starts a block of that command's Markdown. With ` | PATTERN`
after the arguments, it keeps the tables whose headings match. `overall` stands for the report's
overall table, and `compare A B` for one table of that difference in repair, wherever both ran.
"""

import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from cwbench.cli import app
from cwbench.leaderboard import comparison, grouping, markdown, sources, wording
from cwbench.records import Record
from cwbench.report import few_labels, kinds
from cwbench.report.overview import overview
from cwbench.report.palette import Palette
from cwbench.report.views import views

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
PAGE = RESULTS / "README.md"
PICTURE = RESULTS / f"{few_labels.NAME}.svg"
_BLOCK = re.compile(r"(<!-- cwbench (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def refreshed(page: str) -> str:
    return _BLOCK.sub(lambda block: block[1] + _output(block[2]) + block[3], page)


def _output(line: str) -> str:
    if line == "overall":
        boards = _boards()
        return markdown.render([overview(views(boards, Palette(boards))).as_table()])
    if line.startswith("compare "):
        return _differences(*shlex.split(line)[1:])
    command, _, pattern = line.partition(" | ")
    tables = re.split("\n(?=### )", _printed(command))
    if not (kept := [each for each in tables if re.search(pattern, each.partition("\n")[0])]):
        raise ValueError(f"cwbench {line}: no heading matches.")
    return "\n".join(kept)


def _differences(a: str, b: str) -> str:
    records = [r for r in sources.select(_records(), methods=f"{a},{b}") if "repair" in r.metrics]
    sides = (comparison.find(name, lambda: records) for name in (a, b))
    rows = [
        ["images", "network", "labels", "runs", "plain", a, b, "difference", "verdict", "ceiling"]
    ]
    rows.append([":---"] * len(rows[0]))
    for found in comparison.compare(*sides):
        (board,) = found.boards
        setup, means = board.example.setup, {e.label: e.sample("repair") for e in board.entries}
        levels = (board.plain, means[a].mean, means[b].mean, kinds.ceiling(board))
        *values, ceiling = ("" if level is None else f"{level:.3f}" for level in levels)
        difference = "{} ({} to {})".format(*wording.numbers(found.overall.estimate, sign="+"))
        where = [setup.data, setup.backbone, str(setup.labels or "all"), str(len(means[a].runs))]
        rows.append([*where, *values, difference, found.overall.verdict, ceiling])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _printed(line: str) -> str:
    arguments = [*shlex.split(line), "--format", "markdown", "--results", str(RESULTS)]
    done = CliRunner().invoke(app, arguments, env={"COLUMNS": "80"}, catch_exceptions=False)
    if done.exit_code:
        raise ValueError(f"cwbench {line}: {done.output}")
    return "\n".join(map(str.rstrip, done.stdout.splitlines())) + "\n"


def draw(path: Path) -> None:
    boards = _boards()
    few_labels.figure(few_labels.studies(boards), Palette(boards)).picture.save(path)


def _boards() -> list[grouping.Board]:
    return grouping.group(_records())


def _records() -> list[Record]:
    return [run for run in sources.load(RESULTS) if not run.changed_settings]


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text("utf-8")), "utf-8")
    draw(PICTURE)
