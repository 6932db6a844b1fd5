from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from cwbench.cli.compare import compare
from cwbench.cli.leaderboard import leaderboard
from cwbench.records import PROTOCOLS, Record, pack, write_record
from cwbench.records.statistics import interval
from cwbench.support.files import digest


def standard(seed, size):
    values = np.random.default_rng(int(digest(seed), 16)).normal(size=size)
    return (values - values.mean()) / values.std(ddof=1)


def make_record(method, purity=0.9, seed=0, *, concepts=("bed", "boat"), layer=16, day=0, **fields):
    """Replicates share a deviation of 0.02 between methods, and differ by one of 0.002."""
    protocol = fields.setdefault("protocol", "fair")
    draws = 300 if protocol == "fair" else 5
    noise = 0.02 * standard(0, draws) + 0.002 * standard(method, draws)
    ranks = np.arange(len(concepts))
    per_concept = dict(zip(concepts, purity + 0.01 * (ranks - ranks.mean()), strict=True))

    def drawn(value):
        low, high = interval(value, value + noise, PROTOCOLS[protocol], True)
        return {"value": value, "low": low, "high": high, "replicates": pack(value + noise)}

    intrinsic = method.startswith("cw")
    metrics = {
        "purity_auc": drawn(purity)
        | {
            "direction": "higher",
            "per_concept": per_concept,
            "concept_replicates": {name: pack(v + noise) for name, v in per_concept.items()},
        },
        "similarity_ratio": {"value": (0.3 if intrinsic else 0.98) + seed / 997},
        "axis_correlation": {"value": (0.01 if intrinsic else 0.17) + seed / 997},
        "score_correlation": drawn(1.1 - purity) | {"direction": "lower"},
        "top1": drawn(0.58) | {"direction": "higher"},
        "top5": drawn(0.85) | {"direction": "higher"},
    } | fields.pop("metrics", {})
    setup = {
        "data": "sample",
        "backbone": "resnet18",
        "layer": f"block{layer}.bn1",
        "layer_number": layer,
        "concepts": concepts,
    } | fields.pop("setup", {})
    fields = {
        "schema_version": 1,
        "task": "places-coco",
        "method": method,
        "seed": seed,
        "metrics": {name: score for name, score in metrics.items() if score},
        "setup": setup,
        "finished": datetime(2026, 1, 1, tzinfo=UTC) + timedelta(day),
    } | fields
    return Record(run_id=digest(fields), **fields)


@pytest.fixture
def record():
    return make_record


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Write a record into ./results, in an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def save(*arguments, **fields):
        record = make_record(*arguments, **fields)
        write_record(record, tmp_path / "results")
        return record

    return save


@pytest.fixture
def cli():
    app = typer.Typer()
    app.command()(leaderboard)
    app.command()(compare)
    runner = CliRunner(env={"COLUMNS": "80"})
    return lambda *arguments: runner.invoke(app, arguments, catch_exceptions=False)
