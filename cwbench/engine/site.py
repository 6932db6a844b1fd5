"""Loads what a `RunSpec` names. Nothing long happens until a stream or a network is asked for."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from torch import nn

from cwbench.api import Splits
from cwbench.backbones import Backbone, from_module, load_backbone, resolve_layer
from cwbench.backbones.architectures import SMALL_CNN
from cwbench.data.downloads import load_splits
from cwbench.data.leaks import without_leaks
from cwbench.data.streams import workers
from cwbench.engine.concepts import choose_concepts
from cwbench.engine.editing import editing_site
from cwbench.engine.few_labels import with_few_labels
from cwbench.engine.heads import check_classes, check_order, head_notes, on_own_head
from cwbench.engine.identity import hashes_of
from cwbench.engine.inputs import Inputs
from cwbench.engine.keys import DESCRIPTIVE, key_of
from cwbench.engine.networks import Networks
from cwbench.engine.prefix import Cut, ImageReader
from cwbench.engine.rows import Rows, Side, select
from cwbench.engine.spec import RunSpec
from cwbench.engine.training import Training
from cwbench.plugins.code import names_code
from cwbench.plugins.settings import configure
from cwbench.records import Hashes
from cwbench.support.console import say, warn
from cwbench.support.errors import UserError
from cwbench.training.budget import Budget, defaults_for
from cwbench.training.devices import resolve_device

_SKIPPED_NAMED = 20


@dataclass(frozen=True)
class Site:
    """A place in a network, with the data on both sides of the split. Methods never get this."""

    spec: RunSpec
    """With every default filled in."""
    splits: Splits
    """Its classes are the network's outputs."""
    outputs: Mapping[str, int]
    """The output for each class, by the task's own name for it."""
    training: Training
    test: Side
    """The test split, or else the validation split."""
    hashes: Hashes = field(metadata=DESCRIPTIVE)
    _inputs: dict[int, Inputs] = field(default_factory=dict, init=False, metadata=DESCRIPTIVE)

    @cached_property
    def key(self) -> str:
        # What the user is told may name files, and so differ between two copies of the data.
        return key_of(replace(self, splits=replace(self.splits, weights={}, skipped=(), notes=())))

    @property
    def concepts(self) -> tuple[str, ...]:
        return self.training.concepts

    @property
    def networks(self) -> Networks:
        return self.training.networks

    @property
    def shortcuts(self) -> dict[int, int]:
        """The run's concepts that are shortcuts, each with its class."""
        known = self.splits.shortcuts
        return {j: known[name] for j, name in enumerate(self.concepts) if name in known}

    @cached_property
    def unbiased(self) -> Networks | None:
        """The same stages and budget, on training images in which nothing is a shortcut."""
        split = self.splits.unbiased_train
        return replace(self.networks, main=Rows.of(split)) if split else None

    def test_inputs(self, networks: Networks | None = None) -> Inputs:
        """By default for the site's own networks. Others may have been pretrained differently."""
        networks = networks or self.networks
        return self._inputs.setdefault(id(networks), Inputs(self.test, networks))

    def at(self, layer: str) -> "Site":
        """The same data and backbone, at another module path."""
        networks = replace(self.networks, cut=replace(self.networks.cut, layer=layer))
        training = replace(self.training, networks=networks)
        return replace(self, spec=replace(self.spec, layer=layer), training=training)


