"""A penalty on concepts' scores that go together more than their labels do."""

from collections.abc import Callable

import torch
from torch import Tensor


def label_correlation(labels: Tensor, known: Tensor) -> Tensor:
    """(k, k) from (n, k) booleans, each pair over the rows where both are known; else 0."""
    known, y = known.double(), (labels & known).double()
    rows, both, ones = known.mT @ known, y.mT @ y, y.mT @ known
    variances = ones * (rows - ones)
    return ((rows * both - ones * ones.mT) / (variances * variances.mT).sqrt()).nan_to_num(0, 0, 0)


def correlation_penalty(labels: Tensor, known: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """A differentiable penalty on the (k, k) covariance of scores for these (n, k) labels.

    A correlation between zero and the labels' own is free. The penalty is the mean, over pairs of
    concepts, of the squared distance from that range.
    """
    labels = labels.bool()
    own = label_correlation(labels, torch.ones_like(labels) if known is None else known.bool())
    pairs = max(1, len(own) * (len(own) - 1) // 2)

    def penalty(covariance: Tensor) -> Tensor:
        deviations = covariance.diagonal().clamp(min=1e-30).sqrt()
        correlation, limit = covariance / deviations.outer(deviations), own.to(covariance)
        excess = correlation - correlation.clamp(limit.clamp(max=0), limit.clamp(min=0))
        return excess.triu(1).square().sum() / pairs

    return penalty
