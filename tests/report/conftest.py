from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from cwbench.cli import app
from cwbench.records import record_path

SMALL = {"task.images": 1500, "task.pretraining": 200, "train.steps": 20}
CONCEPTS = ["square", "cross", "ring", "triangle"]
MINE = """
import pathlib, torch
from cwbench.api import Method, Readout

pathlib.Path(__file__).with_suffix(".ran").touch()

class Mine(Method):
    name = "mine"

    def fit(self, train):
        print("chatter")
        return Readout(torch.stack([train.x[y].mean(0) - train.x[~y].mean(0) for y in train.y.T]))
"""


@pytest.fixture(scope="session")
def cli():
    def invoke(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return invoke


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Real runs on `shapes`, by method and layer."""
    from cwbench.runner.execution import execute
    from cwbench.runner.planning import plan
    from cwbench.runner.request import Request

    folder = tmp_path_factory.mktemp("runs")
    (folder / "mine.py").write_text(MINE)
    results, mine, records = folder / "results", f"{folder}/mine.py:Mine", {}
    for layer, methods, metrics in (
        (6, ["cw"], ["axis_importance"]),
        (6, ["mean-difference", mine], []),
        (6, ["cw-plus", "cbm"], ["importance"]),
        (4, ["cw"], []),
    ):
        request = Request(
            task="shapes",
            methods=methods,
            layer=layer,
            concepts=CONCEPTS,
            settings=SMALL | ({"alignments": 5} if "cw" in methods else {}),
            metrics=metrics,
            results=results,
            device="cpu",
        )
        for outcome in execute(plan(request)):
            assert outcome.error is None
            records[outcome.name, layer] = outcome.record

    def path(record, suffix=".json"):
        return record_path(results, record.task, record.method, record.run_id).with_suffix(suffix)

    return SimpleNamespace(folder=folder, results=results, records=records, path=path, mine=mine)
