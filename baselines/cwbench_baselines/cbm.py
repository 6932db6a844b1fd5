import torch
from pydantic import Field
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from cwbench.api import ConceptModel, IntrinsicMethod, Layout, Readout, Trainer, TrainingData
from cwbench.nn import as_maps, output_at
from cwbench_baselines._linear import Logistic, balanced, in_chunks

_HEAD_IMAGES = 10_000


class ConceptLayer(nn.Linear):
    """Maps to k concept logits at each cell, (n, k, h, w). Their mean is the image's logit."""

    centre: Tensor
    scale: Tensor

    def __init__(self, channels: int, concepts: int) -> None:
        super().__init__(2 * channels, concepts)
        self.register_buffer("centre", torch.zeros(2 * channels))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, maps: Tensor) -> Tensor:
        cells = (_signed_parts(maps).movedim(1, -1) - self.centre) / self.scale
        return super().forward(cells).movedim(-1, 1)


class Bottleneck(nn.Module):
    """The network up to the site, then the concepts, then the classes from those alone."""

    def __init__(self, body: nn.Module, layer: str, layout: Layout) -> None:
        super().__init__()
        self.body, self.layer = body, layer
        channels, self.channel_dim = layout.at(body, layer)
        self.concepts = ConceptLayer(channels, len(layout.concepts))
        self.head = nn.Linear(len(layout.concepts), layout.classes)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.logits(inputs))

    def logits(self, inputs: Tensor) -> Tensor:
        output = output_at(self.body, self.body.get_submodule(self.layer), inputs)
        return self.concepts(as_maps(output, self.channel_dim)).mean((2, 3))


class Cbm(IntrinsicMethod):
    """A joint concept bottleneck at the site (Koh et al. 2020)."""

    name = "cbm"

    weight: float = Field(3, gt=0)
    """λ, of the concept loss, against 1 for the main loss."""

    def build(self, net: nn.Module, layer: str, layout: Layout) -> ConceptModel:
        readout = Readout.of_channels(len(layout.concepts))
        return ConceptModel(Bottleneck(net, layer, layout), "concepts", readout)

    def adapt(
        self, net: nn.Module, layer: str, data: TrainingData, trainer: Trainer
    ) -> ConceptModel:
        model = self.build(net, layer, data.layout).to(next(net.parameters()).device).eval()
        assert isinstance(model.net, Bottleneck)
        _warm_start(model.net, data)

        def loss(step: int) -> Tensor:
            inputs, y, known = data.mixed_batch(step)
            with model.frozen_statistics():
                scores = model.scores(inputs).float()
            weights = balanced(y, known.float()) / y.shape[1]
            losses = nn.functional.binary_cross_entropy_with_logits
            return self.weight * losses(scores, y.float(), weights, reduction="sum")

        trainer.train(model, loss)
        return model


def _signed_parts(maps: Tensor) -> Tensor:
    # A site usually comes before its ReLU; both parts together lose nothing of the plain mean.
    return torch.cat([maps.relu(), (-maps).relu()], 1)


@torch.no_grad()
def _warm_start(net: Bottleneck, data: TrainingData) -> None:
    """Fit the two new layers in turn, since the budget is too short to train them from nothing."""
    train = data.features(ConceptModel(net.body, net.layer, nn.Identity()), "cells")
    pooled = in_chunks(lambda maps: _signed_parts(maps).mean((2, 3)), train.x)
    # Centred, and with a largest variance of 1, so that the harness's learning rate is stable.
    centre, scale = pooled.mean(0), Logistic(pooled).variances.max().sqrt().clamp(min=1e-6)
    net.concepts.centre.copy_(centre)
    net.concepts.scale.copy_(scale)
    regression = Logistic((pooled - centre) / scale)
    penalties = 0.3 * regression.variances.mean().expand(train.y.shape[1])
    weight, bias = regression.fit(train.y, balanced(train.y, train.known.float()), penalties)
    net.concepts.weight.copy_(weight.T)
    net.concepts.bias.copy_(bias)

    pairs = [(net.logits(inputs), labels) for inputs, labels in data.main_batches(_HEAD_IMAGES)]
    head = LogisticRegression(max_iter=500).fit(
        *(torch.cat(c).cpu().numpy() for c in zip(*pairs, strict=True))
    )
    # For two classes scikit-learn gives only the second one's row.
    rows = head.classes_[-len(head.coef_) :]
    net.head.weight.zero_()[rows] = torch.from_numpy(head.coef_).to(net.head.weight)
    net.head.bias.zero_()[rows] = torch.from_numpy(head.intercept_).to(net.head.bias)
