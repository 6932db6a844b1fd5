"""What methods are given to learn from. No test example passes through here."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from cwbench.api import ConceptModel, Features, Layout
from cwbench.api.readout import View, viewed
from cwbench.data.streams import Stream
from cwbench.records import ProtocolName
from cwbench.runner.workbench import Workbench
from cwbench.training.devices import own_share


@dataclass
class ConceptData:
    """The harness's `cwbench.api.TrainingData`. `limit` keeps only so many of each concept."""

    bench: Workbench
    seed: int
    limit: int | None = None

    @property
    def layout(self) -> Layout:
        return self.bench.layout

    @cached_property
    def known(self) -> Tensor:
        train = self.bench.examples.concept_train
        known = train.known.clone()
        if self.limit is not None:
            random = np.random.default_rng(self.seed)
            for concept, column in enumerate(train.labels.T):
                known[random.permutation(np.flatnonzero(column))[self.limit :], concept] = False
        return known

    @cached_property
    def labels(self) -> Tensor:
        return self.bench.examples.concept_train.labels & self.known

    def concept_batch(self, concept: int, step: int) -> Tensor:
        rows = np.random.default_rng([self.seed, step, concept]).permutation(self._rows_of[concept])
        return self.bench.training_pool[own_share(rows[: self.bench.budget.batch_size])]

    def mixed_batch(self, step: int) -> tuple[Tensor, Tensor, Tensor]:
        random, size = np.random.default_rng([self.seed, step]), self.bench.budget.batch_size
        concepts = (step + np.arange(size // 2)) % len(self._rows_of)
        chosen = [random.choice(self._rows_of[concept]) for concept in concepts]
        anything = random.integers(len(self.labels), size=size - len(chosen))
        rows = own_share(np.concatenate([chosen, anything]))
        inputs = self.bench.training_pool[rows]
        labels, known = (
            t[rows].to(inputs.device, non_blocking=True) for t in (self.labels, self.known)
        )
        return inputs, labels, known

    def main_batches(self, images: int) -> Iterator[tuple[Tensor, Tensor]]:
        objective = self.bench.objective
        rows = np.sort(np.random.default_rng(0).permutation(len(objective.labels))[:images])
        labels = objective.labels[rows].to(self.bench.device).split(self.bench.batch_size)
        return zip(objective.inputs.take(rows).batches(), labels, strict=True)

    def features(self, model: ConceptModel, view: View) -> Features:
        with model.frozen_statistics():
            # Large features pass through the cache, where they must not meet another model's.
            maps = self.bench.training_pool.through(model.maps, uuid.uuid4().hex)
            return self.for_fit(maps, view, "fair")

    def is_uniform(self, protocol: ProtocolName) -> bool:
        """Whether every row is a positive or a negative of every concept."""
        return protocol == "fair" and bool(self.known.all())

    def for_fit(
        self, maps: Stream, view: View, protocol: ProtocolName, concept: int | None = None
    ) -> Features:
        """All the concepts, or only one, from the `maps` of the training pool."""
        labels, known = self.labels, self.known
        groups = torch.from_numpy(self.bench.examples.concept_train.groups).long()
        background = np.arange(len(labels), len(maps))
        if protocol == "paper":
            # The only negatives are main images: half of the background moves into x.
            moved, background = np.array_split(background, 2)
            scenes = torch.zeros(len(moved), labels.shape[1], dtype=torch.bool)
            labels, known = torch.cat([labels, scenes]), torch.cat([labels, ~scenes])
            groups = torch.cat([groups, groups.max() + 1 + torch.arange(len(moved))])
        columns = list(range(labels.shape[1])) if concept is None else [concept]
        rows = np.flatnonzero(known[:, columns].any(1))
        if view == "pooled":
            maps = maps.through(partial(viewed, view=view), view).cached("Pooling the maps")
        x, rest = (maps.take(part).tensor("Reading the maps") for part in (rows, background))
        if view == "flat":
            x, rest = x.flatten(1), rest.flatten(1)
        names = tuple(self.layout.concepts[column] for column in columns)
        return Features(
            x, labels[rows][:, columns], rest, groups[rows], known[rows][:, columns], names
        )

    @cached_property
    def _rows_of(self) -> list[np.ndarray]:
        return [np.flatnonzero(column) for column in self.labels.T]
