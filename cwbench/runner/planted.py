"""What the control metrics get on a task with planted concepts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cwbench.api import ConceptModel, Readout
from cwbench.records.statistics import resample
from cwbench.runner.pairs import PairedInputs
from cwbench.runner.site_outputs import SiteOutputs
from cwbench.runner.trained_networks import Trained
from cwbench.support.files import digest

_LEVEL_EXAMPLES = 1000


@dataclass(eq=False)
class PlantedTest:
    """The harness's `cwbench.api.metric.PlantedEvidence`, for one fitted method."""

    outputs: SiteOutputs
    model: ConceptModel
    readout: Readout
    editable: bool
    seed: int
    _read: dict[tuple[str, int | None], np.ndarray] = field(default_factory=dict, init=False)

    @property
    def shortcuts(self) -> Mapping[int, int]:
        experiment = self.outputs.experiment
        assert experiment.planted is not None
        concepts, roles = experiment.selection.concepts, experiment.planted.shortcuts
        return {j: roles[name] for j, name in enumerate(concepts) if name in roles}

    @cached_property
    def classes(self) -> np.ndarray:
        return self.outputs.experiment.test_pairs.clean.labels.numpy()

    @cached_property
    def weights(self) -> np.ndarray:
        experiment = self.outputs.experiment
        return resample(experiment.test_pairs.clean.groups, experiment.protocol)

    def inputs(self, concept: int | None, rows: np.ndarray) -> Iterator[Tensor]:
        return self.outputs.experiment.test_pairs.inputs(concept).take(rows).batches()

    def logits(self, concept: int | None) -> np.ndarray:
        return self._logits(self.outputs.network, self.outputs.experiment.test_pairs, concept)

    def ceiling_logits(self, concept: int | None) -> np.ndarray:
        experiment = self.outputs.experiment
        with torch.enable_grad():
            network = experiment.unbiased_networks.control(self.seed)
        return self._logits(network, experiment.unbiased_test_pairs, concept)

    def training_maps(self) -> Iterator[tuple[Tensor, Tensor]]:
        examples = self.outputs.experiment.selection.train.concepts
        negative = examples.known & ~examples.labels
        order = np.random.RandomState(0).permutation(len(examples))
        rows = np.unique(
            np.concatenate(
                [order[column[order]][:_LEVEL_EXAMPLES] for column in negative.numpy().T]
            )
        )
        maps = self.outputs.training_maps.take(rows)
        return zip(maps.batches(), negative[rows].split(maps.batch_size), strict=True)

    def _logits(self, network: Trained, pairs: PairedInputs, concept: int | None) -> np.ndarray:
        if (key := (network.key, concept)) not in self._read:
            stream = pairs.inputs(concept).through(network.model, digest(network.key, "logits"))
            logits = stream.cached("Testing the pairs").tensor("Reading the logits")
            self._read[key] = logits.double().numpy()
        # A copy, since all the metrics read these.
        return self._read[key].copy()
