import json
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
HEADER = """import os, torch
from cwbench.api import Method, Readout
class Mine(Method):
    name = 'mine'
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["add-a-method.md", "add-a-metric.md"])
def test_the_how_to_works_as_written(page, cli, tmp_path):
    for source in blocks(page, "python"):
        (tmp_path / source.split()[1]).write_text(source)
    commands = [line for block in blocks(page, "sh") for line in block.splitlines()]
    assert len(commands) >= 2
    for command in commands:
        done = cli(command.removeprefix("cwbench ").replace(" --task shapes", ""))
        assert done.code == 0, done.err


def test_a_method_of_a_built_in_name_gets_its_own_row(cli, tmp_path):
    (tmp_path / "mine.py").write_text(blocks("add-a-method.md", "python")[0])
    cli("run --method mean-difference,./mine.py:MeanDifference")
    theirs, mine = json.loads(cli("leaderboard --format json").out)
    assert theirs["purity_auc"] == pytest.approx(mine["purity_auc"])


def test_entry_points_load_and_a_broken_one_breaks_no_other(cli, tmp_path, monkeypatch):
    site = tmp_path / "site"
    (site / "extra-1.0.dist-info").mkdir(parents=True)
    (site / "extra-1.0.dist-info/METADATA").write_text("Name: extra\nVersion: 1.0\n")
    (site / "extra-1.0.dist-info/entry_points.txt").write_text(
        "[cwbench.methods]\nbroken = extra_broken:Nothing\ninstalled = extra_fine:MeanDifference\n"
    )
    (site / "extra_broken.py").write_text("import a_package_that_is_absent")
    source = blocks("add-a-method.md", "python")[0]
    (site / "extra_fine.py").write_text(source.replace("mean-difference", "installed"))
    monkeypatch.syspath_prepend(site)
    listed = cli("list methods")
    assert "installed" in listed.out and "a_package_that_is_absent" in listed.err
    assert (
        json.loads(cli("run --method installed --json").out)["origin"]
        == "extra_fine:MeanDifference"
    )
    assert cli("run --method broken").code == 2


def test_a_crash_stops_no_other_method(cli, tmp_path):
    (tmp_path / "mine.py").write_text(HEADER + "    def fit(self, train): return 1 / 0")
    done = cli("run --method ./mine.py:Mine,random --json")
    assert done.code == 1
    assert "ZeroDivisionError" in done.err
    assert json.loads(done.out)["method"] == "random"


@pytest.mark.parametrize(
    ("result", "says"),
    [
        ("torch.ones(5, 64)", "Return Readout(directions)"),
        ("Readout(torch.ones(64, 5))", "(k, d) = (5, 64)"),
        ("Readout(torch.ones(5, 64) / 0)", "not all finite"),
        ("Readout(torch.zeros(5, 64))", "never varies"),
        ("Readout(lambda x: x)", "Give a tensor (n, k)"),
        ("Readout(lambda x: (x - x.mean(0))[:, :5])", "rest of its batch"),
        ("Readout(torch.tensor([list(os.urandom(64)) for _ in train.concepts]))", "same seed"),
        ("Readout(torch.eye(5, 64), write=torch.ones(5, 63))", "write vectors have shape (5, 63)"),
        ("Readout(torch.eye(5, 64), write=torch.eye(64)[5:10])", "does not move its own score"),
        ("Readout(lambda x: x[:, :5], write=torch.eye(64)[5:10])", "does not move its own score"),
        ("type('Lazy', (Readout,), {'edit': lambda s, m, *_: m})(torch.eye(5, 64))", "not move"),
        ("Readout(torch.eye(5, 64), space=torch.eye(9))", "matrix (e, d) with d = 64"),
        ("Readout(torch.eye(5, 64), space=lambda x: x.mean((2, 3)))", "(n, e, h, w)"),
        ("train.z", "mine.py:5"),
    ],
)
def test_check_says_what_to_fix(result, says, cli, tmp_path):
    (tmp_path / "mine.py").write_text(f"{HEADER}    def fit(self, train): return {result}")
    done = cli("check ./mine.py:Mine")
    assert done.code == 2
    assert says in done.err
