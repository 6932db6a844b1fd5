"""Putting an architecture, its weights and a head for the task together."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from cwbench.backbones import architectures, own
from cwbench.backbones.architectures import PAPER_WEIGHTS, RANDOM
from cwbench.backbones.backbone import IMAGENET_MEAN, IMAGENET_STD, Backbone, Triple
from cwbench.backbones.digests import structure_digest, tensors_digest
from cwbench.backbones.layers import number_sites
from cwbench.backbones.layouts import translate, upgrade_timm
from cwbench.backbones.survey import USUAL_SIZE, demanded_size, survey
from cwbench.backbones.weights import Weights, find_weights
from cwbench.support import files
from cwbench.support.errors import UserError

OWN = "own"
# Networks are built with this many outputs, so that a random body is the same for every task.
_BUILT_CLASSES = 1000
_QUICK_SIZE = 32


def load_backbone(name: str, weights: str | None, classes: int) -> Backbone:
    """`weights` is an id or a file; None for the backbone's default; "none" for random ones."""
    if weights is not None and weights.lower() == RANDOM:
        weights = RANDOM
    with _seeded():
        if own.is_spec(name):
            return _load_own(name, weights, classes)
        return _load_named(architectures.canonical(name), weights, classes)


def from_module(net: nn.Module, classes: int, size: int | None = None) -> Backbone:
    """A copy of a user's trained network, for images of `size` px if that is known."""
    if not isinstance(net, nn.Module):
        raise UserError(f"The network must be a torch.nn.Module, not {type(net).__name__}.")
    with _seeded():
        net = copy.deepcopy(own.unwrap(net))
        backbone = _describe(type(net).__name__, net, classes, size=size)
        return _finish(backbone, classes, source=structure_digest(net, backbone.head))


def _load_named(name: str, spec: str | None, classes: int) -> Backbone:
    spec = spec or architectures.default_weights(name)
    if spec is None:
        raise UserError(f"{name} has no default weights. Give --weights a file, a hub id or none.")
    family = architectures.family(name)
    weights = None if spec == RANDOM else find_weights(spec, name)
    if weights and (meant := weights.config.get("architecture", family)) != family:
        raise UserError(f"{weights.label} is for {meant}, not {name}. Use --backbone timm:{meant}.")
    backbone = _describe(name, architectures.build(name, _BUILT_CLASSES), classes, family)
    if backbone.head is None:
        backbone = _describe(name, architectures.build(name, classes), classes, family)
    if weights and "architecture" in weights.config and name.startswith(architectures.TIMM):
        weights.state = upgrade_timm(weights.state, backbone.net)
    return _finish(_load(backbone, weights) if weights else _untrained(backbone), classes)


def _load_own(name: str, spec: str | None, classes: int) -> Backbone:
    build, source = own.find(name)
    net = build()
    backbone = _describe(name, net, classes)
    source += structure_digest(net, backbone.head)
    if spec is not None and spec != RANDOM:
        return _finish(_load(backbone, find_weights(spec, name)), classes, source)
    # What `build` loaded is the same the second time; what it drew at random is not.
    body_loaded, head_loaded = own.loaded_parts(net, build(), backbone.head)
    if body_loaded and spec is None:
        backbone.needs_head |= not head_loaded
        return _finish(backbone, classes, source)
    if body_loaded:
        own.reset(net)
    return _finish(_untrained(backbone), classes, source)


def _describe(
    name: str, net: nn.Module, classes: int, family: str | None = None, size: int | None = None
) -> Backbone:
    """`net` as it stands, taken to be trained."""
    net.cpu().float().eval()
    for parameter in net.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    config = getattr(net, "pretrained_cfg", {})  # timm's description of its networks
    size = size or _declared_size(net, config) or (None if family else demanded_size(net))
    seen = survey(net, size or (_QUICK_SIZE if family in PAPER_WEIGHTS else USUAL_SIZE))
    return Backbone(
        name=name,
        net=net,
        weights=OWN,
        digest="",
        pretrained=True,
        head=seen.head,
        needs_head=seen.classes != classes,
        mean=_triple(config.get("mean", IMAGENET_MEAN)),
        std=_triple(config.get("std", IMAGENET_STD)),
        sites=number_sites(net, seen, family),
        input_size=size,
    )


