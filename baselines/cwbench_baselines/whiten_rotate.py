import torch
from pydantic import Field
from torch import Tensor, nn

from cwbench.api import Features, Method, Readout
from cwbench.nn import Activation, ConceptWhitening, activation

_BATCH = 64


class NamedRows(nn.Module):
    """The concepts' rows of a fitted layer: its other d − k axes are not needed for scores."""

    rows: Tensor
    mean: Tensor

    def __init__(self, layer: ConceptWhitening) -> None:
        super().__init__()
        axes = layer.rotation[:, : len(layer.concepts)]
        self.register_buffer("rows", axes.T @ layer.running_whitening)
        self.register_buffer("mean", layer.running_mean[:, None, None])
        self.kind = layer.activation

    def forward(self, maps: Tensor) -> Tensor:
        return activation(torch.einsum("ndhw,kd->nkhw", maps - self.mean, self.rows), self.kind)


class WhitenRotate(Method):
    """CW's whitening and rotation, fitted afterwards on the frozen network."""

    name = "whiten-rotate"
    view = "cells"
    joint = True

    activation: Activation = "max-pool-mean"
    alignments: int = Field(60, gt=0)

    def fit(self, train: Features) -> Readout:
        layer = ConceptWhitening(train.x.shape[1], train.concepts, activation=self.activation)
        layer.calibrate(train.background.split(_BATCH))
        examples = dict(zip(train.concepts, (y.nonzero()[:, 0] for y in train.y.T), strict=True))
        for _ in range(self.alignments):
            drawn = {
                name: rows[torch.randperm(len(rows))[:_BATCH]] for name, rows in examples.items()
            }
            layer.align_maps({name: train.x[rows] for name, rows in drawn.items()})
        return Readout(NamedRows(layer))
