"""Takes the backbone through the training stages, and keeps each outcome in the cache.

Methods can reach this module's objects, so they hold training data only.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from cwbench.api import ConceptModel, Images
from cwbench.data.streams import Stream
from cwbench.engine.keys import DESCRIPTIVE, fields_of, key_of
from cwbench.engine.prefix import Cut, FrozenPrefix, ImageReader, Normalise, channels_last
from cwbench.engine.rows import Rows
from cwbench.records import Protocol
from cwbench.support.errors import UserError
from cwbench.support.files import digest
from cwbench.training import stages
from cwbench.training.augmentation import Augmented
from cwbench.training.budget import Budget
from cwbench.training.devices import seed_everything
from cwbench.training.states import claim
from cwbench.training.trainer import BudgetTrainer, Objective, check_not_ruined

Adapt = Callable[[nn.Module, BudgetTrainer], tuple[ConceptModel, dict[str, Any]]]
"""Trains a copy of the suffix. It returns the model, and what the harness saw meanwhile."""


@dataclass(frozen=True)
class Trained:
    model: ConceptModel
    key: str
    counts: dict[str, int]
    observed: dict[str, Any] = field(default_factory=dict)
    """What the harness saw an intrinsic method do. Empty for a plain network."""


class _NoTrainer(BudgetTrainer):
    """For a protocol that trains nothing."""

    def train(self, *args: Any, **kwargs: Any) -> None:
        raise UserError("It trains the network, which --protocol frozen does not allow.")


@dataclass
class Networks:
    """The networks that one backbone and one set of main training images give."""

    cut: Cut
    reader: ImageReader
    main: Rows
    classes: int
    balanced: bool
    budget: Budget
    protocol: Protocol
    may_train: bool = field(default=True, metadata=DESCRIPTIVE)
    """False: take what the cache has, add nothing to it, and refuse the rest."""
    _plain: dict[int, Trained] = field(default_factory=dict, init=False, metadata=DESCRIPTIVE)

    @cached_property
    def prefix(self) -> FrozenPrefix:
        return FrozenPrefix(self.cut, self._halves[0], self.reader.device, self.may_train)

    @cached_property
    def main_images(self) -> Stream:
        """The suffix's inputs for the whole collection that the main training rows are from."""
        return self.prefix.cached(self.reader(self.main.images), "main training images")

    @cached_property
    def objective(self) -> Objective:
        return self._objective(self.main_images)

    @cached_property
    def start(self) -> Trained:
        """The suffix as every method gets it: BatchNorm settled, and the head fitted."""
        backbone, suffix = self.cut.backbone, copy.deepcopy(self._halves[1])
        # Training from scratch magnifies rounding errors, so name what it gave here.
        weights = None if backbone.pretrained else self.pretrained.state_dict()
        key = key_of(self._before_cut, self.prefix.key, weights)
        if self.protocol.trains:
            settle = partial(stages.settle_batchnorm, objective=self.objective)
            suffix = self._stage(digest(key, "settled"), settle, suffix)
        else:
            key = digest(key, "untouched")
        if backbone.pretrained and backbone.needs_head and backbone.head:
            fit = partial(stages.fit_head, objective=self.objective, head=backbone.head)
            # Settling keeps the function, so one head serves every cut.
            stage = "head" if self.protocol.trains else "untouched head"
            if self.cut.prefix_dtype != "float32":
                stage = digest(stage, self.prefix.key)  # The rounding depends on the cut.
            suffix = self._stage(digest(self._before_cut, stage), fit, suffix, backbone.head)
        return Trained(self._at_site(suffix).eval(), key, {"steps": 0})

    def augmented(self, rows: np.ndarray, *parts: Images) -> Augmented | None:
        """These rows of these collections for training batches, if the budget augments them."""
        if not (self.budget.augment and self.protocol.trains):
            return None
        reader = self.reader
        # Crops come from the margin too, at the resolution that the central crop has.
        size = round(reader.size / min(1, reader.framing.crop_ratio))
        whole = replace(reader, size=size, framing=replace(reader.framing, crop_ratio=1.0))
        pixels = whole(*parts).take(rows).cached("Decoding the images to augment", "images")
        return Augmented(pixels, self.cut.example().shape[2:], self.prefix.module)

    def plain(self, seed: int) -> Trained:
        """The network that the post-hoc methods read."""

        def train(net: nn.Module, trainer: BudgetTrainer) -> tuple[ConceptModel, dict[str, Any]]:
            trainer.train(net)
            check_not_ruined(self.start.model, net, self.objective)
            return self._at_site(net), {}

        if not self.protocol.trains_plain:
            return self.start
        if seed not in self._plain:
            label = "Training the plain network"
            self._plain[seed] = self.trained(None, seed, label, self._at_site, train)
        return self._plain[seed]

    def trained(
        self,
        inputs: object,
        seed: int,
        label: str,
        build: Callable[[nn.Module], ConceptModel],
        adapt: Adapt,
    ) -> Trained:
        """A copy of `start` after `adapt`. From the cache, the weights are loaded into `build`.

        `inputs` is all that `adapt` depends on, besides this object and the seed.
        """
        key = key_of(self, self.start.key, seed, inputs)
        net = copy.deepcopy(self.start.model.net)

        def plain() -> tuple[nn.Module, dict[str, int]]:
            return self.plain(seed).model.net, self.plain(seed).counts

        with claim(key) as slot:
            seed_everything(seed)
            if saved := slot.load():
                model, counts, observed = build(net), saved["counts"], saved["observed"]
                model.load_state_dict(saved["weights"])
            else:
                self._require_training()
                kind = BudgetTrainer if self.protocol.trains else _NoTrainer
                trainer = kind(self.objective, self.budget, seed, key, label, plain)
                trainer.augmented = self.augmented(self.main.rows, self.main.images)
                (model, observed), counts = adapt(net, trainer), trainer.counts
                slot.save(model.state_dict(), counts=counts, observed=observed)
        return Trained(model.to(self.reader.device).eval(), key, counts, observed)

    @cached_property
    def pretrained(self) -> nn.Module:
        """A copy of the backbone on the device, trained first if its weights are random."""
        backbone, device = self.cut.backbone, self.reader.device
        net = channels_last(copy.deepcopy(backbone.net).to(device), self.cut.example().to(device))
        if backbone.pretrained:
            return net
        key = digest(self._before_cut, "pretrained")

        def pretrain(net: nn.Module) -> nn.Module:
            pixels = self.reader(self.main.images).cached("Decoding the main images", "images")
            normalised = pixels.through(Normalise(backbone.preprocessing).to(device), "scaled")
            return stages.pretrain(net, self._objective(normalised), self.budget.pretraining, key)

        return self._stage(key, pretrain, net)

    @cached_property
    def _halves(self) -> tuple[nn.Module, nn.Module]:
        return self.cut.halves(self.pretrained)

    @cached_property
    def _before_cut(self) -> str:
        """The key of the stages that every site, budget and protocol shares."""
        shared, backbone = fields_of(self, without=("cut", "budget", "protocol")), self.cut.backbone
        pretraining = None if backbone.pretrained else self.budget.pretraining
        return key_of(Networks, shared, backbone, pretraining)

    def _stage(
        self, key: str, stage: Callable[[nn.Module], nn.Module], net: nn.Module, part: str = ""
    ) -> nn.Module:
        """`stage(net)`, from the cache if it is there. The stage changes only the module `part`."""
        with claim(key) as slot:
            if saved := slot.load():
                net.get_submodule(part).load_state_dict(saved["weights"])
            else:
                self._require_training()
                net = stage(net)
                slot.save(net.get_submodule(part).state_dict())
        return net

    def _objective(self, images: Stream) -> Objective:
        labels = self.main.labels
        counts = torch.bincount(labels, minlength=self.classes).clamp(min=1)
        weights = len(labels) / (len(counts) * counts)
        return Objective(images.take(self.main.rows), labels, weights if self.balanced else None)

    def _at_site(self, net: nn.Module) -> ConceptModel:
        return ConceptModel(net, self.cut.layer, nn.Identity())

    def _require_training(self) -> None:
        if not self.may_train:
            raise UserError(
                "The run's trained network is neither beside its record nor in the cache. "
                "Add --train to train it again, which takes about as long as the run did."
            )
