"""The directions in which a concept changes feature maps, with the class held fixed."""

from collections.abc import Iterable

import torch
from torch import Tensor

from cwbench.nn.precision import full_precision

_LEAST_WITHIN_CLASS = 0.02


def decided_by_class(labels: Tensor, classes: Tensor) -> Tensor:
    """(k,) whether a concept hardly varies within classes, so that nothing tells it from them."""
    members = (classes[:, None] == classes.unique()).to(labels)
    with full_precision(labels):
        within = labels - members @ (members.mT @ labels / members.sum(0)[:, None])
    return within.var(0) < _LEAST_WITHIN_CLASS * labels.var(0)


class ClassAdjustment:
    """Least squares on n examples' concepts and classes together, where they can be parted."""

    def __init__(self, labels: Tensor, known: Tensor, classes: Tensor | None) -> None:
        # A label that is not known stands at the concept's frequency.
        y = labels.double().where(known, (labels & known).sum(0) / known.sum(0))
        if classes is None or decided_by_class(y, classes).any():
            classes = torch.zeros_like(y[:, 0])
        self.members = (classes[:, None] == classes.unique()).to(y)
        weights = torch.linalg.pinv(torch.cat([y, self.members], 1), rtol=1e-8)
        self.concept_weights, self.class_weights = weights[: y.shape[1]], weights[y.shape[1] :]

    def without_classes(self, vectors: Tensor) -> Tensor:
        """Vectors (n, d), less what their classes account for."""
        return vectors - (self.members @ (self.class_weights @ vectors.double())).to(vectors)


def with_footprints(axes: Tensor, maps: Iterable[Tensor], weights: Tensor, each: int) -> Tensor:
    """A rotation (d, d) whose columns are `axes` (d, k), then `each` more for every concept.

    Those are the shift of the mean cell, and the directions in which the concept adds the most
    variance: a small mark moves a few cells far, and the mean hardly at all.

    Args:
        maps: batches (b, d, h, w) of the n examples, in whitened space.
        weights: (k, n) `ClassAdjustment.concept_weights`.
    """
    columns = [axes.double()]
    if each:
        shifts, spreads = _moments(maps, weights)
        columns.append(shifts.mT)
        for spread in spreads if each > 1 else ():
            taken = torch.cat(columns, 1)
            rest = torch.linalg.qr(taken, mode="complete").Q[:, taken.shape[1] :]
            columns.append(rest @ torch.linalg.eigh(rest.mT @ spread @ rest)[1][:, 1 - each :])
    rotation, triangle = torch.linalg.qr(torch.cat(columns, 1), mode="complete")
    rotation[:, : axes.shape[1]] *= triangle.diagonal()[: axes.shape[1]].sign()
    return rotation


def _moments(batches: Iterable[Tensor], weights: Tensor) -> tuple[Tensor, Tensor]:
    """What each concept adds to a cell's mean, (k, d), and to its second moment, (k, d, d)."""
    shifts = spreads = weights.new_zeros(())
    seen = 0
    for batch in batches:
        own = weights[:, seen : seen + len(batch)].to(batch) / batch[0, 0].numel()
        cells = batch.movedim(1, -1).flatten(0, 2)
        by_cell = own.repeat_interleave(len(cells) // len(batch), 1)
        with full_precision(cells):
            shifts = shifts + by_cell @ cells
            spreads = spreads + torch.stack([cells.mT * row @ cells for row in by_cell])
        seen += len(batch)
    return shifts.double(), spreads.double()
