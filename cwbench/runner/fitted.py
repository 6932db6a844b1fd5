"""A method that is ready to be scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from cwbench.api import Boxes, ConceptMethod, ConceptModel, Method, Readout
from cwbench.api.metric import Representation
from cwbench.nn.moments import population_moments
from cwbench.records import Facts
from cwbench.runner import contract
from cwbench.runner.experiment import Experiment
from cwbench.runner.planted import PlantedTest
from cwbench.runner.site_outputs import SiteOutputs
from cwbench.runner.training_data import MethodData
from cwbench.training.devices import seed_everything

if TYPE_CHECKING:
    from cwbench.runner.fitting import Fitter

_GRADIENT_IMAGES = 50
_TRIAL_IMAGES = 8


@dataclass
class Fitted:
    """Metrics get it as `Evidence.fitted`."""

    fitter: "Fitter"
    method: ConceptMethod
    data: MethodData
    outputs: SiteOutputs
    readout: Readout
    observed: dict[str, Any]
    """The `network` and `supervision` of its `Facts`."""
    parts: Sequence[Readout] = field(default_factory=list)
    """What each call of a post-hoc method's `fit` returned."""
    oracle: bool = False

    @property
    def experiment(self) -> Experiment:
        return self.fitter.experiment

    @cached_property
    def model(self) -> ConceptModel:
        network = self.outputs.network.model
        return ConceptModel(network.net, network.layer, self.readout).eval()

    @cached_property
    def trial_maps(self) -> Tensor:
        """The maps of a few training examples."""
        pool = self.experiment.training.pool
        with torch.no_grad():
            return self.model.maps(pool[np.arange(min(len(pool), _TRIAL_IMAGES))])

    @cached_property
    def axes_per_concept(self) -> int:
        return contract.editable_axes(self.readout, self.trial_maps)

    @property
    def facts(self) -> Facts:
        return Facts(**self.observed, axes_per_concept=self.axes_per_concept)

    @torch.no_grad()
    def test(self) -> tuple[np.ndarray, np.ndarray]:
        """The test examples' scores (n, k) and averaged maps (n, d)."""
        scores, vectors = [], []
        for maps in self.outputs.test_maps.batches(f"Scoring {self.method.name}"):
            vectors.append(maps.mean((2, 3)).cpu())
            shape = len(maps), len(self.data.layout.concepts)
            scores.append(contract.checked_scores(self.method, self.readout(maps), shape).cpu())
        return torch.cat(scores).double().numpy(), torch.cat(vectors).double().numpy()

    @torch.no_grad()
    def own_space(self) -> Representation | None:
        """The test set in the method's space, unless that is the site's output."""
        if not self.readout.has_own_space:
            return None
        examples = map(self.readout.in_space, self.outputs.test_maps.batches())
        vectors = torch.cat([maps.mean((2, 3)).cpu() for maps in examples])
        main = map(self.model.maps, self.experiment.main_test.batches("Reading the method's space"))
        moments = population_moments(map(self.readout.in_space, main), alone=True)
        return Representation(*(tensor.double().cpu().numpy() for tensor in (vectors, *moments)))

    @cached_property
    def planted(self) -> PlantedTest | None:
        if self.experiment.planted is None:
            return None
        editable = self.axes_per_concept > 0
        return PlantedTest(self.outputs, self.model, self.readout, editable, self.data.seed)

    @cached_property
    def boxes(self) -> Boxes | None:
        splits, selection = self.experiment.splits, self.experiment.selection
        if splits.boxes is None or selection.validation:
            return None
        concepts = selection.concepts
        columns = [concepts.index(name) if name in concepts else -1 for name in splits.bank]
        return replace(splits.boxes, concept=torch.tensor(columns)[splits.boxes.concept])

    def inputs(
        self, split: Literal["concepts", "main", "boxes"], rows: Sequence[int] | np.ndarray
    ) -> Iterator[Tensor]:
        experiment, networks = self.experiment, self.experiment.networks
        if split == "boxes":
            assert self.boxes is not None
            # Boxes are shares of the whole photograph, so nothing is cropped away.
            images = networks.prefix(replace(networks.reader, crop_ratio=1)(self.boxes.images))
        else:
            images = experiment.main_test if split == "main" else experiment.concept_test
        return images.take(rows).batches()

    def refit(self, seed_offset: int = 0, examples: int | None = None) -> np.ndarray:
        return self.fitter.fit(self.method, self.data.seed + seed_offset, examples).test()[0]

    def attribute(self) -> list[dict[str, list[float]]] | None:
        method = self.method
        if not isinstance(method, Method) or type(method).attribute is Method.attribute:
            return None
        # An account of a class needs all the concepts at once, whatever negatives they had.
        train = self.data.for_fit(self.outputs.training_maps, method.view)
        seed_everything(self.data.seed)
        gradients = map(self._gradients, range(self.data.layout.classes))
        return method.attribute(train, list(self.parts), gradients)

    def _gradients(self, target: int) -> Tensor:
        """Of a class's logit at the site, on test images of the class, (m, d, h, w)."""
        labels = self.experiment.selection.test.main.labels
        rows, leaves, gradients = np.flatnonzero(labels == target), [], []

        def leaf(maps: Tensor) -> Tensor:
            leaves.append(maps.detach().requires_grad_())
            return leaves[-1]

        with self.model.editing(leaf), torch.enable_grad():
            for batch in self.inputs("main", rows[:_GRADIENT_IMAGES]):
                logit = self.model(batch)[:, target].sum()
                gradients.append(torch.autograd.grad(logit, leaves.pop())[0].cpu())
        return torch.cat(gradients) if gradients else torch.empty(0)
