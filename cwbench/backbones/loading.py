"""Putting an architecture, its weights and a head for the task together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from cwbench.backbones import architectures, outputs, own
from cwbench.backbones.architectures import PAPER_WEIGHTS, RANDOM
from cwbench.backbones.backbone import IMAGENET_MEAN, IMAGENET_STD, Backbone, Triple
from cwbench.backbones.digests import behaviour_digest, structure_digest, tensors_digest
from cwbench.backbones.layers import number_sites
from cwbench.backbones.layouts import translate, upgrade_timm
from cwbench.backbones.survey import USUAL_SIZE, demanded_size, survey
from cwbench.backbones.trials import Shape, copy_of, rgb
from cwbench.backbones.weights import Weights, find_weights
from cwbench.nn.layout import mark_channel_dims
from cwbench.nn.paths import put_at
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


def from_module(net: nn.Module, classes: int, size: int | Shape | None = None) -> Backbone:
    """A copy of a user's trained network. `size` is the images' side, or (channels, h, w)."""
    with _seeded():
        backbone = _describe_module(net, classes, size)
        return _finish_own(backbone, classes, structure_digest(backbone.net, backbone.head))


def count_classes(net: nn.Module, likely: int, shape: Shape) -> int:
    """How many classes a user's network tells apart. `likely` helps to find its logits."""
    with _seeded():
        return survey(_describe_module(net, likely, shape).net, shape).classes


def head_outputs(backbone: Backbone) -> int | None:
    return _linear(backbone.net, backbone.head).out_features if backbone.head else None


def set_head_outputs(backbone: Backbone, count: int) -> None:
    """Shape the head for weights that are about to be loaded."""
    if backbone.head and head_outputs(backbone) != count:
        with _seeded():
            _new_head(backbone.net, backbone.head, count)


def _describe_module(net: nn.Module, classes: int, size: int | Shape | None) -> Backbone:
    if not isinstance(net, nn.Module):
        raise UserError(f"The network must be a torch.nn.Module, not {type(net).__name__}.")
    twin = own.plain_copy(net).cpu().float()
    shape = rgb(size) if isinstance(size, int) else size and tuple(size)
    own.require_separate(twin, net, shape or rgb(USUAL_SIZE))
    return _describe(type(twin).__name__, twin, classes, shape=shape)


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
        return _finish_own(_load(backbone, find_weights(spec, name)), classes, source)
    # What `build` loaded is the same the second time; what it drew at random is not.
    body_loaded, head_loaded = own.loaded_parts(net, build(), backbone.head)
    if body_loaded and spec is None:
        backbone.needs_head |= not head_loaded
        return _finish_own(backbone, classes, source)
    if body_loaded:
        own.reset(net)
    return _finish_own(_untrained(backbone), classes, source)


def _describe(
    name: str, net: nn.Module, classes: int, family: str | None = None, shape: Shape | None = None
) -> Backbone:
    """`net` as it stands, taken to be trained."""
    net.cpu().float().eval()
    for parameter in net.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    config = getattr(net, "pretrained_cfg", {})  # timm's description of its networks
    size = shape[1] if shape else _declared_size(net, config)
    size = size or (None if family else demanded_size(net))
    tried = shape or rgb(size or (_QUICK_SIZE if family in PAPER_WEIGHTS else USUAL_SIZE))
    if family is None:
        outputs.adapt(net, tried, classes)
    seen = survey(net, tried)
    mark_channel_dims(net, seen.channel_dims)
    if tried[0] != 3:
        config = {}  # Only RGB files are ever normalised here.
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
        input_shape=shape,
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
            "Linear layer that could be fitted instead. End it with one."
        )
    fresh = head is not None and (
        backbone.needs_head
        or not backbone.pretrained
        or max(2, _linear(net, head).out_features) != max(2, classes)  # One logit is two.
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


def _finish_own(backbone: Backbone, classes: int, source: str) -> Backbone:
    """Also check the finished network, and let its digest follow what it computes."""
    net, shape = backbone.net, backbone.input_shape or rgb(backbone.input_size or USUAL_SIZE)
    behaviour = behaviour_digest(net, shape)
    own.warn_if_unsteady(net, shape)
    backbone = _finish(backbone, classes, source)
    try:
        # On a copy, as each method gets one.
        seen = survey(copy_of(net), shape)
        sound = (seen.head, seen.classes) == (backbone.head, max(2, classes))
    except UserError:
        sound = False
    if not sound:
        raise UserError(
            f"{backbone.name} does not give logits for {classes} classes once it is copied and "
            "has a head for them. Make it return the output of its last Linear as it is."
        )
    digest = files.digest(backbone.digest, behaviour)
    return replace(backbone, digest=digest, former_digest=backbone.digest)


def _linear(net: nn.Module, path: str) -> nn.Linear:
    module = net.get_submodule(path)
    assert isinstance(module, nn.Linear)
    return module


def _new_head(net: nn.Module, path: str, classes: int) -> nn.Linear:
    old = _linear(net, path)
    head = nn.Linear(old.in_features, classes, bias=old.bias is not None).eval()
    put_at(net, path, head)
    outputs.set_outputs(net, classes)
    return head


@contextmanager
def _seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
