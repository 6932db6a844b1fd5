"""SGD on the main objective: the same batches for every method, and resumable."""

import copy
import inspect
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from cwbench.data.streams import Stream
from cwbench.nn.capture import evaluating
from cwbench.nn.paths import put_at
from cwbench.support.console import say, track
from cwbench.support.errors import UserError
from cwbench.training.augmentation import Augmented
from cwbench.training.budget import Budget
from cwbench.training.devices import from_first, own_share, seed_everything, world_size
from cwbench.training.states import claim

CHECKPOINT_SECONDS = 60.0
_STATISTICS_BATCHES = 16
_CHANCES_TO_STOP = 5
_CHECKED_IMAGES, _LEAST_RUIN = 256, 0.2
_FULL_RATE_CONVOLUTIONS = 2
_EPOCHS_AT_A_RATE = 30
_MOMENTUM, _WEIGHT_DECAY, _WARM_UP_SHARE = 0.9, 1e-4, 0.05


@dataclass(frozen=True)
class Objective:
    """The main training data."""

    inputs: Stream
    labels: Tensor
    class_weights: Tensor | None = None

    def weights_under(self, sampling: Tensor | None) -> Tensor | None:
        """The class weights, less what drawing the images by `sampling` has done already."""
        if self.class_weights is None or sampling is None:
            return self.class_weights
        classes = len(self.class_weights)
        drawn = self.labels.bincount((sampling / sampling.mean()).cpu(), classes)
        boost = drawn / self.labels.bincount(minlength=classes)
        return (self.class_weights / boost.where(boost > 0, 1)).float()


MainLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Of a batch's inputs, classes and rows."""


class _Loss(nn.Module):
    """All of a step's loss in one forward call, as DistributedDataParallel needs."""

    def __init__(
        self, model: nn.Module, main: MainLoss, extra: Callable[[int], Tensor] | None
    ) -> None:
        super().__init__()
        self.model, self.main, self.extra = model, main, extra

    def forward(self, inputs: Tensor, labels: Tensor, rows: Tensor, step: int) -> Tensor:
        loss = self.main(inputs, labels, rows)
        return loss if self.extra is None else loss + self.extra(step)


