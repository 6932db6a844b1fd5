"""Fitting a method of either family, and observing what it does meanwhile."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cwbench.api import ConceptMethod, ConceptModel, Dictionary, IntrinsicMethod, Method, Readout
from cwbench.api.readout import SideBySide, as_readout
from cwbench.plugins.code import source_digest
from cwbench.records.statistics import weighted_auc
from cwbench.runner import contract
from cwbench.runner.experiment import Experiment
from cwbench.runner.fitted import Fitted
from cwbench.runner.matching import match
from cwbench.runner.site_outputs import SiteOutputs
from cwbench.runner.training_data import MethodData
from cwbench.training.devices import seed_everything
from cwbench.training.trainer import BudgetTrainer

_COMPARED_IMAGES = 32


@dataclass
class Fitter:
    """Fits methods in one experiment. The post-hoc ones share a network for each seed."""

    experiment: Experiment
    _controls: dict[str, SiteOutputs] = field(default_factory=dict)

    @torch.enable_grad()
    def fit(
        self,
        method: ConceptMethod,
        seed: int,
        limit: int | None = None,
        left_out: np.ndarray | None = None,
    ) -> Fitted:
        """`limit` keeps only so many examples of each concept. `left_out` masks some of them."""
        data = MethodData(self.experiment.training, seed, limit, left_out)
        if isinstance(method, IntrinsicMethod):
            return self._adapt(method, data)
        assert isinstance(method, Method)
        return self._probe(method, data)

    def _probe(self, method: Method, data: MethodData) -> Fitted:
        control = self.experiment.networks.control(data.seed)
        outputs = self._controls.setdefault(
            control.key, SiteOutputs(self.experiment, control, shared=True)
        )
        example = outputs.training_maps[np.arange(2)]
        together = method.joint or data.is_uniform
        parts, oracle, labels_read = [], False, False
        for concept in [None] if together else range(len(data.layout.concepts)):
            train = data.for_fit(outputs.training_maps, method.view, concept)
            seed_everything(data.seed, concept or 0)
            readout = contract.checked_readout(method, method.fit(train), train.concepts, example)
            if isinstance(readout, Dictionary):
                match(readout, *data.labelled_maps(outputs.training_maps, concept))
            if readout.oracle:
                readout, oracle = _best_on_test(readout, outputs, concept), True
            parts.append(readout)
            labels_read |= train.labels_read or oracle
        contract.check_one_space(method, parts, example)
        whole = parts[0] if together else SideBySide(parts)
        supervision = "labels" if labels_read else "none"
        observed = {"network": "frozen", "supervision": supervision}
        return Fitted(self, method, data, outputs, whole, observed, parts, oracle)

    def _adapt(self, method: IntrinsicMethod, data: MethodData) -> Fitted:
        networks, selection = self.experiment.networks, self.experiment.selection
        layer = networks.cut.layer
        identity = (
            source_digest(type(method)),
            method.model_dump(mode="json"),
            selection.train.concepts.digest(),
            selection.concepts,
            networks.protocol.name,
            data.limit,
            *([] if data.left_out is None else [data.left_out.tolist()]),
        )

        def adapt(net: nn.Module, trainer: BudgetTrainer) -> tuple[ConceptModel, dict[str, Any]]:
            model = contract.checked_model(method, method.adapt(net, layer, data, trainer))
            given = networks.control(data.seed) if trainer.plain else networks.start
            inputs = networks.objective.inputs
            same = _same_logits(
                model, given.model, inputs[np.arange(len(inputs))[:_COMPARED_IMAGES]]
            )
            return model, {
                "network": "frozen" if same else "trained",
                "supervision": data.supervision,
            }

        trained = networks.trained(
            identity,
            data.seed,
            f"Training {method.name}",
            lambda net: method.build(net, layer, data.layout),
            adapt,
        )
        with torch.no_grad():
            example = trained.model.maps(self.experiment.training.pool[np.arange(2)])
        readout = as_readout(trained.model.readout)
        contract.check_shapes(method, readout, selection.concepts, example)
        outputs = SiteOutputs(self.experiment, trained, shared=False)
        return Fitted(self, method, data, outputs, readout, trained.observed)


@torch.no_grad()
def _same_logits(model: nn.Module, other: nn.Module, inputs: Tensor) -> bool:
    ours, theirs = model.to(inputs.device).eval()(inputs), other(inputs)
    # Whitening there and back costs a few digits.
    tolerance = 1e-3 * float(theirs.abs().max())
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=0, atol=tolerance)


def _best_on_test(candidates: Readout, outputs: SiteOutputs, concept: int | None) -> Readout:
    """The oracle's choice, made here so that no method ever sees test data."""
    assert candidates.directions is not None
    test = outputs.experiment.selection.test.concepts
    scores = torch.cat([candidates(maps).cpu() for maps in outputs.test_maps.batches()]).numpy()
    best = []
    for j in range(test.labels.shape[1]) if concept is None else [concept]:
        labels, known = test.labels[:, j].numpy(), test.known[None, :, j].numpy()
        best.append(int(np.argmax([weighted_auc(column, labels, known) for column in scores.T])))
    return candidates.selected(best)
