"""Uncertainty: resamplings of a test set, and the intervals drawn from them."""

import numpy as np

from cwbench.records import Protocol

DRAWS = 300
PARTS = 5
_SEED = 0
_NORMAL_95 = 1.959964
_EDGE = 1e-6
_CHUNK = 2**22


def resample(groups: np.ndarray, protocol: Protocol) -> np.ndarray:
    """(R, n) weights of the examples, equal within each of the (n,) `groups`.

    `fair`: the Bayesian bootstrap, whose weights are never zero, so that a rare concept keeps its
    positives. `paper`: five disjoint parts. The same groups always give the same weights, which
    is what pairs one run with another.
    """
    names, group = np.unique(np.asarray(groups), return_inverse=True)
    random = np.random.RandomState(_SEED)  # NumPy promises never to change this stream.
    if protocol == "paper":
        weights = random.permutation(len(names)) % PARTS == np.arange(PARTS)[:, None]
    else:
        weights = random.standard_exponential((DRAWS, len(names)))
        weights /= weights.mean(1, keepdims=True)
    return weights.astype(np.float32).take(group, axis=1)


def weighted_auc(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(R,) AUCs of (n,) scores under (R, n) weights. Ties count half; NaN if a class is absent."""
    scores, labels, weights = np.asarray(scores), np.asarray(labels, bool), np.asarray(weights)
    order = np.argsort(scores)
    positives, negatives = order[labels[order]], order[~labels[order]]
    below = np.searchsorted(scores[negatives], scores[positives], "left")
    not_above = np.searchsorted(scores[negatives], scores[positives], "right")
    aucs = np.empty(len(weights))
    step = max(1, _CHUNK // max(1, len(scores)))
    for start in range(0, len(weights), step):
        rows = weights[start : start + step]
        passed = np.zeros((len(rows), len(negatives) + 1))
        np.cumsum(rows.take(negatives, axis=1), axis=1, dtype=float, out=passed[:, 1:])
        mass = rows.take(positives, axis=1).astype(float)
        wins = (mass * (passed[:, below] + passed[:, not_above])).sum(1) / 2
        with np.errstate(invalid="ignore"):
            aucs[start : start + step] = wins / (mass.sum(1) * passed[:, -1])
    return aucs.clip(0, 1)


def interval(
    value: float, replicates: np.ndarray, protocol: Protocol, bounded: bool
) -> tuple[float, float]:
    """One run's 95% interval (`fair`), or ± one standard deviation over the parts (`paper`).

    `bounded` says that the metric lies in [0, 1]. With fewer than two finite replicates the
    interval has no width.
    """
    replicates = np.asarray(replicates, float)
    replicates = replicates[np.isfinite(replicates)]
    if len(replicates) < 2:
        return float(value), float(value)
    spread = replicates.std(ddof=1) * (_NORMAL_95 if protocol == "fair" else 1)
    if protocol == "fair" and bounded and _EDGE < value < 1 - _EDGE:
        odds, reach = value / (1 - value), np.exp(min(spread / (value * (1 - value)), 30))
        return float(odds / (odds + reach)), float(odds / (odds + 1 / reach))
    low, high = np.clip([value - spread, value + spread], *((0, 1) if bounded else (None, np.inf)))
    return float(low), float(high)
