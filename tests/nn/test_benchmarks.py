"""The benchmarks' bookkeeping. Nothing here asserts a time."""

import importlib
from pathlib import Path

import pytest
import torch
from scipy.stats import quantile_test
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
    rows = {"base": base, "more": base.plus(timing.Measurement([10, 10, 10], 0), share=1 / 20)}
    table = str(timing.Table("Title", rows, ["base"]))
    assert "| more | 2500.0 | 1500.0 to 9500.0 | 1.250 | 3 |" in table


@pytest.mark.parametrize("rounds", [6, 11, 16, 40])
def test_a_ratio_has_the_interval_of_the_sign_test(benchmarks, rounds):
    timing = benchmarks("timing")
    base, ratios = (1 + torch.rand(2, rounds).double()).numpy()
    text = timing.Measurement(list(base * ratios), 0).over(timing.Measurement(list(base), 0))
    low, high = quantile_test(ratios).confidence_interval(0.95)
    assert text.endswith(f"({low:.3f} to {high:.3f})")


def test_the_other_layers_as_a_clock_cancel_a_slow_spell(benchmarks):
    step, timing = benchmarks("cases.step"), benchmarks("timing")
    site, baseline_site = (step.SiteClock(torch.nn.Identity()) for _ in range(2))
    site.seconds, baseline_site.seconds = [99, 2, 6], [99, 1, 1]
    steps, baseline = timing.Measurement([12, 36], 0), timing.Measurement([11, 11], 0)
    assert step.on_one_clock(steps, site, baseline, baseline_site).seconds == [12, 12]
