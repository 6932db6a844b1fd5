"""One trained network's feature maps and logits, shared by the methods that read it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cwbench.data.streams import Stream
from cwbench.nn.moments import population_moments
from cwbench.runner.experiment import Experiment
from cwbench.runner.trained_networks import Trained
from cwbench.support import cache
from cwbench.support.files import digest


@dataclass
class SiteOutputs:
    experiment: Experiment
    network: Trained
    shared: bool
    """Whether other methods will read the same maps, so that caching them pays."""

    @cached_property
    def training_maps(self) -> Stream:
        return self._maps(self.experiment.training.pool, "Reading the training concepts")

    @cached_property
    def test_maps(self) -> Stream:
        return self._maps(self.experiment.concept_test, "Reading the test concepts")

    @cached_property
    def main_test(self) -> dict[str, np.ndarray]:
        """`logits` of the main test images, and the `mean` and `covariance` of their cells."""
        inputs = self.experiment.main_test
        path = cache.entry("activations", f"{digest(self.network.key, inputs.key)}.npz")
        with torch.no_grad():
            channels = self.network.model.maps(inputs[np.arange(1)]).shape[1]
        size = 4 * len(inputs) * len(self.experiment.splits.classes) + 8 * channels**2
        with cache.open_or_make(path, size, self._write_main_test) as file:
            return dict(np.load(file))

    @torch.no_grad()
    def _write_main_test(self, path: Path) -> None:
        model = self.network.model
        logits: list[Tensor] = []
        seen: list[Tensor] = []

        def keep(maps: Tensor) -> Tensor:
            seen.append(maps)
            return maps

        def maps() -> Iterator[Tensor]:
            for batch in self.experiment.main_test.batches("Testing the main objective"):
                logits.append(model(batch).cpu())
                yield seen.pop()

        with model.editing(keep):
            # Under torchrun, only the process that holds the cache's lock comes here.
            mean, covariance = (moment.cpu() for moment in population_moments(maps(), alone=True))
        with path.open("wb") as file:
            np.savez(file, logits=torch.cat(logits), mean=mean, covariance=covariance)

    def _maps(self, inputs: Stream, label: str) -> Stream:
        maps = inputs.through(self.network.model.maps, self.network.key)
        return maps.cached(label) if self.shared else maps
