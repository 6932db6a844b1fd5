"""Whether different concepts' examples point in different directions (Equations 7–9)."""

import numpy as np

from cwbench.api import Evidence, Measurement, Metric
from cwbench.metrics.correlation import off_diagonal_mean


def mean_cosines(vectors: np.ndarray, labels: np.ndarray, self_pairs: bool) -> np.ndarray:
    """(k, k) mean cosines between the examples of two concepts, in time linear in n."""
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)
    members = labels.astype(float)
    sums, counts = members.T @ units, members.sum(0)
    totals, pairs = sums @ sums.T, np.outer(counts, counts)
    if self_pairs:
        return totals / pairs
    shared = members.T @ members
    return (totals - shared) / (pairs - shared)


def _ratio(cosines: np.ndarray) -> Measurement | None:
    within = cosines.diagonal()
    if len(within) < 2 or within.min() <= 0:
        return None
    matrix = cosines / np.sqrt(np.outer(within, within))
    return Measurement(off_diagonal_mean(matrix), details={"matrix": matrix})


class SimilarityRatio(Metric):
    """Inter-concept over intra-concept cosine similarity."""

    name = "similarity_ratio"
    direction = "lower"
    scope = "space"
    default = True

    def measure(self, run: Evidence) -> Measurement | None:
        return _ratio(mean_cosines(run.vectors, run.labels, self_pairs=True))


class CentredSimilarity(Metric):
    """The similarity ratio about the main images' mean, without self-pairs."""

    name = "centred_similarity"
    direction = "lower"
    scope = "space"
    default = True

    def measure(self, run: Evidence) -> Measurement | None:
        return _ratio(mean_cosines(run.vectors - run.mean, run.labels, self_pairs=False))
