"""What all the methods of a request share: the data on both sides of the split, and a backbone."""

from dataclasses import dataclass
from functools import cached_property

import torch

from cwbench.api import Layout, Splits, Task
from cwbench.backbones import Backbone
from cwbench.data.streams import Stream
from cwbench.records import Protocol
from cwbench.runner.network import Cut, ImageReader
from cwbench.runner.selection import Selection
from cwbench.runner.trained_networks import Networks
from cwbench.runner.training_data import TrainingSet
from cwbench.training.budget import Budget


@dataclass(frozen=True)
class Experiment:
    """Nothing long happens until a stream or a network is asked for. Methods never get this."""

    splits: Splits
    selection: Selection
    training: TrainingSet

    @classmethod
    def of(
        cls,
        task: Task,
        splits: Splits,
        selection: Selection,
        backbone: Backbone,
        layer: str,
        budget: Budget,
        protocol: Protocol,
        device: torch.device,
        batch_size: int,
    ) -> "Experiment":
        size, main = backbone.input_size or splits.image_size, selection.train.main
        cut = Cut(backbone, layer, size, freezes_prefix=budget.layers != "all")
        crop_ratio = float(protocol.crop_ratio or backbone.crop_ratio)
        networks = Networks(
            cut,
            ImageReader(size, crop_ratio, device, batch_size),
            main,
            len(splits.classes),
            "balanced_accuracy" in task.main_metrics,
            budget.for_images(len(main)),
            protocol,
        )
        layout = Layout(selection.concepts, len(splits.classes), cut.suffix_input_shape)
        return cls(splits, selection, TrainingSet(selection.train, networks, layout))

    @property
    def networks(self) -> Networks:
        return self.training.networks

    @property
    def protocol(self) -> Protocol:
        return self.networks.protocol

    @property
    def device(self) -> torch.device:
        return self.networks.reader.device

    @cached_property
    def main_test(self) -> Stream:
        """The suffix's inputs for the main test images."""
        return self._main_test_images.take(self.selection.test.main.rows)

    @cached_property
    def concept_test(self) -> Stream:
        test, networks = self.selection.test, self.networks
        if test.concepts.images.digest() == test.main.images.digest():
            return self._main_test_images.take(test.concepts.rows)
        pixels = networks.reader(test.concepts.images).take(test.concepts.rows)
        return networks.prefix.cached(pixels, "concept test images")

    @cached_property
    def _main_test_images(self) -> Stream:
        pixels = self.networks.reader(self.selection.test.main.images)
        return self.networks.prefix.cached(pixels, "main test images")
