"""The benchmarks' bookkeeping. Nothing here asserts a time."""

import importlib
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from cwbench.nn import ConceptWhitening


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def test_the_plain_baseline_does_the_same_work(benchmarks):
    plain, fused = benchmarks("plain").PlainWhitening(6).double(), ConceptWhitening(6).double()
    plain.rotation = fused.rotation = torch.linalg.qr(torch.randn(6, 6).double())[0]
    x, grad = torch.randn(2, 8, 6, 4, 4).double()
    run = benchmarks("cases.layer").forward_and_backward
    assert_close(run(plain, x, grad), run(fused, x, grad))


def test_runs_are_interleaved_and_memory_is_the_peak(benchmarks):
    timing, order = benchmarks("timing"), []

    def work(name, floats):
        order.append(name)
        for _ in range(3):
            torch.empty(floats)

    works = {"a": lambda: work("a", 1000), "b": lambda: work("b", 5000)}
    rows = timing.measure(works, timing.Options(), rounds=2)
    assert "".join(order) == "ab" + "ab" + "ba"
    assert [row.peak_bytes for row in rows.values()] == [4000, 20000]


def test_table_shows_medians_ratios_and_amortised_work(benchmarks):
    timing = benchmarks("timing")
    base = timing.Measurement([1, 2, 9], 3_000_000)
    rows = {"base": base, "more": base.plus(timing.Measurement([10], 0), every=20)}
    table = str(timing.Table("Title", rows, ["base"]))
    assert "| more | 2500.0 | 1500.0 to 9500.0 | 1.250 | 3 |" in table
