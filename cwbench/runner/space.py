"""A network's maps at the site and its predictions, shared by the methods that read it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cwbench.api import ConceptModel
from cwbench.data.streams import Stream
from cwbench.nn.moments import population_moments
from cwbench.runner.workbench import Workbench
from cwbench.support import cache
from cwbench.support.files import digest


@dataclass
class Space:
    bench: Workbench
    model: ConceptModel
    key: str
    counts: dict[str, int]
    shared: bool
    """Whether other methods will read the same maps, so that caching them pays."""

    @cached_property
    def training_maps(self) -> Stream:
        return self._maps(self.bench.training_pool, "Reading the site on the training concepts")

    @cached_property
    def test_maps(self) -> Stream:
        return self._maps(self.bench.concept_test, "Reading the site on the test concepts")

    @cached_property
    def main_test(self) -> dict[str, np.ndarray]:
        """`logits` of the main test images, and the `mean` and `covariance` of their cells."""
        inputs, layout = self.bench.main_test, self.bench.layout
        path = cache.entry("activations", f"{digest(self.key, inputs.key)}.npz")
        size = 4 * len(inputs) * layout.classes + 8 * self.bench.channels**2
        with cache.open_or_make(path, size, self._write_main_test) as file:
            return dict(np.load(file))

    @torch.no_grad()
    def _write_main_test(self, path: Path) -> None:
        logits: list[Tensor] = []
        seen: list[Tensor] = []

        def keep(maps: Tensor) -> Tensor:
            seen.append(maps)
            return maps

        def maps() -> Iterator[Tensor]:
            for batch in self.bench.main_test.batches("Testing the main objective"):
                logits.append(self.model(batch).cpu())
                yield seen.pop()

        with self.model.editing(keep):
            # Under torchrun, only the process that holds the cache's lock comes here.
            mean, covariance = (moment.cpu() for moment in population_moments(maps(), alone=True))
        with path.open("wb") as file:
            np.savez(file, logits=torch.cat(logits), mean=mean, covariance=covariance)

    def _maps(self, inputs: Stream, label: str) -> Stream:
        maps = inputs.through(self.model.maps, self.key)
        return maps.cached(label) if self.shared else maps
