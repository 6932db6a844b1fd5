"""What methods are given to learn from. No test example can be reached from here."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwbench.api import ConceptModel, Features, Layout
from cwbench.api.method import MainLabels
from cwbench.api.readout import View, viewed
from cwbench.data.streams import Stream
from cwbench.records import Supervision
from cwbench.runner.pairs import PairedInputs
from cwbench.runner.selection import TrainingRows
from cwbench.runner.trained_networks import Networks
from cwbench.support.errors import UserError
from cwbench.training.devices import in_float32, own_share


@dataclass(frozen=True)
class TrainingSet:
    """The training images as inputs of the suffix, shared by all methods."""

    rows: TrainingRows
    networks: Networks
    layout: Layout
    pairs: PairedInputs | None = None

    @cached_property
    def pool(self) -> Stream:
        """The concept examples, then the background."""
        concepts, background, networks = self.rows.concepts, self.rows.background, self.networks
        # Where nothing is trained, most main images are never needed.
        if networks.protocol.trains and concepts.images.digest() == background.images.digest():
            return networks.main_images.take(np.concatenate([concepts.rows, background.rows]))
        rows = np.concatenate([concepts.rows, len(concepts.images) + background.rows])
        pixels = networks.reader(concepts.images, background.images).take(rows)
        return networks.prefix.cached(pixels, "concept training images")


class _WatchedFeatures(Features):
    """Notes whether a method looked at the labels, or copied them."""

    labels_read = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("y", "__dict__", "__reduce_ex__"):
            object.__setattr__(self, "labels_read", True)
        return super().__getattribute__(name)


@dataclass(frozen=True)
class _Labelled:
    """The first n rows of the pool, which are those that have concept labels."""

    y: Tensor
    known: Tensor
    groups: Tensor
    classes: Tensor | None


@dataclass
class MethodData:
    """One fit's `cwbench.api.TrainingData`. `limit` keeps only so many examples of each concept.

    A loss asks for its batches under autocast, which must not reach the frozen layers or the cache.
    """

    _training: TrainingSet
    seed: int
    limit: int | None = None
    left_out: np.ndarray | None = None
    """(n,) True for the concept examples that this fit goes without."""
    _seen: set[Supervision] = field(default_factory=set, init=False)

    @property
    def layout(self) -> Layout:
        return self._training.layout

    @property
    def supervision(self) -> Supervision:
        """The most that the method has asked for so far."""
        return "pairs" if "pairs" in self._seen else "labels" if self._seen else "none"

    @property
    def is_uniform(self) -> bool:
        """Whether every row is a positive or a negative of every concept."""
        known = self._labelled.known
        if self.left_out is not None:
            known = known[np.setdiff1d(np.arange(len(known)), np.flatnonzero(self.left_out))]
        return bool(known.all())

    @in_float32()
    def concept_batch(self, concept: int, step: int) -> Tensor:
        self._seen.add("labels")
        rows = np.random.default_rng([self.seed, step, concept]).permutation(self._rows_of[concept])
        return self._training.pool[own_share(rows[: self._batch_size])]

    @in_float32()
    def mixed_batch(self, step: int) -> tuple[Tensor, Tensor, Tensor]:
        self._seen.add("labels")
        random, labelled = np.random.default_rng([self.seed, step]), self._labelled
        concepts = (step + np.arange(self._batch_size // 2)) % len(self._rows_of)
        chosen = [random.choice(self._rows_of[concept]) for concept in concepts]
        usable = np.flatnonzero(labelled.known.any(1))
        anything = random.choice(usable, self._batch_size - len(chosen))
        rows = own_share(np.concatenate([chosen, anything]))
        inputs = self._training.pool[rows]
        y, known = (t[rows].to(inputs.device) for t in (labelled.y, labelled.known))
        return inputs, y, known

    def main_batches(self, images: int) -> Iterator[tuple[Tensor, Tensor]]:
        objective = self._training.networks.objective
        rows = np.sort(np.random.default_rng(0).permutation(len(objective.labels))[:images])
        inputs = objective.inputs.take(rows)
        labels = objective.labels[rows].to(inputs.device).split(inputs.batch_size)
        return zip(inputs.batches(), labels, strict=True)

    def main_labels(self) -> MainLabels:
        self._seen.add("labels")
        rows, labelled = self._training.rows, self._labelled
        places = torch.from_numpy(rows.main.places_in(rows.concepts))
        known = labelled.known[places] & (places >= 0)[:, None]
        return MainLabels(rows.main.labels.clone(), labelled.y[places] & known, known)

    @in_float32()
    def pairs(self, concept: int, step: int) -> tuple[Tensor, Tensor]:
        if (pairs := self._training.pairs) is None:
            raise UserError("This task has no pairs of images that differ in one concept.")
        self._seen.add("pairs")
        random = np.random.default_rng([self.seed, step, concept])
        # Every process gets the whole batch, since a method may use it outside the trainer.
        rows = random.permutation(len(pairs.clean))[: self._batch_size]
        return pairs.inputs(None)[rows], pairs.inputs(concept)[rows]

    @in_float32()
    def features(self, model: ConceptModel, view: View) -> Features:
        self._seen.add("labels")
        with model.frozen_statistics():
            # Large features pass through the cache, where they must not meet another model's.
            return self.for_fit(self._training.pool.through(model.maps, uuid.uuid4().hex), view)

    def for_fit(self, maps: Stream, view: View, concept: int | None = None) -> _WatchedFeatures:
        """All the concepts, or only one, from the `maps` of the pool."""
        labelled, (rows, columns) = self._labelled, self._rows_and_columns(concept)
        background = np.arange(len(labelled.y), len(maps))
        if view == "pooled":
            maps = maps.through(partial(viewed, view=view), view).cached("Pooling the maps")
        x, rest = (maps.take(part).tensor("Reading the maps") for part in (rows, background))
        if view == "flat":
            x, rest = x.flatten(1), rest.flatten(1)
        return _WatchedFeatures(
            x,
            labelled.y[rows][:, columns],
            rest,
            labelled.groups[rows],
            labelled.known[rows][:, columns],
            tuple(self.layout.concepts[column] for column in columns),
            None if labelled.classes is None else labelled.classes[rows],
        )

    def labelled_maps(self, maps: Stream, concept: int | None) -> tuple[Stream, Tensor, Tensor]:
        """The `x`, `y` and `known` of `for_fit`, for the harness's own use."""
        self._seen.add("labels")
        labelled, (rows, columns) = self._labelled, self._rows_and_columns(concept)
        return maps.take(rows), labelled.y[rows][:, columns], labelled.known[rows][:, columns]

    def _rows_and_columns(self, concept: int | None) -> tuple[np.ndarray, list[int]]:
        known = self._labelled.known
        columns = list(range(known.shape[1])) if concept is None else [concept]
        return np.flatnonzero(known[:, columns].any(1)), columns

    @property
    def _batch_size(self) -> int:
        return self._training.networks.budget.batch_size

    @cached_property
    def _labelled(self) -> _Labelled:
        rows = self._training.rows
        known = rows.concepts.known.clone()
        if self.limit is not None:
            random = np.random.default_rng(self.seed)
            for concept, column in enumerate(rows.concepts.labels.T):
                known[random.permutation(np.flatnonzero(column))[self.limit :], concept] = False
        if self.left_out is not None:
            known[self.left_out] = False
        y, groups = rows.concepts.labels & known, torch.from_numpy(rows.concepts.groups).long()
        if not self._training.networks.protocol.main_negatives:
            return _Labelled(y, known, groups, rows.concept_classes)
        if (given := rows.concepts.negatives) is not None:
            return _Labelled(y, y | known & given[:, None], groups, rows.concept_classes)
        # Half of the background serves as the only negatives, except of what it is known to show.
        shown = rows.background.labels[: (len(rows.background) + 1) // 2]
        main_classes = rows.main.labels[rows.background.places_in(rows.main)[: len(shown)]]
        return _Labelled(
            torch.cat([y, torch.zeros_like(shown)]),
            torch.cat([y, ~shown]),
            torch.cat([groups, groups.max() + 1 + torch.arange(len(shown))]),
            None if (own := rows.concept_classes) is None else torch.cat([own, main_classes]),
        )

    @cached_property
    def _rows_of(self) -> list[np.ndarray]:
        return [np.flatnonzero(column) for column in self._labelled.y.T]
