"""A trained network in one safetensors file, with its concept names and its site."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from cwbench.api import ConceptModel, IntrinsicMethod, Layout
from cwbench.backbones import from_module, load_backbone, split
from cwbench.plugins.code import names_code
from cwbench.plugins.registry import METHODS
from cwbench.plugins.settings import configure
from cwbench.records import Record
from cwbench.runner.experiment import Experiment
from cwbench.runner.network import Normalise, joined
from cwbench.support.errors import UserError
from cwbench.support.files import atomic


class Description(BaseModel):
    """Kept in the file's metadata, under the key `cwbench`."""

    version: Literal[1]
    backbone: str
    layer: str
    layout: Layout
    classes: list[str]
    image_size: int
    mean: list[float]
    std: list[float]
    split: bool
    method: str
    settings: dict[str, Any]


class TrainedModel(ConceptModel):
    """Takes (n, 3, image_size, image_size) images: uint8, or floats that are normalised already."""

    def __init__(self, model: ConceptModel, description: Description) -> None:
        super().__init__(model.net, model.layer, model.readout)
        self.concepts = list(description.layout.concepts)
        self.classes = description.classes
        self.site = description.layer
        self.image_size = description.image_size


def save_checkpoint(
    path: Path, experiment: Experiment, model: ConceptModel, record: Record
) -> None:
    cut, prefix = experiment.networks.cut, experiment.networks.prefix.layers
    description = Description(
        version=1,
        backbone=record.setup.backbone,
        layer=cut.layer,
        layout=experiment.training.layout,
        classes=list(experiment.splits.classes),
        image_size=cut.image_size,
        mean=list(cut.backbone.mean),
        std=list(cut.backbone.std),
        split=not isinstance(prefix, nn.Identity),
        method=record.origin or record.method,
        settings=record.settings,
    )
    # Both halves keep the backbone's module paths, so the keys do not depend on the cut.
    state = prefix.state_dict(prefix="net.") | model.state_dict()
    tensors = {key: tensor.cpu().contiguous().clone() for key, tensor in state.items()}
    with atomic(path) as scratch:
        save_file(tensors, scratch, {"cwbench": description.model_dump_json()})


def load(
    path: str | Path, *, backbone: str | nn.Module | None = None, method: str | None = None
) -> TrainedModel:
    """The network that a run of an intrinsic method saved, on the CPU and in evaluation mode.

    A checkpoint never chooses code to run. If it came from your own network or from a method in a
    file, name those again, as `backbone="./net.py:build"` or `method="./mine.py:Class"`.
    """
    try:
        with safe_open(path, "pt") as file:
            about = Description.model_validate_json((file.metadata() or {})["cwbench"])
            state = file.get_tensors()
    except (OSError, SafetensorError, KeyError, ValidationError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path} is not a checkpoint that this cwbench can read: {cause}") from None
    for keyword, given, saved in (
        ("backbone", backbone, about.backbone),
        ("method", method, about.method),
    ):
        if given is None and names_code(saved):
            raise UserError(f"{path} was made with {saved}. Pass it as {keyword}=.")
    if isinstance(backbone, nn.Module):
        net = from_module(backbone, len(about.classes), about.image_size).net
    else:
        net = load_backbone(backbone or about.backbone, "none", len(about.classes)).net
    plugin = configure(METHODS.load(method or about.method), about.settings)
    if not isinstance(plugin, IntrinsicMethod):
        raise UserError(f"{plugin.name} is a post-hoc method, and has no checkpoints.")

    example = torch.rand(2, 3, about.image_size, about.image_size, generator=torch.Generator())
    prefix, suffix = split(net, about.layer, example) if about.split else (nn.Identity(), net)
    with torch.no_grad():
        # The release that wrote the file may have cut elsewhere.
        layout = replace(about.layout, input_shape=tuple(prefix(example).shape[1:]))
    model = plugin.build(suffix, about.layer, layout)
    try:
        prefix.load_state_dict({key: state.pop(f"net.{key}") for key in prefix.state_dict()})
        model.load_state_dict(state)
    except (KeyError, RuntimeError) as error:
        raise UserError(f"{path} does not fit this backbone and method: {error}") from None
    prefix = nn.Sequential(Normalise(about.mean, about.std), prefix)
    return TrainedModel(joined(prefix, model), about).eval()
