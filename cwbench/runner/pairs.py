"""Photographs with and without each planted concept, as inputs of the suffix."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cwbench.api import Images, Pairs
from cwbench.data.streams import Stream
from cwbench.runner.selection import Rows
from cwbench.runner.trained_networks import Networks


@dataclass(frozen=True)
class PairedInputs:
    networks: Networks
    clean: Rows
    planted: Sequence[Images]
    """For each of the run's concepts."""
    _streams: dict[int | None, Stream] = field(default_factory=dict)

    @classmethod
    def of(cls, pairs: Pairs, columns: Sequence[int], networks: Networks) -> "PairedInputs":
        return cls(networks, Rows.of(pairs.clean), [pairs.planted[j] for j in columns])

    def inputs(self, concept: int | None) -> Stream:
        """With that concept alone; None for the clean photographs."""
        if concept not in self._streams:
            images = self.clean.images if concept is None else self.planted[concept]
            pixels = self.networks.reader(images)
            self._streams[concept] = self.networks.prefix.cached(pixels, "paired images")
        return self._streams[concept]
