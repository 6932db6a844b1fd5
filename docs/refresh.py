"""Remakes the tables and the picture that come from the published records: `make results`.

In a page, `<!-- cwbench ARGUMENTS -->` starts a block of that command's output. With ` | first`
after the arguments, the block keeps only the first Markdown table.
"""

import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from cwbench.cli import app
from cwbench.leaderboard import grouping, sources
from cwbench.report import curves
from cwbench.report.exhibit import Exhibit
from cwbench.report.palette import Palette

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
PAGES = (ROOT / "README.md", RESULTS / "README.md")
DRAWN = ("cw", "tcav", "ibd", "best-filter", "cw-plus", "probe")
"""The paper's four and the best of each family: all twelve would hide each other."""
_FIRST = " | first"
_BLOCK = re.compile(r"(<!-- cwbench (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def refreshed(page: str) -> str:
    return _BLOCK.sub(lambda block: block[1] + _output(block[2]) + block[3], page)


def _output(line: str) -> str:
    if line.endswith(_FIRST):
        return _output(line.removesuffix(_FIRST)).partition("\n### ")[0]
    arguments = [*shlex.split(line), "--results", str(RESULTS)]
    done = CliRunner().invoke(app, arguments, env={"COLUMNS": "80"}, catch_exceptions=False)
    if done.exit_code:
        raise ValueError(f"cwbench {line}: {done.output}")
    text = "\n".join(map(str.rstrip, done.stdout.splitlines())) + "\n"
    return text if "markdown" in arguments else f"```\n{text}```\n"


def draw() -> None:
    records = sources.load(RESULTS)
    palette = Palette(grouping.group(records))
    drawn = grouping.group([r for r in records if r.method in DRAWN and not r.changed_settings])
    _, layers = max(grouping.across(drawn, "layer"), key=lambda family: len(family[1]))
    for exhibit in curves.purity_by_layer(layers, palette):
        assert isinstance(exhibit, Exhibit)
        exhibit.picture.save(RESULTS / f"{exhibit.name}.png")


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text("utf-8")), "utf-8")
    draw()
