from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from cwbench.api import Features, Method, Readout
from cwbench.nn import activation
from cwbench_baselines._linear import Logistic, aucs, balanced, in_chunks, with_background

POOLS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": partial(activation, kind="mean"),
    "max": partial(activation, kind="max"),
    "max-pool-mean": partial(activation, kind="max-pool-mean"),
    "relu-mean": lambda maps: maps.relu().mean((2, 3)),
    "deviation": lambda maps: maps.std((2, 3), correction=0),
}
_CHOICES = (
    ["mean"],
    ["max"],
    ["max-pool-mean"],
    ["mean", "relu-mean"],
    ["mean", "relu-mean", "deviation"],
)
_PENALTIES = torch.tensor([0.001, 0.01, 0.03, 0.1, 0.3, 1])


class PooledLinear(nn.Module):
    weight: Tensor

    def __init__(self, pools: list[str], weight: Tensor) -> None:
        super().__init__()
        self.pools = pools
        self.register_buffer("weight", weight)

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([POOLS[name](maps) for name in self.pools], 1) @ self.weight


@dataclass
class _Candidate:
    auc: float
    pools: list[str]
    penalty: Tensor
    background: bool


class Probe(Method):
    """Logistic regression on pooled maps, tuned by cross-validation over photographs."""

    name = "probe"
    view = "cells"

    def fit(self, train: Features) -> Readout:
        pooled = {name: in_chunks(pool, train.x, train.background) for name, pool in POOLS.items()}
        y, fold = with_background(train)
        examples = len(train.x)

        def standardised(pools: list[str]) -> tuple[Tensor, Tensor]:
            x = torch.cat([pooled[name] for name in pools], 1)
            # The floor keeps a channel that hardly ever fires from being blown up.
            scale = (x.var(0) + 1e-3 * x.var(0).mean()).sqrt().clamp(min=1e-12)
            return x / scale, scale

        def used(background: bool) -> Tensor:
            return ((torch.arange(len(y)) < examples) | background)[:, None].expand(y.shape).float()

        def candidates(pools: list[str], background: bool) -> Iterator[_Candidate]:
            x, _ = standardised(pools)
            weights, biases = Logistic(x).fit_folds(y, used(background), fold, _PENALTIES)
            scores = torch.einsum("nd,dfpk->nfpk", x[:examples], weights) + biases
            held_out = scores[torch.arange(examples), fold[:examples]]
            for penalty, columns in zip(_PENALTIES, held_out.unbind(1), strict=True):
                yield _Candidate(float(aucs(columns, train.y).mean()), pools, penalty, background)

        # One choice serves all the concepts: a rare concept's own would be mostly noise.
        best = max((c for pools in _CHOICES for c in candidates(pools, False)), key=_auc)
        best = max(best, *candidates(best.pools, True), key=_auc)
        x, scale = standardised(best.pools)
        penalties = best.penalty.expand(y.shape[1])
        weight, _ = Logistic(x).fit(y, balanced(y, used(best.background)), penalties)
        return Readout(PooledLinear(best.pools, weight / scale[:, None]))


def _auc(candidate: _Candidate) -> float:
    return candidate.auc
