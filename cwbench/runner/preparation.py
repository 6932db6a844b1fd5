"""A request's data and backbone, loaded and checked against each other."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import nn

from cwbench.api import Splits, Task
from cwbench.backbones import Backbone, from_module, load_backbone
from cwbench.backbones.architectures import SMALL_CNN
from cwbench.data.downloads import load_splits
from cwbench.data.overlap import overlaps
from cwbench.plugins.registry import TASKS
from cwbench.plugins.settings import configure, under
from cwbench.records import PROTOCOLS, Protocol
from cwbench.runner.experiment import Experiment
from cwbench.runner.heads import head_notes
from cwbench.runner.request import Request
from cwbench.runner.selection import Selection, choose_concepts, select
from cwbench.support.console import say, warn
from cwbench.support.errors import UserError
from cwbench.training.budget import Budget
from cwbench.training.devices import resolve_device

_SKIPPED_NAMED = 20


@dataclass(frozen=True)
class Prepared:
    """All of an experiment but its site."""

    task: Task
    splits: Splits
    selection: Selection
    backbone: Backbone
    budget: Budget
    protocol: Protocol
    device: torch.device
    batch_size: int

    def at(self, layer: str) -> Experiment:
        return Experiment.of(
            self.task,
            self.splits,
            self.selection,
            self.backbone,
            layer,
            self.budget,
            self.protocol,
            self.device,
            self.batch_size,
        )


def task_of(request: Request) -> Task:
    kind, defaults = TASKS.load(request.task), PROTOCOLS[request.protocol].task_settings
    defaults = {key: value for key, value in defaults.items() if key in kind.model_fields}
    return configure(kind, defaults | under("task", request.settings))


def prepare(request: Request, task: Task, net: nn.Module | None = None) -> Prepared:
    """`net` is the user's own network, in place of the request's backbone."""
    device, protocol = resolve_device(request.device), PROTOCOLS[request.protocol]
    splits = load_splits(task, request.data)
    splits = replace(splits, notes=[*splits.notes, *overlaps(splits)])
    if net is not None:
        _tell.cache_clear()
    _tell(tuple(splits.notes), tuple(splits.skipped))
    concepts = choose_concepts(request.concepts, splits, task.concept_groups)
    given = under("train", request.settings)
    # The user's epochs must win over a task's default number of steps.
    defaults = {
        **splits.budget,
        **protocol.budget,
        **({"steps": None} if "epochs" in given else {}),
    }
    budget = configure(Budget, defaults | given)
    selection = select(splits, concepts, budget.examples, request.validation)

    backbone = _backbone(request, task, splits, net, keep_head=not protocol.trains)
    notes = [*head_notes(splits, backbone), *_size_notes(request, splits, backbone)]
    if notes:
        _tell(tuple(notes), ())
    splits = replace(splits, notes=[*splits.notes, *notes])
    return Prepared(task, splits, selection, backbone, budget, protocol, device, request.batch_size)


def _backbone(
    request: Request, task: Task, splits: Splits, net: nn.Module | None, keep_head: bool
) -> Backbone:
    if net is not None:
        shape = tuple(splits.main_train.images.read(0, splits.image_size).shape)
        return from_module(net, len(splits.classes), shape, keep_head)
    name = request.backbone or task.backbone
    weights = request.weights or splits.weights.get(name.lower())
    if "pretraining" in under("train", request.settings) and name == SMALL_CNN:
        weights = request.weights  # The user wants it pretrained anew.
    return load_backbone(name, weights, len(splits.classes), keep_head)


def _size_notes(request: Request, splits: Splits, backbone: Backbone) -> list[str]:
    """A size that the user asked for is honoured or refused. A task's default may give way."""
    if backbone.input_size in (None, splits.image_size):
        return []
    only = f"{backbone.name} takes only {backbone.input_size} px images"
    if under("task", request.settings).get("image_size") is not None:
        raise UserError(
            f"{only}, not {splits.image_size}. Leave task.image_size out, or use another backbone."
        )
    return [f"{only}, so they are resized to that, and not to the task's {splits.image_size}."]


@functools.lru_cache(maxsize=2)
def _tell(notes: tuple[str, ...], skipped: tuple[str, ...]) -> None:
    """Once, however many jobs of a sweep read the same data with the same backbone."""
    for note in notes:
        say(note)
    for file in skipped[:_SKIPPED_NAMED]:
        warn(f"Skipped {file}")
    if len(skipped) > _SKIPPED_NAMED:
        warn(f"{len(skipped)} files were skipped in all. `cwbench data check` names them.")
