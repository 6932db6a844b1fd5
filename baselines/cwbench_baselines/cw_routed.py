from pydantic import Field
from torch import Tensor, nn

from cwbench.api import ConceptModel, IntrinsicMethod, Layout, Readout, Trainer, TrainingData
from cwbench.nn import RoutedNetwork
from cwbench_baselines._linear import balanced
from cwbench_baselines._retraining import main_concepts


class CwRouted(IntrinsicMethod):
    """Whitened, named axes, in a network trained to take each concept from its axis alone."""

    name = "cw-routed"

    margin: float = Field(8, gt=0)
    """The lead in logits that the rest of the network gives the true class."""
    balance: float = Field(0.5, ge=0, le=1)
    """How far sampling evens out the classes within each set of concepts."""

    def build(self, net: nn.Module, layer: str, layout: Layout) -> ConceptModel:
        channels, dim = layout.at(net, layer)
        routed = RoutedNetwork(
            net,
            layer,
            layout.concepts,
            layout.classes,
            channels,
            channel_dim=dim,
            **self.model_dump(),
        )
        return ConceptModel(routed, f"net.{layer}.axes", Readout.of_channels(len(layout.concepts)))

    def adapt(
        self, net: nn.Module, layer: str, data: TrainingData, trainer: Trainer
    ) -> ConceptModel:
        site = ConceptModel(net, layer, nn.Identity())
        train, (classes, labels) = data.features(site, "cells"), main_concepts(site, data)
        known = data.main_labels().known
        model = self.build(net, layer, data.layout)
        routed = model.net
        assert isinstance(routed, RoutedNetwork)
        routed.fit_axes(train.x, train.y, train.classes, train.known)
        sampling = routed.fit_route(labels, classes)

        def main_loss(inputs: Tensor, classes: Tensor, rows: Tensor) -> Tensor:
            return routed.loss(inputs, classes, labels[rows], known[rows])

        def examples_loss(step: int) -> Tensor:
            inputs, y, known = data.mixed_batch(step)
            with model.frozen_statistics():
                evidence = routed.scores(inputs)
            weights = balanced(y, known.float()) / y.shape[1]
            losses = nn.functional.binary_cross_entropy_with_logits
            return losses(evidence, y.float(), weights, reduction="sum")

        # Where most main images have no concept labels, the concept examples teach the axes.
        labelled = known.float().mean() > 0.5
        trainer.train(
            model, None if labelled else examples_loss, main_loss=main_loss, sampling=sampling
        )
        return model
