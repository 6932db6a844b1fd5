"""The main objective. A task names the ones that suit it in `main_metrics`."""

import numpy as np

from cwbench.api import Evidence, Measurement, Metric


def _within_top(count: int, run: Evidence) -> np.ndarray:
    ranked = np.argsort(-run.logits, axis=1, kind="stable")[:, :count]
    return (ranked == run.targets[:, None]).any(1)


def _share(hits: np.ndarray, weights: np.ndarray) -> Measurement:
    with np.errstate(invalid="ignore"):
        return Measurement(hits.mean(), replicates=weights @ hits / weights.sum(1))


class Top1(Metric):
    """The share of main test images whose class comes first."""

    name = "top1"
    direction = "higher"
    scope = "model"
    bounded = True

    def measure(self, run: Evidence) -> Measurement:
        return _share(_within_top(1, run), run.main_weights)


class Top5(Top1):
    """The share of main test images whose class is among the first five."""

    name = "top5"

    def measure(self, run: Evidence) -> Measurement:
        return _share(_within_top(5, run), run.main_weights)


class BalancedAccuracy(Top1):
    """The mean of the classes' recalls."""

    name = "balanced_accuracy"

    def measure(self, run: Evidence) -> Measurement:
        hits = _within_top(1, run)
        members = [run.targets == target for target in np.unique(run.targets)]
        recalls = [_share(hits[rows], run.main_weights[:, rows]) for rows in members]
        replicates = np.mean([recall.replicates for recall in recalls], axis=0)  # type: ignore[arg-type]
        return Measurement(np.mean([recall.value for recall in recalls]).item(), None, replicates)
