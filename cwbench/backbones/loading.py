"""Putting an architecture, its weights and a head for the task together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from cwbench.backbones import architectures, hub, outputs, own, transformers_models
from cwbench.backbones.architectures import PAPER_WEIGHTS, RANDOM
from cwbench.backbones.backbone import IMAGENET_MEAN, IMAGENET_STD, Backbone, Triple
from cwbench.backbones.digests import behaviour_digest, structure_digest, tensors_digest
from cwbench.backbones.layers import number_sites
from cwbench.backbones.layouts import translate, upgrade_timm
from cwbench.backbones.survey import USUAL_SIZE, demanded_size, survey
from cwbench.backbones.tokens import add_token_sites
from cwbench.backbones.trials import Shape, copy_of, rgb
from cwbench.backbones.weights import Weights, find_weights, numbered_labels
from cwbench.nn.layout import mark_channel_dims
from cwbench.nn.paths import put_at
from cwbench.support import files
from cwbench.support.errors import UserError

OWN = "own"
# Networks are built with this many outputs, so that a random body is the same for every task.
_BUILT_CLASSES = 1000
_QUICK_SIZE = 32


class _Wanted(NamedTuple):
    classes: int
    keep_head: bool


def load_backbone(
    name: str, weights: str | None, classes: int, keep_head: bool = False
) -> Backbone:
    """`weights` is an id or a file; None for the backbone's default; "none" for random ones.

    With `keep_head`, a trained head stays whatever its number of outputs.
    """
    if weights is not None and weights.lower() == RANDOM:
        weights = RANDOM
    wanted = _Wanted(max(2, classes), keep_head)
    with _seeded():
        if own.is_spec(name):
            return _with_token_sites(_load_own(name, weights, wanted))
        if hub.is_spec(name):
            return _with_token_sites(_load_hub(name, weights, wanted))
        return _with_token_sites(_load_named(architectures.canonical(name), weights, wanted))


def from_module(
    net: nn.Module, classes: int, size: int | Shape | None = None, keep_head: bool = False
) -> Backbone:
    """A copy of a user's trained network. `size` is the images' side, or (channels, h, w)."""
    wanted = _Wanted(max(2, classes), keep_head)
    with _seeded():
        backbone = _describe_module(net, wanted.classes, size)
        source = structure_digest(backbone.net, backbone.head)
        return _with_token_sites(_finish_own(backbone, wanted, source))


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


def _load_named(name: str, spec: str | None, wanted: _Wanted) -> Backbone:
    classes, spec = wanted.classes, spec or architectures.default_weights(name)
    if spec is None:
        raise UserError(f"{name} has no default weights. Give --weights a file, a hub id or none.")
    family = architectures.family(name)
    weights = None if spec == RANDOM else find_weights(spec, name)
    if weights and (meant := weights.config.get("architecture", family)) != family:
        raise UserError(f"{weights.label} is for {meant}, not {name}. Use --backbone timm:{meant}.")
    backbone = _describe(name, architectures.build(name, _BUILT_CLASSES), classes, family)
    if backbone.head is None and not (weights and wanted.keep_head):
        backbone = _describe(name, architectures.build(name, classes), classes, family)
    if weights and "architecture" in weights.config and name.startswith(architectures.TIMM):
        weights.state = upgrade_timm(weights.state, backbone.net)
    return _finish(_load(backbone, weights) if weights else _untrained(backbone), wanted)


def _load_hub(name: str, spec: str | None, wanted: _Wanted) -> Backbone:
    repository, config = hub.find(name)
    label, trained = repository.label, spec != RANDOM
    if spec not in (None, RANDOM, name, label):
        raise UserError(f"{label} brings its own weights. Leave --weights out, or give none.")
    if "model_type" not in config:
        net = hub.build_timm(label, config, _BUILT_CLASSES)
        backbone = _describe(label, net, wanted.classes, config["architecture"])
        if not trained:
            return _finish(_untrained(backbone), wanted)
        weights = repository.weights()
        weights.state = upgrade_timm(weights.state, net)
        return _finish(_load(backbone, weights), wanted)
    net, classifies = transformers_models.build(repository, trained, wanted.classes)
    if classifies and net.config.num_labels == 1:  # type: ignore[union-attr]
        outputs.set_outputs(net, 1)
    backbone = _describe(label, net, wanted.classes, config["model_type"])
    backbone = _as_published(backbone, label, repository.description())
    backbone.needs_head = not classifies
    return _finish(backbone if trained else _untrained(backbone), wanted)


def _load_own(name: str, spec: str | None, wanted: _Wanted) -> Backbone:
    build, source = own.find(name)
    net = build()
    backbone = _describe(name, net, wanted.classes)
    source += structure_digest(net, backbone.head)
    if spec is not None and spec != RANDOM:
        return _finish_own(_load(backbone, find_weights(spec, name)), wanted, source)
    # What `build` loaded is the same the second time; what it drew at random is not.
    body_loaded, head_loaded = own.loaded_parts(net, build(), backbone.head)
    if body_loaded and spec is None:
        backbone.needs_head = not head_loaded
        return _finish_own(backbone, wanted, source)
    if body_loaded:
        own.reset(net)
    return _finish_own(_untrained(backbone), wanted, source)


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
        needs_head=False,
        mean=_triple(config.get("mean", IMAGENET_MEAN)),
        std=_triple(config.get("std", IMAGENET_STD)),
        sites=number_sites(net, seen, family),
        input_size=size,
        input_shape=shape,
        classes=seen.classes,
        labels=_labels(config.get("label_names") or _transformers_labels(net)),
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
    if head:
        classes = max(2, _linear(net, head).out_features)  # One logit is two.
        backbone = replace(backbone, needs_head=head_weight is None, classes=classes)
    return _as_published(backbone, weights.label, weights.config)


def _as_published(backbone: Backbone, label: str, config: dict[str, Any]) -> Backbone:
    return replace(
        backbone,
        weights=label,
        mean=_triple(config.get("mean") or backbone.mean),
        std=_triple(config.get("std") or backbone.std),
        crop_ratio=min(1, float(config.get("crop_pct") or 1)),
        labels=_labels(config.get("labels")) or backbone.labels,
    )


def _transformers_labels(net: nn.Module) -> list[str] | None:
    named = getattr(getattr(net, "config", None), "id2label", None)
    return numbered_labels(named) if isinstance(named, dict) else None


def _labels(names: Sequence[object] | None) -> tuple[str, ...] | None:
    return tuple(map(str, names)) if names else None


def _finish(backbone: Backbone, wanted: _Wanted, source: str = "") -> Backbone:
    """Give the network the head that is wanted, and its digest."""
    net, head = backbone.net, backbone.head
    trained = backbone.pretrained and not backbone.needs_head
    classes = backbone.classes if trained and wanted.keep_head else wanted.classes
    if head is None and backbone.classes != classes:
        raise UserError(
            f"{backbone.name} does not have the task's {classes} outputs, and does not end in a "
            "Linear layer that could be fitted instead. End it with one."
        )
    fresh = head is not None and (not trained or backbone.classes != classes)
    if head and fresh:
        for parameter in _new_head(net, head, classes).parameters():
            if backbone.pretrained:
                nn.init.zeros_(parameter)
    for key, tensor in (*net.named_parameters(), *net.named_buffers()):
        if tensor.numel() and tensor.max().isnan():
            raise UserError(f"The weights of {backbone.name} hold NaN in {key}. Use other ones.")
    content = tensors_digest(net.state_dict(), without=head if fresh else None)
    digest = files.digest(content, backbone.mean, backbone.std, source)
    return replace(
        backbone,
        digest=digest,
        classes=classes,
        needs_head=fresh and backbone.pretrained,
        labels=None if fresh else backbone.labels,
        replaced_outputs=backbone.classes if fresh and trained else None,
    )


def _finish_own(backbone: Backbone, wanted: _Wanted, source: str) -> Backbone:
    """Also check the finished network, and let its digest follow what it computes."""
    net, shape = backbone.net, backbone.input_shape or rgb(backbone.input_size or USUAL_SIZE)
    behaviour = behaviour_digest(net, shape)
    own.warn_if_unsteady(net, shape)
    backbone = _finish(backbone, wanted, source)
    classes = backbone.classes
    try:
        # On a copy, as each method gets one.
        seen = survey(copy_of(net), shape)
        sound = (seen.head, seen.classes) == (backbone.head, classes)
    except UserError:
        sound = False
    if not sound:
        raise UserError(
            f"{backbone.name} does not give logits for {classes} classes once it is copied and "
            "has a head for them. Make it return the output of its last Linear as it is."
        )
    digest = files.digest(backbone.digest, behaviour)
    return replace(backbone, digest=digest, former_digest=backbone.digest)


def _with_token_sites(backbone: Backbone) -> Backbone:
    """After the digest is taken, since they change nothing."""
    net, paths = backbone.net, backbone.sites.values()
    # A transformer's numbered sites are blocks; a convolutional network's are single layers.
    if any(any(True for _ in net.get_submodule(path).children()) for path in paths):
        shape = backbone.input_shape or rgb(backbone.input_size or USUAL_SIZE)
        add_token_sites(net, paths, survey(net, shape))
    return backbone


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