@dataclass
class BudgetTrainer:
    """The harness's `cwbench.api.Trainer`. `key` names the run, so that it can be resumed."""

    objective: Objective
    budget: Budget
    seed: int
    key: str
    label: str
    plain_network: Callable[[], tuple[nn.Module, dict[str, int]]] | None = None
    """Gives the network that post-hoc methods read, and its counts, usually from the cache."""
    counts: dict[str, int] = field(default_factory=dict)
    from_scratch: bool = False
    plain: bool = False
    """Whether the budget went on the main objective alone, as the plain network's does."""
    augmented: Augmented | None = None
    """Stands in for the objective's inputs, row for row."""

    @property
    def steps(self) -> int:
        assert self.budget.steps is not None
        return self.budget.steps

    def train(
        self,
        model: nn.Module,
        loss: Callable[[int], Tensor] | None = None,
        after_step: Callable[[int], None] | None = None,
        *,
        main_loss: MainLoss | None = None,
        sampling: Tensor | None = None,
        merit: Callable[[], float] | None = None,
    ) -> None:
        self._spend()
        self.plain = all(given is None for given in (loss, after_step, main_loss, sampling, merit))
        device = self.objective.inputs.device
        weights = self.objective.weights_under(sampling)
        weights = None if weights is None else weights.to(device)

        def class_loss(inputs: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
            if main_loss is None:
                return nn.functional.cross_entropy(model(inputs).float(), labels, weights)
            losses = main_loss(inputs, labels, rows)
            if losses.ndim == 0 or weights is None:
                return losses.mean()
            return (losses * weights[labels]).sum() / weights[labels].sum()

        model.to(device).train()
        total_loss = _across_processes(_Loss(model, class_loss, loss), device)
        groups = _groups(model, self.from_scratch, self.budget.scale_rates)
        optimiser = torch.optim.SGD(groups, 0, _MOMENTUM)
        mixed = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        with claim(f"{self.key}-unfinished") as slot:
            done, best = 0, None
            if saved := slot.load():
                model.load_state_dict(saved["weights"])
                optimiser.load_state_dict(saved["optimiser"])
                done, best = saved["step"], saved["best"]
                say(f"{self.label}: resuming after step {done} of {self.steps}.")
            saved_at = time.monotonic()
            batches = self._batches(done, sampling)
            for step, inputs, rows in track(batches, self.label, self.steps - done):
                seed_everything(self.seed, step)
                for group in optimiser.param_groups:
                    group["lr"] = group["scale"] * self._learning_rate(step)
                optimiser.zero_grad()
                labels = self.objective.labels[rows].to(device, non_blocking=True)
                with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
                    value = total_loss(inputs, labels, torch.from_numpy(rows), step)
                value.backward()
                if self.budget.clip:
                    nn.utils.clip_grad_norm_(model.parameters(), self.budget.clip)
                optimiser.step()
                if after_step is not None:
                    after_step(step)
                if merit is not None and step * _CHANCES_TO_STOP % self.steps < _CHANCES_TO_STOP:
                    best = _better(model, merit, step, best)
                if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                    _check_finite(model)
                    state = {"optimiser": optimiser.state_dict(), "step": step, "best": best}
                    slot.save(model.state_dict(), **state)
                    saved_at = time.monotonic()
            slot.clear()
        if best is not None:
            model.load_state_dict(best["weights"])
            self.counts["kept_step"] = best["step"]
        _check_finite(model)
        self._average_statistics(model, sampling)
        if world_size() > 1:
            # A CPU's BatchNorm statistics differ between the processes.
            model.load_state_dict(from_first({k: v.cpu() for k, v in model.state_dict().items()}))
        seed_everything(self.seed, self.steps + 1)
        model.eval().zero_grad()

    def train_unmodified(self, net: nn.Module) -> None:
        assert self.plain_network is not None
        self._spend()
        plain, counts = self.plain_network()
        net.load_state_dict(plain.state_dict())
        self.counts |= counts
        self.plain = True

    def _spend(self) -> None:
        if "steps" in self.counts:
            raise UserError("The training budget is spent: a method may train only once.")
        self.counts["steps"] = self.steps

    @torch.no_grad()
    def _average_statistics(self, model: nn.Module, sampling: Tensor | None) -> None:
        """Average each BatchNorm's statistics anew, with all other layers in evaluation mode.

        Whitening by a small batch's own covariance gives another spread than whitening by the
        moving average, so a BatchNorm after it has learnt statistics that testing never meets.
        """
        model.eval()
        norms = {m: m.momentum for m in model.modules() if isinstance(m, _BatchNorm)}
        batches = islice(self._rows(0, sampling), _STATISTICS_BATCHES)
        for seen, inputs in enumerate(self._inputs(batches, 1), 1):
            # No reset: a subclass that is frozen would be left without its statistics.
            for norm in norms:
                norm.train()
                norm.momentum = 1 / seen
            model(inputs)
        for norm, momentum in norms.items():
            norm.momentum = momentum

    def _learning_rate(self, step: int) -> float:
        if self.budget.schedule == "step":
            epoch = (step - 1) // max(1, len(self.objective.labels) // self.budget.batch_size)
            return self.budget.learning_rate * 0.1 ** (epoch // _EPOCHS_AT_A_RATE)
        warm_up = min(1, step / (_WARM_UP_SHARE * self.steps))
        decay = (1 + math.cos(math.pi * (step - 1) / self.steps)) / 2
        return self.budget.learning_rate * warm_up * decay

    def _batches(
        self, done: int, sampling: Tensor | None
    ) -> Iterator[tuple[int, Tensor, np.ndarray]]:
        inputs = self._inputs(self._rows(done, sampling), done + 1)
        return zip(count(done + 1), inputs, self._rows(done, sampling))

    def _inputs(self, batches: Iterator[np.ndarray], first_step: int) -> Iterator[Tensor]:
        if self.augmented is None:
            return self.objective.inputs.load(batches)
        return self.augmented.load(batches, self.seed, first_step)

    def _rows(self, done: int, sampling: Tensor | None) -> Iterator[np.ndarray]:
        images = len(self.objective.labels)
        size = min(self.budget.batch_size, images)
        randoms = (np.random.default_rng([self.seed, epoch]) for epoch in count())
        if sampling is None:
            epochs = (random.permutation(images) for random in randoms)
        else:
            shares = (sampling.double() / sampling.double().sum()).cpu().numpy()
            epochs = (random.choice(images, images, p=shares) for random in randoms)
        starts = range(0, images - size + 1, size)
        batches = (order[start : start + size] for order in epochs for start in starts)
        return map(own_share, islice(batches, done, self.steps))


@torch.no_grad()
def check_not_ruined(before: nn.Module, after: nn.Module, objective: Objective) -> None:
    """Too high a rate can leave finite weights that only guess, which makes every score unfair."""
    rows = np.sort(np.random.default_rng(0).permutation(len(objective.labels))[:_CHECKED_IMAGES])
    labels, inputs = objective.labels[rows], objective.inputs.take(rows)

    def balanced_accuracy(net: nn.Module) -> float:
        hits = torch.cat([net(batch).argmax(1).cpu() for batch in inputs.batches()]) == labels
        return fmean(float(hits[labels == each].float().mean()) for each in labels.unique())

    old, new, chance = *map(balanced_accuracy, (before, after)), 1 / len(labels.unique())
    if old - new > max(_LEAST_RUIN, (old - chance) / 2):
        raise UserError(
            f"Training ruined the network: its balanced accuracy on training images fell from "
            f"{old:.0%} to {new:.0%}. Lower the rate with --set train.learning_rate=RATE."
        )


def _better(
    model: nn.Module, merit: Callable[[], float], step: int, best: dict[str, Any] | None
) -> dict[str, Any]:
    """The weights as they are now, unless earlier ones had more merit."""
    with torch.no_grad(), evaluating(model):
        value = float(merit())
    if best is not None and best["merit"] > value:
        return best
    return {"merit": value, "step": step, "weights": copy.deepcopy(model.state_dict())}


def _groups(model: nn.Module, from_scratch: bool, scaled: bool) -> list[dict[str, Any]]:
    """Each parameter with the factor on its learning rate.

    Before a normalisation, a filter of length ℓ turns ℓ² times slower under SGD. Weights from
    LAMB or Adam have ℓ² in the hundreds and would not move at all, so the factor makes up for it.
    It must not speed up their decay.

    Each convolution's noisy steps disturb a trained network about equally, so they share the rate.
    From layer 2 of ResNet18 on the `places-coco` sample, validation top-1 goes from 0.602 to 0.624
    with a shared rate, and to 0.421 without.
    """
    filters = {m.weight for m in model.modules() if scaled and isinstance(m, nn.Conv2d)}
    share = (
        1 if from_scratch else _FULL_RATE_CONVOLUTIONS / max(len(filters), _FULL_RATE_CONVOLUTIONS)
    )
    groups = []
    for p in model.parameters():
        length = max(1, float(p.detach().square().sum()) / len(p)) if p in filters else 1
        scale = share * length if p in filters else 1
        groups.append({"params": [p], "scale": scale, "weight_decay": _WEIGHT_DECAY / length})
    return groups


def _across_processes(loss: nn.Module, device: torch.device) -> nn.Module:
    if world_size() == 1:
        return loss
    if device.type == "cuda":
        for path, module in list(loss.named_modules()):
            # Converting a subclass would drop whatever else it does, such as an activation.
            if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d):
                put_at(loss, path, nn.SyncBatchNorm.convert_sync_batchnorm(module))
    # Older versions of torch know only the name that newer ones deprecate.
    known = inspect.signature(DistributedDataParallel).parameters
    syncs = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    options: dict[str, Any] = {syncs: False, "find_unused_parameters": True}
    return DistributedDataParallel(loss, **options)


def _check_finite(model: nn.Module) -> None:
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise UserError("Training diverged. Lower it with --set train.learning_rate=RATE.")
