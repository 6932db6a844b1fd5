"""TCAV scores, and a permutation test that flags a meaningless concept as rarely as it says."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_AT_ONCE = 500


@dataclass(frozen=True)
class Contrast:
    """A concept's examples and negatives, one for each photograph, so that they can be shuffled."""

    x: Tensor
    """(n, d), centred within each stratum."""
    y: Tensor
    """(n,) booleans."""
    strata: Tensor
    """(n,) the classes, or all the same. Labels are shuffled only within one."""

    @classmethod
    def of(cls, x: Tensor, y: Tensor, groups: np.ndarray, strata: Tensor | None) -> "Contrast":
        shuffled = np.random.RandomState(0).permutation(len(groups))
        rows = torch.from_numpy(shuffled[np.unique(groups[shuffled], return_index=True)[1]])
        strata = torch.zeros_like(rows) if strata is None else strata[rows]
        strata, order = strata.unique(return_inverse=True)[1].sort()
        x, y = x[rows[order]].double(), y[rows[order]]
        totals = x.new_zeros(int(strata.max()) + 1, x.shape[1]).index_add_(0, strata, x)
        return cls(x - (totals / strata.bincount()[:, None])[strata], y, strata)

    @property
    def comparable(self) -> int:
        """How many examples can be paired with a negative of their own stratum."""
        return int(
            self.strata.bincount(self.y.double())
            .minimum(self.strata.bincount((~self.y).double()))
            .sum()
        )

    def test(
        self, gradients: Tensor, classes: Tensor, shuffles: int, seed: int
    ) -> tuple[Tensor, Tensor]:
        """For each of c classes, the TCAV score and its two-sided p-value.

        `gradients` (m, d) are of each image's own class's logit, and `classes` (m,) count from 0.
        The concept's vector is the difference of the means within strata, and the statistic is the
        mean derivative along it. The score itself is too coarse to test: it is near 0 or 1 for most
        directions, meaningless ones included.
        """
        gradients, sizes = gradients.double(), classes.bincount()
        means = gradients.new_zeros(len(sizes), self.x.shape[1]).index_add_(0, classes, gradients)
        y, along = self.y.double(), self.x @ means.T
        scores = classes.bincount((gradients @ (y @ self.x) > 0).double()) / sizes
        # Just under, so that rounding cannot break a tie in the concept's favour.
        observed, as_large = (y @ along).abs() - 1e-9 * along.norm(dim=0), torch.ones(len(sizes))
        generator = torch.Generator().manual_seed(seed)
        for done in range(0, shuffles, _AT_ONCE):
            shape = min(_AT_ONCE, shuffles - done), len(y)
            keys = self.strata + torch.rand(shape, generator=generator, dtype=torch.float64)
            as_large += ((y[keys.argsort(1)] @ along).abs() >= observed).sum(0)
        return scores, as_large.double() / (1 + shuffles)


def holm(p_values: np.ndarray) -> np.ndarray:
    """Adjusted so that the chance of any false finding among them all is at most the level."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)[np.argsort(order)]
