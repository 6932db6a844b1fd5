import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from cwbench.api import Task
from cwbench.api.plugin import declared_version
from cwbench.leaderboard.grouping import group
from cwbench.leaderboard.tables import overview
from cwbench.plugins.registry import METHODS, METRICS
from cwbench.records import Record, pack, read_record, read_records
from cwbench.records.protocols import FAIR
from cwbench.records.statistics import interval

FIXTURES = Path(__file__).parents[1] / "fixtures"


def stored(version):
    return json.loads((FIXTURES / f"record-{version}.json").read_text())


def holds(found, said):
    if isinstance(said, dict):
        return all(holds(found[key], value) for key, value in said.items())
    return found == said


def new_run(old, hashes=None, **fields):
    """The same run with the next seed, made after a comment was added to every file."""
    new = old.model_copy(update={"seed": old.seed + 1} | fields, deep=True)
    edited = {"method": "edited", "metrics": dict.fromkeys(old.hashes.metrics, "edited")}
    new.hashes = new.hashes.model_copy(update=edited | {"annotations": "a"} | (hashes or {}))
    return new


@pytest.mark.parametrize("version", ["1", "1-cbm-at-a-block", "2", "3"])
def test_every_format_opens_whole_as_format_3(version):
    said, record = stored(version), read_record(FIXTURES / f"record-{version}.json")
    assert said["schema_version"] == int(version[0])
    assert holds(record.model_dump(mode="json"), said | {"schema_version": 3})
    assert Record.model_validate_json(record.model_dump_json()) == record
    assert record.metrics["purity_auc"].bounded and not record.metrics["axis_correlation"].bounded


@pytest.mark.parametrize("folder", ["release-1", "release-2"])
def test_stored_records_keep_their_tables_rows_and_values(folder):
    """Against the rule of formats 1 and 2, applied to the files themselves."""
    tables = defaultdict(lambda: defaultdict(list))
    for path in (FIXTURES / folder).glob("*/*/*.json"):
        r = json.loads(path.read_text())
        setup, hashes = r["setup"], r["hashes"]
        table = [r["task"], r["protocol"], hashes["data"], sorted(setup["concepts"])]
        table += [setup.get(key) for key in ("split", "backbone", "layer", "budget", "crop_ratio")]
        table += [hashes.get("pretrained") or hashes["weights"]]
        tables[str(table)][str([r["method"], r["settings"], r["oracle"]])].append(r)

    def row(ids, purity):
        return frozenset(ids), round(purity, 9)

    before = {
        frozenset(
            row((r["run_id"] for r in rs), fmean(r["metrics"]["purity_auc"]["value"] for r in rs))
            for rs in rows.values()
        )
        for rows in tables.values()
    }
    after = {
        frozenset(
            row((r.run_id for r in e.records), e.sample("purity_auc").mean) for e in board.entries
        )
        for board in group(read_records(FIXTURES / folder))
    }
    assert before and after == before


@pytest.fixture
def old():
    said = stored(2)
    said["hashes"] |= {"method": "0ea49f80899dc7e1", "metrics": {"top1": "3a0e489b1edbaa31"}}
    return Record(**said | {"method": "cw", "metrics": {"top1": said["metrics"]["top1"]}})


def test_a_new_run_of_the_same_version_joins_the_old_row(old):
    assert old.method_version == old.metrics["top1"].version == 1
    (board,) = group([old, new_run(old)])
    assert [len(entry.seeds) for entry in board.entries] == [2] and not board.notes


def test_an_edited_built_in_of_release_2_is_not_version_1():
    said = stored(2)
    said["hashes"]["method"] = "edited"
    assert Record(**said).method_identity == "edited"


def test_without_a_version_only_an_edit_of_the_code_starts_the_row_again(old):
    runs = [
        new_run(old, {"method": source, "code": code}, method_version=None, seed=seed)
        for seed, (source, code) in enumerate([("a", "x"), ("b", None), ("b", "y"), ("c", "y")])
    ]
    (board,) = group(runs)
    assert board.entries[0].seeds == [1, 2, 3] and len(board.notes) == 1


def test_the_highest_version_of_a_built_in_stands(old):
    (board,) = group([new_run(old, method_version=2), old])
    assert [record.method_version for record in board.records] == [2]


@pytest.mark.parametrize("own", [{"task": "mine"}, {"task_origin": "mine.py:Shapes"}])
def test_annotations_separate_the_tables_of_a_users_task(old, own):
    boards = group([new_run(old, {"annotations": each}, **own) for each in ("a", "b", None)])
    assert len({board.heading for board in boards}) == 3


def test_the_number_of_labels_separates_tables(old):
    few = new_run(old)
    few.setup.task_settings["labels"] = 20
    assert sorted("20 labels" in board.heading for board in group([old, few])) == [False, True]


@pytest.mark.parametrize("bounded", [True, False])
def test_a_users_old_metric_is_bounded_only_if_it_was(bounded):
    draws = np.random.default_rng(0).normal(0, 0.01, 300)

    def run(seed, value):
        low, high = interval(value, value + draws, FAIR, bounded)
        score = {"value": value, "low": low, "high": high, "replicates": pack(value + draws)}
        return Record(**stored(2) | {"seed": seed, "metrics": {"mine": score}})

    (board,) = group(run(seed, value) for seed, value in enumerate([0.1, 0.2, 0.45]))
    ((_, cell),) = overview(board).cells("mine")
    assert (cell.estimate.low > 0) == bounded


def test_a_version_is_declared_on_the_class_itself():
    assert all(map(declared_version, [*METHODS.available(), *METRICS.available()]))

    class Child(METHODS.load("probe")):
        name = "child"

    class WithASetting(Task):
        version: int = 4

    assert declared_version(Child) is declared_version(WithASetting) is None
    assert "version" in WithASetting.model_fields
