"""The edits that the control metrics share, each made once on the planted test photographs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from cwbench.api.metric import PlantedEvidence

Edit = Callable[[Tensor], Tensor]


def centred(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(-1, keepdims=True)


@dataclass
class Interventions:
    """An image set is named by its one concept, or by None for the clean photographs."""

    planted: PlantedEvidence
    _removals: dict[tuple[int | None, tuple[int, ...]], np.ndarray] = field(default_factory=dict)

    def effect(self, concept: int) -> np.ndarray:
        """(n, classes): the true change in the centred logits when the concept is planted."""
        return centred(self.planted.logits(concept) - self.planted.logits(None))

    def swap_effect(self, planted: int, swapped: np.ndarray) -> np.ndarray:
        """(n, classes): what `effect(planted)` is by the edit of the (n,) concepts `swapped`.

        Even photographs go from clean to planted, and odd ones back, so that both directions count.
        """
        if not self.planted.editable:
            return np.zeros_like(self.effect(planted))
        model, readout = self.planted.model, self.planted.readout
        found = np.zeros_like(self.planted.logits(None))
        adding = np.arange(len(found)) % 2 == 0
        for sign, receiver, donor in ((1, None, planted), (-1, planted, None)):
            for concept in np.unique(swapped).tolist():
                rows = np.flatnonzero((adding == (sign > 0)) & (swapped == concept))
                # The edit is given the donor's scores for this concept, and nothing else of it.
                edits = (
                    partial(readout.edit, concepts=[concept], scores=scores[:, [concept]])
                    for scores in map(
                        readout.cell_scores, map(model.maps, self.planted.inputs(donor, rows))
                    )
                )
                if len(rows):
                    edited = self._logits(receiver, rows, edits)
                    found[rows] = sign * (edited - self.planted.logits(receiver)[rows])
        return centred(found)

    def without(self, concepts: Sequence[int], images: int | None) -> np.ndarray:
        """(n, classes) logits, with the concepts set to their level in images that lack them."""
        if not self.planted.editable:
            return self.planted.logits(images)
        key = images, tuple(concepts)
        if key not in self._removals:
            rows = np.arange(len(self.planted.classes))
            scores = self._absent_levels[None, list(concepts)]
            edit = partial(self.planted.readout.edit, concepts=concepts, scores=scores)
            self._removals[key] = self._logits(images, rows, repeat(edit))
        return self._removals[key]

    @cached_property
    def _absent_levels(self) -> Tensor:
        """(k, g, h, w): each concept's mean cell scores over its negatives among the examples."""
        totals = counts = torch.zeros(())
        for maps, negative in self.planted.training_maps():
            weights = negative.to(maps)[..., None, None, None]
            totals = totals + (weights * self.planted.readout.cell_scores(maps)).sum(0)
            counts = counts + weights.sum(0)
        return totals / counts

    def _logits(self, images: int | None, rows: np.ndarray, edits: Iterator[Edit]) -> np.ndarray:
        model, logits = self.planted.model, []
        for inputs, edit in zip(self.planted.inputs(images, rows), edits, strict=False):
            with model.editing(edit):
                logits.append(model(inputs).cpu())
        return torch.cat(logits).double().numpy()


@lru_cache(maxsize=1)
def interventions(planted: PlantedEvidence) -> Interventions:
    return Interventions(planted)
