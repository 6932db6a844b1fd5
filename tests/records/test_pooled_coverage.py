"""Do intervals of a worst group's accuracy, pooled over draws, cover the truth?

`python tests/records/test_pooled_coverage.py 1000` prints what docs/leaderboard.md sums up.
"""

import sys

import numpy as np
import pytest
from scipy.special import ndtr

from cwbench.records.protocols import FAIR
from cwbench.records.statistics import Sample, noise, over_seeds, resample, student, weighted_sum

DRAWS, CLASSES, PHOTOGRAPHS = 6, 5, 200
_DESIGN = np.random.default_rng(1)
MARGINS = _DESIGN.uniform(0.3, 1.6, (DRAWS, 1, CLASSES)) + _DESIGN.normal(0, 0.2, (2, DRAWS, 1, 1))
"""(method, draw, 1, class). A photograph is classed rightly if its noise is below the margin."""


def coverage(trials, seeds, seed_noise, shared=0.0, means=MARGINS):
    """Of a value and of a difference, and the difference's half-width.

    `shared`: the part of the seeds' variance that follows a seed from draw to draw.
    """
    random, draws = np.random.default_rng(0), means.shape[1]
    weights = resample(np.arange(CLASSES * PHOTOGRAPHS), FAIR)
    weights = np.vstack([np.ones_like(weights[0]), weights]).reshape(-1, CLASSES, PHOTOGRAPHS)
    weights = (weights / weights.sum(-1, keepdims=True)).transpose(1, 2, 0)
    runs = tuple(np.ndindex(draws, seeds))

    def margins(count):
        own, common = (random.normal(size=(2, d, count, CLASSES)) for d in (draws, 1))
        return means + seed_noise * ((1 - shared) ** 0.5 * own + shared**0.5 * common)

    truth = ndtr(margins(20_000)).min(-1).mean((1, 2))
    found = []
    for _ in range(trials):
        # Every draw and method sees the same photographs, and mostly finds the same ones hard.
        parts = {(): 0.5, (draws, 1): 0.2, (2, 1, 1): 0.1, (2, draws, seeds): 0.2}
        hardness = sum(
            share**0.5 * random.standard_normal((*shape, CLASSES, PHOTOGRAPHS), "f")
            for shape, share in parts.items()
        )
        hits = (hardness < margins(seeds)[..., None]).reshape(-1, CLASSES, PHOTOGRAPHS)
        worst = (hits.transpose(1, 0, 2).astype("f") @ weights).min(0).reshape(2, len(runs), -1)
        a, b = (Sample(runs, each[:, 0], each[:, 1:], bounded=True) for each in worst)
        one, gap = over_seeds(a, FAIR), weighted_sum([(1, a), (-1, b)], FAIR)
        covers = one.low <= truth[0] <= one.high, gap.low <= truth[0] - truth[1] <= gap.high
        found.append([*covers, gap.high - gap.value])
    return np.mean(found, 0)


def test_pooled_intervals_cover_the_truth():
    value, difference, _ = coverage(150, 2, 0.15)
    assert value > 0.86 and 0.9 < difference < 0.995


def test_with_one_seed_in_each_draw_the_draws_stand_in_for_the_seeds():
    value, difference, _ = coverage(150, 1, 0.15)
    assert value > 0.95 and difference > 0.95
    values = np.array([0.1, 0.2, 0.6, 0.3])
    sample = Sample(tuple((draw, 0) for draw in range(4)), values)
    assert noise([(1, sample)], FAIR).seeds == pytest.approx(student(3) * values.std(ddof=1) / 2)


def test_the_seeds_part_is_welchs():
    a, b = np.array([0.1, 0.2, 0.6]), np.array([0.7, 0.75, 0.9, 0.95, 0.6])
    sample = Sample((*((0, s) for s in range(3)), *((4, s) for s in range(5))), np.hstack([a, b]))
    x, y = a.var(ddof=1) / 3, b.var(ddof=1) / 5
    degrees = round((x + y) ** 2 / (x**2 / 2 + y**2 / 4))
    assert sample.mean == pytest.approx((a.mean() + b.mean()) / 2)
    assert noise([(1, sample)], FAIR).seeds == pytest.approx(student(degrees) * (x + y) ** 0.5 / 2)


if __name__ == "__main__":
    cases = [(1, 0.15), (1, 0.15, 0.5), (3, 0.15), (3, 0.15, 0.5)]
    for case in cases:
        print(case, "{:.1%} {:.1%} ±{:.3f}".format(*coverage(int(sys.argv[1]), *case)))
    # The hardest case: few draws, and a gap that is alike in all, so that only seeds spread it.
    alike = np.stack([MARGINS[0, :3], MARGINS[0, :3] + 0.2])
    print("3 draws {:.1%} {:.1%} ±{:.3f}".format(*coverage(int(sys.argv[1]), 1, 0.15, 0, alike)))