def _declared_size(net: nn.Module, config: dict[str, Any]) -> int | None:
    if config.get("fixed_input_size"):
        return config["input_size"][-1]
    if type(net).__name__ == "MaxVit":  # torchvision's, which keeps no note of its size
        return USUAL_SIZE
    sizes = (getattr(net, name, None) for name in ("input_size", "image_size"))
    return next((size for size in sizes if isinstance(size, int)), None)


def _triple(values: Sequence[float]) -> Triple:
    red, green, blue = map(float, values)
    return red, green, blue


def _untrained(backbone: Backbone) -> Backbone:
    return replace(backbone, weights=RANDOM, pretrained=False)


def _load(backbone: Backbone, weights: Weights) -> Backbone:
    """Load every tensor or none. Only the head may be absent, or have other outputs."""
    net, head = backbone.net, backbone.head
    state = translate(weights.state, net.state_dict())
    head_weight = state.get(f"{head}.weight")
    if head and head_weight is not None and head_weight.dim() == 2:
        _new_head(net, head, len(head_weight))
    target = net.state_dict()
    optional = {key for key in target if key.endswith("num_batches_tracked")}
    if head and head_weight is None and f"{head}.bias" not in state:
        optional |= {f"{head}.weight", f"{head}.bias"}
    faults = {
        "missing": [key for key in target if key not in state and key not in optional],
        "unexpected": [key for key in state if key not in target],
        "of another shape": [
            key for key in target if key in state and state[key].shape != target[key].shape
        ],
    }
    if any(faults.values()):
        counts = [f"{len(keys)} {fault} ({keys[0]})" for fault, keys in faults.items() if keys]
        cure = "Choose the --backbone that they were trained with."
        if "vit.embeddings.cls_token" in weights.state:
            cure = "They need one of timm's ViTs, such as --backbone vit_base_patch16_224."
        elif head is None:
            cure += " It has no final Linear to fit, so they must be for this task's classes."
        raise UserError(
            f"The weights {weights.label} do not fit {backbone.name}: "
            f"tensors {', '.join(counts)}. {cure}"
        )
    net.load_state_dict(target | state)
    return replace(
        backbone,
        weights=weights.label,
        needs_head=head_weight is None if head else backbone.needs_head,
        mean=_triple(weights.config.get("mean") or backbone.mean),
        std=_triple(weights.config.get("std") or backbone.std),
        crop_ratio=min(1, float(weights.config.get("crop_pct") or 1)),
    )


def _finish(backbone: Backbone, classes: int, source: str = "") -> Backbone:
    """Give the network a head for `classes`, and its digest."""
    net, head = backbone.net, backbone.head
    if head is None and backbone.needs_head:
        raise UserError(
            f"{backbone.name} does not have the task's {classes} outputs, and does not end in a "
            "Linear layer that could be fitted instead. End it with one, and no softmax."
        )
    fresh = head is not None and (
        backbone.needs_head
        or not backbone.pretrained
        or len(net.get_parameter(f"{head}.weight")) != classes
    )
    if head and fresh:
        for parameter in _new_head(net, head, classes).parameters():
            if backbone.pretrained:
                nn.init.zeros_(parameter)
    for key, tensor in (*net.named_parameters(), *net.named_buffers()):
        if tensor.numel() and tensor.max().isnan():
            raise UserError(f"The weights of {backbone.name} hold NaN in {key}. Use other ones.")
    content = tensors_digest(net.state_dict(), without=head if fresh else None)
    digest = files.digest(content, backbone.mean, backbone.std, source)
    return replace(backbone, needs_head=fresh and backbone.pretrained, digest=digest)


def _new_head(net: nn.Module, path: str, classes: int) -> nn.Linear:
    old = net.get_submodule(path)
    assert isinstance(old, nn.Linear)
    head = nn.Linear(old.in_features, classes, bias=old.bias is not None).eval()
    net.set_submodule(path, head)
    return head


@contextmanager
def _seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