def load(spec: RunSpec, splits: Splits | None = None, editing: bool = False) -> Site:
    """`splits` are the task's, if they are at hand already.

    With `editing`, as on a task with shortcuts, the default layer is one that can be edited.
    """
    device, protocol, task = resolve_device(spec.device), spec.protocol, spec.task
    workers(device)  # A bad setting is refused before the long work.
    splits = splits or load_splits(task, spec.data)
    splits = without_leaks(splits)
    if isinstance(spec.backbone, nn.Module):
        _tell.cache_clear()
    _tell(tuple(splits.notes), tuple(splits.skipped))
    concepts = tuple(choose_concepts(spec.concepts, splits, task.concept_groups))
    backbone = _backbone(spec, splits)
    budget = _budget(spec, splits, backbone)
    size, size_notes = _size(spec, splits, backbone)
    own_head = backbone.pretrained and not backbone.needs_head and not spec.former
    if notes := (*head_notes(splits, backbone), *size_notes):
        _tell(notes, ())
    check_classes(splits, backbone, protocol)
    layer = _layer(spec, backbone, splits.image_size, editing or bool(splits.shortcuts))
    # Random weights stay random, unless pretraining is how the task makes its network.
    if not protocol.trains and (
        backbone.name != task.backbone or "pretraining" not in splits.budget
    ):
        backbone = replace(backbone, pretrained=True)
    balanced = "balanced_accuracy" in task.main_metrics
    hashes = hashes_of(spec, splits, concepts, balanced, backbone, budget)

    splits = replace(splits, notes=[*splits.notes, *notes])
    outputs = {name: output for output, name in enumerate(splits.classes)}
    if own_head or not (protocol.trains or backbone.needs_head):
        splits, outputs = on_own_head(splits, backbone)
    examples, held_out, test = select(splits, concepts, budget.examples, spec.validation)
    if splits.label_budget:
        examples, held_out = with_few_labels(examples, held_out, splits.label_budget)
    budget = budget.for_images(len(examples.main))

    freezes = budget.layers != "all"
    cut = Cut(backbone, layer, size, freezes, budget.prefix_dtype if freezes else "float32")
    framing = backbone.preprocessing.framing
    crop_ratio = float(protocol.crop_ratio or framing.crop_ratio)
    protocol = replace(protocol, crop_ratio=crop_ratio)
    reader = ImageReader(size, replace(framing, crop_ratio=crop_ratio), device, spec.batch_size)
    if own_head and backbone.weights not in (Path(file).name for file in splits.weights.values()):
        check_order(outputs, examples.main, backbone, reader)
    networks = Networks(cut, reader, examples.main, len(splits.classes), balanced, budget, protocol)
    name = Path(backbone.name).name if names_code(backbone.name) else backbone.name
    spec = replace(spec, backbone=name, weights=backbone.weights, layer=layer)
    spec = replace(spec, concepts=concepts, protocol=protocol, budget=budget)
    return Site(
        spec, splits, outputs, Training(concepts, examples, held_out, networks), test, hashes
    )


def _budget(spec: RunSpec, splits: Splits, backbone: Backbone) -> Budget:
    given = spec.budget.model_dump(exclude_unset=True)
    # The user's epochs must win over a task's default number of steps.
    steps = {"steps": None} if "epochs" in given else {}
    gentle = defaults_for(backbone.net) if backbone.pretrained else {}
    return configure(Budget, {**splits.budget, **spec.protocol.budget, **gentle, **steps, **given})


def _backbone(spec: RunSpec, splits: Splits) -> Backbone:
    classes, keep_head = len(splits.classes), not spec.protocol.trains
    if isinstance(spec.backbone, nn.Module):
        image = splits.main_train.images.read(0, splits.image_size)
        pixels = not image.is_floating_point()
        return from_module(spec.backbone, classes, tuple(image.shape), keep_head, pixels=pixels)
    name = spec.backbone or spec.task.backbone
    anew = name == SMALL_CNN and "pretraining" in spec.budget.model_fields_set
    weights = spec.weights or (None if anew else splits.weights.get(name.lower()))
    return load_backbone(name, weights, classes, keep_head, spec.former)


def _layer(spec: RunSpec, backbone: Backbone, image_size: int, editing: bool) -> str:
    """A module path. `:cls` alone chooses tokens of the default block."""
    block, colon, tokens = (spec.layer or "").partition(":")
    if not block and spec.backbone in (None, spec.task.backbone):
        block = spec.task.layer or ""
    if not block and editing:
        block = editing_site(backbone, image_size) or ""
    return resolve_layer(backbone, block + colon + tokens or None)[0]


def _size(spec: RunSpec, splits: Splits, backbone: Backbone) -> tuple[int, list[str]]:
    """A size that the user asked for is honoured or refused. A task's default may give way."""
    size, why = backbone.input_size, "takes only"
    untouched = not (spec.protocol.trains or backbone.needs_head)
    if size is None and untouched and getattr(spec.task, "image_size", 0) is None:
        size, why = backbone.preprocessing.size, "was trained on"
    if size is None or size == splits.image_size:
        return splits.image_size, []
    fact = f"{backbone.name} {why} {size} px images"
    if spec.task.model_dump(exclude_unset=True).get("image_size") is not None:
        raise UserError(
            f"{fact}, not {splits.image_size}. Leave task.image_size out, or use another backbone."
        )
    return size, [
        f"{fact}, so they are resized to that, and not to the task's {splits.image_size}."
    ]


@functools.lru_cache(maxsize=2)
def _tell(notes: tuple[str, ...], skipped: tuple[str, ...]) -> None:
    """Once, however many jobs of a sweep read the same data with the same backbone."""
    for note in notes:
        say(note)
    for file in skipped[:_SKIPPED_NAMED]:
        warn(f"Skipped {file}")
    if len(skipped) > _SKIPPED_NAMED:
        warn(f"{len(skipped)} files were skipped in all. `cwbench data check` names them.")
