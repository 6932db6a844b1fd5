"""Shared by the models whose classes come from concept units alone."""

from collections.abc import Callable

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from cwbench.api import ConceptModel, TrainingData
from cwbench_baselines._linear import Logistic, balanced, in_chunks

_HEAD_IMAGES = 10_000


class ConceptLayer(nn.Linear):
    """A linear layer on each cell's positive and negative parts, standardised."""

    centre: Tensor
    scale: Tensor

    def __init__(self, channels: int, units: int) -> None:
        super().__init__(2 * channels, units)
        self.register_buffer("centre", torch.zeros(2 * channels))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, maps: Tensor, pool: bool = False) -> Tensor:
        """(n, units, h, w), or with `pool` their mean over the cells, (n, units)."""
        parts = _signed_parts(maps).mean((2, 3)) if pool else _signed_parts(maps).movedim(1, -1)
        return super().forward((parts - self.centre) / self.scale).movedim(-1, 1)

    @torch.no_grad()
    def fit_probes(
        self, body: nn.Module, layer: str, data: TrainingData
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Sets the standardisation, as the budget is too short to train new layers from nothing.

        Returns the concepts' probes, (k, 2d) and (k,), and the principal components, largest first.
        """
        train = data.features(ConceptModel(body, layer, nn.Identity()), "cells")
        pooled = in_chunks(lambda maps: _signed_parts(maps).mean((2, 3)), train.x)
        # Centred, and with a largest variance of 1, so that the harness's learning rate is stable.
        centre, scale = pooled.mean(0), Logistic(pooled).variances.max().sqrt().clamp(min=1e-6)
        self.centre.copy_(centre)
        self.scale.copy_(scale)
        regression = Logistic((pooled - centre) / scale)
        penalties = 0.3 * regression.variances.mean().expand(train.y.shape[1])
        weight, bias = regression.fit(train.y, balanced(train.y, train.known.float()), penalties)
        return weight.T, bias, regression.basis.T.flip(0)


@torch.no_grad()
def fit_classes(head: nn.Linear, units: Callable[[Tensor], Tensor], data: TrainingData) -> None:
    """Fit `head` by logistic regression on what `units` makes of the main images."""
    pairs = [(units(inputs), labels) for inputs, labels in data.main_batches(_HEAD_IMAGES)]
    fit = LogisticRegression(max_iter=500).fit(
        *(torch.cat(column).cpu().numpy() for column in zip(*pairs, strict=True))
    )
    # For two classes scikit-learn gives only the second one's row.
    rows = fit.classes_[-len(fit.coef_) :]
    head.weight.zero_()[rows] = torch.from_numpy(fit.coef_).to(head.weight)
    head.bias.zero_()[rows] = torch.from_numpy(fit.intercept_).to(head.bias)


def _signed_parts(maps: Tensor) -> Tensor:
    # A site usually comes before its ReLU; both parts together lose nothing of the plain mean.
    return torch.cat([maps.relu(), (-maps).relu()], 1)
