"""What all the methods of a request share: the examples, the network and its cached front."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from cwbench.api import ConceptModel, Images, Layout, Splits
from cwbench.backbones import Backbone, split
from cwbench.backbones.digests import tensors_digest
from cwbench.data.streams import Stream
from cwbench.records import ProtocolName
from cwbench.runner.examples import Examples, Rows
from cwbench.runner.network import Normalise, channels_last
from cwbench.support.errors import UserError
from cwbench.support.files import digest
from cwbench.training.budget import Budget
from cwbench.training.devices import seed_everything
from cwbench.training.head import fit_head
from cwbench.training.states import claim, peek
from cwbench.training.trainer import BudgetTrainer, Objective

RECIPE = 1
"""Part of every key and run id. Raise it when a change to the harness changes its numbers."""

_PRETRAINING_RATE = 0.1


@dataclass
class Workbench:
    """Nothing long happens until a stream or a network is asked for."""

    splits: Splits
    examples: Examples
    backbone: Backbone
    layer: str
    budget: Budget
    protocol: ProtocolName
    balanced: bool
    device: torch.device
    batch_size: int

    @property
    def image_size(self) -> int:
        return self.backbone.input_size or self.splits.image_size

    @cached_property
    def weights_digest(self) -> str:
        pretraining = None if self.backbone.pretrained else self.budget.pretraining
        return digest(self.backbone.digest, pretraining)

    @cached_property
    def pretrained_digest(self) -> str:
        """Pretrains random weights, and names the outcome. Empty if the weights came trained.

        Training from scratch magnifies rounding errors, so another processor or thread count gives
        another network, whose scores must not be ranked with this one's.
        """
        if self.backbone.pretrained:
            return ""
        self._once("pretrained", self._placed, self._pretrain)
        return digest(tensors_digest(self._placed.state_dict()))

    def peek_pretrained_digest(self) -> str:
        """`pretrained_digest` if the cache has that network, and otherwise empty."""
        saved = None if self.backbone.pretrained else peek(digest(self._origin, "pretrained"))
        return digest(tensors_digest(saved["weights"])) if saved else ""

    @cached_property
    def key(self) -> str:
        """Names the network that every method starts from."""
        if self.backbone.pretrained:
            return self._origin
        return digest(self._origin, self.pretrained_digest)

    @cached_property
    def halves(self) -> tuple[nn.Module, nn.Module]:
        """The frozen front and the trainable back. They share the backbone's modules."""
        if self.budget.layers == "all":
            return nn.Identity(), self.backbone.net
        return split(self.backbone.net, self.layer, self._example())

    @cached_property
    def layout(self) -> Layout:
        try:
            with torch.no_grad():
                self.backbone.net(self._example())
                inputs = self.halves[0](self._example())
        except (RuntimeError, AssertionError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(
                f"{self.backbone.name} cannot take {self.image_size} px images: {cause}"
            ) from error
        return Layout(self.examples.concepts, len(self.splits.classes), tuple(inputs.shape[1:]))

    @cached_property
    def channels(self) -> int:
        return self.layout.at(self.halves[1], self.layer)[0]

    @cached_property
    def front(self) -> nn.Module:
        """From pixels to the input of the back."""
        front, _ = self.halves
        _ = self._placed, self.pretrained_digest  # Both change the front's modules in place.
        return nn.Sequential(self._normalise, front).to(self.device).eval()

    @cached_property
    def back(self) -> nn.Module:
        """The trainable part as it is before a method gets it, its head fitted if need be."""
        objective, (_, back) = self.objective, self.halves
        if self.backbone.pretrained and self.backbone.needs_head and self.backbone.head:
            head = back.get_submodule(self.backbone.head)
            assert isinstance(head, nn.Linear)
            self._once("head", head, lambda: fit_head(back, head, objective))
        return back.to(self.device).eval()

    @cached_property
    def objective(self) -> Objective:
        return self._objective(self._inputs("main training images", self.examples.main_train))

    @cached_property
    def training_pool(self) -> Stream:
        """The concept training examples, then the background."""
        rows = np.concatenate([self._in_pool(self.examples.concept_train), self._background])
        return self._pool.take(rows)

    @cached_property
    def main_test(self) -> Stream:
        return self._inputs("main test images", self.examples.main_test)

    @cached_property
    def concept_test(self) -> Stream:
        test = self.examples.concept_test
        if self.examples.validation:
            return self._pool.take(self._in_pool(test))
        return self._inputs("concept test images", test)

    def pixels(self, *parts: Images) -> Stream:
        return Stream.of(parts, self.image_size, self.device, self.batch_size)

    def fronted(self, pixels: Stream) -> Stream:
        # A pretrained front is the same whatever the main objective, and whatever is held out.
        weights = self.backbone.digest if self.backbone.pretrained else self.key
        cut = self.backbone.name, self.layer, self.budget.layers
        return pixels.through(self.front, digest(RECIPE, weights, cut))

    def trained(
        self,
        identity: object,
        seed: int,
        label: str,
        build: Callable[[nn.Module], ConceptModel],
        adapt: Callable[[nn.Module, BudgetTrainer], ConceptModel],
    ) -> tuple[ConceptModel, str, dict[str, int]]:
        """A copy of the back after `adapt`, its key and its counts; from the cache if there."""
        key = digest(self.key, self.layer, self.budget.model_dump(), seed, identity)
        net = copy.deepcopy(self.back)
        with claim(key) as slot:
            seed_everything(seed)
            if saved := slot.load():
                model = build(net)
                model.load_state_dict(saved["weights"])
                return model.to(self.device).eval(), key, saved["counts"]
            trainer = BudgetTrainer(self.objective, self.budget, seed, key, label)
            model = adapt(net, trainer)
            slot.save(model.state_dict(), counts=trainer.counts)
        return model.to(self.device).eval(), key, trainer.counts

    @cached_property
    def _origin(self) -> str:
        """Names all that the head's fit and the pretraining start from."""
        data = self.examples.main_train.digest(), self.image_size, self.balanced
        return digest(RECIPE, self.backbone.name, self.weights_digest, data, self.device.type)

    @cached_property
    def _placed(self) -> nn.Module:
        return channels_last(self.backbone.net.to(self.device), self._example())

    @cached_property
    def _normalise(self) -> nn.Module:
        return Normalise(self.backbone.mean, self.backbone.std).to(self.device)

    @cached_property
    def _pool(self) -> Stream:
        concepts, main = self.examples.concept_train.images, self.examples.main_train.images
        rows = [self.examples.concept_pool, len(concepts) + self.examples.background]
        pixels = self.pixels(concepts, main).take(np.concatenate(rows))
        return self._cached("concept training images", pixels)

    @property
    def _background(self) -> np.ndarray:
        return len(self.examples.concept_pool) + np.arange(len(self.examples.background))

    def _in_pool(self, part: Rows) -> np.ndarray:
        return np.searchsorted(self.examples.concept_pool, part.rows)

    def _inputs(self, label: str, part: Rows) -> Stream:
        return self._cached(label, self.pixels(part.images)).take(part.rows)

    def _cached(self, label: str, pixels: Stream) -> Stream:
        if (found := self.fronted(pixels).already_cached()) is not None:
            return found
        inputs = self.fronted(pixels.cached(f"Decoding the {label}", "images"))
        if isinstance(self.halves[0], nn.Identity):
            return inputs
        return inputs.cached(f"Running the frozen layers on the {label}")

    def _objective(self, inputs: Stream) -> Objective:
        labels = self.examples.main_train.labels
        counts = labels.bincount(minlength=len(self.splits.classes)).clamp(min=1)
        weights = len(labels) / (len(counts) * counts)
        return Objective(inputs, labels, weights if self.balanced else None)

    def _pretrain(self) -> None:
        train = self.examples.main_train
        pixels = self.pixels(train.images).cached("Decoding the main training images", "images")
        objective = self._objective(pixels.take(train.rows).through(self._normalise, "normalise"))
        budget = Budget(steps=self.budget.pretraining, learning_rate=_PRETRAINING_RATE)
        trainer = BudgetTrainer(objective, budget, 0, self._origin, "Pretraining the network")
        trainer.train(self.backbone.net)

    def _once(self, what: str, module: nn.Module, fit: Callable[[], None]) -> None:
        with claim(digest(self._origin, what)) as slot:
            if saved := slot.load():
                module.load_state_dict(saved["weights"])
            else:
                fit()
                slot.save(module.state_dict())

    def _example(self) -> Tensor:
        size, device = self.image_size, next(self.backbone.net.parameters()).device
        return torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0)).to(device)
