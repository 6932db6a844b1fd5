"""The published records, and what is made from them."""

import pytest

from cwbench.records import read_record, record_path
from cwbench.sweep.file import read_sweep
from cwbench.sweep.grid import expand
from docs.refresh import PAGES, RESULTS, refreshed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.parent.name)
def test_the_tables_agree_with_the_records(page):
    text = page.read_text("utf-8")
    stale = text.replace("<!-- end -->", "0.999\n<!-- end -->")
    assert stale != text
    assert refreshed(stale) == text, "run `make results`"


def test_every_record_is_whole_and_in_its_place():
    paths = list(RESULTS.glob("*/*/*.json"))
    assert paths
    for path in paths:
        record = read_record(path)
        assert path == record_path(RESULTS, record.task, record.method, record.run_id)
        assert record.setup.split == "test"
        assert all([record.hashes.data, record.hashes.weights, record.hashes.method])


@pytest.mark.parametrize("file", sorted(RESULTS.glob("*.toml")), ids=lambda file: file.stem)
def test_a_sweep_file_expands(file):
    assert expand(read_sweep(file))
