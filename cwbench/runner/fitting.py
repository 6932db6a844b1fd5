"""Fitting a method of either family, and scoring the test examples with it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from cwbench.api import Boxes, ConceptMethod, ConceptModel, IntrinsicMethod, Method, Readout
from cwbench.api.readout import SideBySide
from cwbench.plugins.code import source_digest
from cwbench.records.statistics import weighted_auc
from cwbench.runner.contract import checked_model, checked_readout, checked_scores
from cwbench.runner.space import Space
from cwbench.runner.training_data import ConceptData
from cwbench.runner.workbench import Workbench
from cwbench.training.devices import seed_everything
from cwbench.training.trainer import BudgetTrainer

_GRADIENT_IMAGES = 50


@dataclass
class Fitter:
    """Fits methods on one workbench. The post-hoc ones share a network for each seed."""

    bench: Workbench
    _spaces: dict[int, Space] = field(default_factory=dict)

    @torch.enable_grad()
    def fit(self, method: ConceptMethod, seed: int, limit: int | None = None) -> "Fitted":
        data = ConceptData(self.bench, seed, limit)
        if isinstance(method, IntrinsicMethod):
            space = self._adapted(method, data)
            return Fitted(self, method, data, space, space.model.readout)
        assert isinstance(method, Method)
        protocol = self.bench.protocol
        space = self._plainly_trained(seed) if protocol == "fair" else self._untrained
        together = method.joint or data.is_uniform(protocol)
        parts, oracle = {}, False
        for concept in [None] if together else range(len(data.layout.concepts)):
            train = data.for_fit(space.training_maps, method.view, protocol, concept)
            seed_everything(seed, concept or 0)
            readout = checked_readout(method, method.fit(train), train).to(self.bench.device)
            if readout.oracle:
                readout, oracle = _best_on_test(readout, space, concept), True
            parts[concept] = readout
        whole = parts[None] if together else SideBySide(list(parts.values()))
        return Fitted(self, method, data, space, whole, parts, oracle)

    @cached_property
    def _untrained(self) -> Space:
        return Space(self.bench, self._at_site(self.bench.back), self.bench.key, {"steps": 0}, True)

    def _plainly_trained(self, seed: int) -> Space:
        """The network given the same training as the intrinsic methods get, and nothing else."""

        def train(net: nn.Module, trainer: BudgetTrainer) -> ConceptModel:
            trainer.train(net)
            return self._at_site(net)

        if seed not in self._spaces:
            label = "Training the unmodified network"
            trained = self.bench.trained(None, seed, label, self._at_site, train)
            self._spaces[seed] = Space(self.bench, *trained, shared=True)
        return self._spaces[seed]

    def _at_site(self, net: nn.Module) -> ConceptModel:
        return ConceptModel(net, self.bench.layer, nn.Identity())

    def _adapted(self, method: IntrinsicMethod, data: ConceptData) -> Space:
        bench, examples = self.bench, self.bench.examples
        identity = (
            source_digest(type(method)),
            method.model_dump(mode="json"),
            examples.concept_train.digest(),
            examples.concepts,
            data.limit,
        )

        def adapt(net: nn.Module, trainer: BudgetTrainer) -> ConceptModel:
            trainer.unmodified = lambda: self._plainly_trained(data.seed).model.net
            return checked_model(method, method.adapt(net, bench.layer, data, trainer))

        trained = bench.trained(
            identity,
            data.seed,
            f"Training {method.name}",
            lambda net: method.build(net, bench.layer, bench.layout),
            adapt,
        )
        return Space(bench, *trained, shared=False)


def _best_on_test(candidates: Readout, space: Space, concept: int | None) -> Readout:
    """The oracle's choice, made here so that no method ever sees test data."""
    assert candidates.directions is not None
    test = space.bench.examples.concept_test
    scores = torch.cat([candidates(maps).cpu() for maps in space.test_maps.batches()]).numpy()
    best = []
    for j in range(test.labels.shape[1]) if concept is None else [concept]:
        labels, known = test.labels[:, j].numpy(), test.known[None, :, j].numpy()
        best.append(int(np.argmax([weighted_auc(column, labels, known) for column in scores.T])))
    directions = candidates.directions[best]
    return Readout(directions, view=candidates.view, activation=candidates.activation)


@dataclass
class Fitted:
    """A method ready to be scored. It is also the `Lab` that metrics get."""

    fitter: Fitter
    method: ConceptMethod
    data: ConceptData
    space: Space
    readout: Callable[[Tensor], Tensor]
    parts: dict[int | None, Readout] = field(default_factory=dict)
    """What each call of a post-hoc method's `fit` returned, by concept; None for all at once."""
    oracle: bool = False

    @cached_property
    def model(self) -> ConceptModel:
        return ConceptModel(self.space.model.net, self.space.model.layer, self.readout).eval()

    @torch.no_grad()
    def test(self) -> tuple[np.ndarray, np.ndarray]:
        """The test examples' scores (n, k) and averaged maps (n, d)."""
        scores, vectors = [], []
        for maps in self.space.test_maps.batches(f"Scoring {self.method.name}"):
            vectors.append(maps.mean((2, 3)).cpu())
            shape = len(maps), len(self.data.layout.concepts)
            scores.append(checked_scores(self.method, self.model.readout(maps), shape).cpu())
        return torch.cat(scores).double().numpy(), torch.cat(vectors).double().numpy()

    @cached_property
    def boxes(self) -> Boxes | None:
        bench = self.space.bench
        if (boxes := bench.splits.boxes) is None or bench.examples.validation:
            return None
        concepts = bench.examples.concepts
        columns = [concepts.index(name) if name in concepts else -1 for name in bench.splits.bank]
        return replace(boxes, concept=torch.tensor(columns)[boxes.concept])

    def inputs(
        self, split: Literal["concepts", "main", "boxes"], rows: Sequence[int] | np.ndarray
    ) -> Iterator[Tensor]:
        bench = self.space.bench
        if split == "boxes":
            assert self.boxes is not None
            return bench.fronted(bench.pixels(self.boxes.images)).take(rows).batches()
        return (bench.main_test if split == "main" else bench.concept_test).take(rows).batches()

    def refit(self, seed_offset: int = 0, examples: int | None = None) -> np.ndarray:
        return self.fitter.fit(self.method, self.data.seed + seed_offset, examples).test()[0]

    def attribute(self) -> list[dict[str, list[float]]] | None:
        method, bench = self.method, self.space.bench
        if not isinstance(method, Method) or type(method).attribute is Method.attribute:
            return None
        # An account of a class needs all the concepts at once, whatever negatives they had.
        train = self.data.for_fit(self.space.training_maps, method.view, bench.protocol)
        seed_everything(self.data.seed)
        gradients = map(self._gradients, range(bench.layout.classes))
        return method.attribute(train, list(self.parts.values()), gradients)

    def _gradients(self, target: int) -> Tensor:
        """Of a class's logit at the site, on test images of the class, (m, d, h, w)."""
        labels = self.space.bench.examples.main_test.labels
        rows, leaves, gradients = np.flatnonzero(labels == target), [], []

        def leaf(maps: Tensor) -> Tensor:
            leaves.append(maps.detach().requires_grad_())
            return leaves[-1]

        with self.model.editing(leaf), torch.enable_grad():
            for batch in self.inputs("main", rows[:_GRADIENT_IMAGES]):
                logit = self.model(batch)[:, target].sum()
                gradients.append(torch.autograd.grad(logit, leaves.pop())[0].cpu())
        return torch.cat(gradients) if gradients else torch.empty(0)
