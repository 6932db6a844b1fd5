"""The published records, and what is made from them."""

from pathlib import Path

import pytest

from cwbench.leaderboard import SUITE, grouping, markdown, tables
from cwbench.records import RECIPE, read_record, read_records, record_path
from cwbench.report.choosing import prominence
from cwbench.sweep.file import read_sweep
from cwbench.sweep.grid import expand
from cwbench.sweep.suite import suite_requests
from docs.refresh import PAGE, PICTURE, RESULTS, draw, refreshed

RELEASE_1 = Path(__file__).parent / "fixtures" / "release-1"


@pytest.fixture(scope="module")
def records():
    return read_records(RESULTS)


def test_the_tables_agree_with_the_records():
    text = PAGE.read_text("utf-8")
    stale = text.replace("<!-- end -->", "0.999\n<!-- end -->")
    assert stale != text
    assert refreshed(stale) == text, "run `make results`"


def test_the_picture_agrees_with_the_records(tmp_path):
    draw(tmp_path / "now.svg")
    assert (tmp_path / "now.svg").read_text("utf-8") == PICTURE.read_text("utf-8")


def test_the_records_of_release_1_open_with_the_values_that_it_published():
    records = read_records(RELEASE_1)
    assert len(records) == len(list(RELEASE_1.glob("*/*/*.json"))) == 264
    text = markdown.render([tables.overview(board) for board in grouping.group(records)])
    assert "**0.970**\\* (.961–.977)" in text  # probe, on the second concept group at layer 16


def test_every_record_is_whole_and_in_its_place():
    paths = list(RESULTS.glob("*/*/*.json"))
    assert paths
    for path in paths:
        record = read_record(path)
        assert path == record_path(RESULTS, record.task, record.method, record.run_id)
        assert (record.recipe, record.setup.split) == (RECIPE, "test")
        assert all([record.hashes.data, record.hashes.weights, record.hashes.method])


def test_the_papers_sweep_expands():
    assert expand(read_sweep(RESULTS / "paper.toml"))


def answers(record, request):
    settings = record.settings | {f"{record.method}.{k}": v for k, v in record.settings.items()}
    settings |= {f"task.{key}": value for key, value in record.setup.task_settings.items()}
    settings |= {f"train.{key}": value for key, value in record.setup.budget.items()}
    asked = {key.rpartition(".")[2] for key in request.settings}
    return (
        (record.task, record.protocol) == (request.task, request.protocol)
        and [record.seed] == request.seeds
        and request.backbone in (None, record.setup.backbone)
        and request.layer in (None, str(record.setup.layer_number))
        and record.setup.labels == request.settings.get("task.labels")
        and request.settings.items() <= settings.items()
        and asked >= set(record.changed_settings)
    )


@pytest.mark.parametrize(
    "file", sorted(set(RESULTS.glob("*.toml")) - {RESULTS / "paper.toml"}), ids=lambda f: f.stem
)
def test_every_run_of_a_sweep_is_published(file, records):
    for request in expand(read_sweep(file)):
        found = {record.method for record in records if answers(record, request)}
        assert len(found) >= 15 if request.methods == ["all"] else found >= set(request.methods)


@pytest.mark.parametrize("task", SUITE)
def test_the_main_table_of_an_open_task_has_all_the_runs_of_the_suite(task, records):
    board = max(grouping.group(r for r in records if r.task == task), key=prominence)
    requests = suite_requests([task], None, {})
    wanted = sorted((r.settings.get("task.draw"), seed) for r in requests for seed in r.seeds)
    runs = {e.label: sorted((r.setup.draw, r.seed) for r in e.records) for e in board.entries}
    assert len(runs) >= (10 if task == "waterbirds" else 15)
    assert not [label for label in runs if runs[label] != wanted]
