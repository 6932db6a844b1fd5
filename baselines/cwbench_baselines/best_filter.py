from functools import partial

import torch
from scipy.stats import rankdata
from torch import Tensor

from cwbench.api import Features, Method, Readout
from cwbench.nn import Activation, activation
from cwbench_baselines._linear import in_chunks


class BestFilter(Method):
    """The one channel with the highest AUC for the concept (Zhou et al. 2014)."""

    name = "best-filter"
    view = "cells"
    paper_settings = {"oracle": True}

    activation: Activation = "max-pool-mean"
    oracle: bool = False
    """Let the harness choose on the test set, among positive signs only, as the CW paper did."""

    def fit(self, train: Features) -> Readout:
        channels = torch.eye(train.x.shape[1])
        if self.oracle:
            return Readout(channels, activation=self.activation, oracle=True)
        scores = in_chunks(partial(_both_signs, kind=self.activation), train.x)
        # For one concept, the AUC grows with the sum of its examples' ranks.
        ranks = torch.from_numpy(rankdata(scores, axis=0)).double()
        best = (train.y.T.double() @ ranks).argmax(1)
        return Readout(torch.cat([channels, -channels])[best], activation=self.activation)


def _both_signs(maps: Tensor, kind: Activation) -> Tensor:
    return torch.cat([activation(maps, kind), activation(-maps, kind)], 1)
