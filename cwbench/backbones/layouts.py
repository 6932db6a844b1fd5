"""Other names under which the same tensors are published."""

import inspect
import re
from collections.abc import Sequence

import torch
from torch import nn

from cwbench.backbones.checkpoints import State

Rules = Sequence[tuple[str, str]]

# DataParallel (around the network, or around VGG's features alone) and torch.compile.
_WRAPPERS = [(r"(?<![^.])(module|_orig_mod)\.", "")]
_HOLDER = [(r"^(model|net)\.", "")]
_OLD_DENSENET = [(r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2.")]
_TIMM_VGG = [
    (r"^pre_logits\.fc1", "classifier.0"),
    (r"^pre_logits\.fc2", "classifier.3"),
    (r"^head\.fc", "classifier.6"),
]
_TRANSFORMERS_RESNET = [
    (r"^resnet\.embedder\.embedder\.convolution", "conv1"),
    (r"^resnet\.embedder\.embedder\.normalization", "bn1"),
    *[(rf"^resnet\.encoder\.stages\.{i}\.layers", f"layer{i + 1}") for i in range(4)],
    *[(rf"\.layer\.{i}\.convolution", f".conv{i + 1}") for i in range(3)],
    *[(rf"\.layer\.{i}\.normalization", f".bn{i + 1}") for i in range(3)],
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    (r"^classifier\.1", "fc"),
]
_TRANSFORMERS_VIT = [
    (r"^vit\.embeddings\.cls_token", "cls_token"),
    (r"^vit\.embeddings\.position_embeddings", "pos_embed"),
    (r"^vit\.embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^vit\.encoder\.layer", "blocks"),
    (r"^vit\.layernorm", "norm"),
    ("layernorm_before", "norm1"),
    ("layernorm_after", "norm2"),
    (r"attention\.attention", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    ("^classifier", "head"),
]
_AUXILIARY_HEADS = ("aux1.", "aux2.", "AuxLogits.")


def translate(state: State, target: State) -> State:
    """`state` under the names of `target`, as far as a known layout explains the difference."""

    def shared(candidate: State) -> int:
        return len(candidate.keys() & target.keys())

    for convert in (_unwrap, _unhold, _old_densenet, _timm_vgg, _resnet, _vit):
        if shared(converted := convert(state)) > shared(state):
            state = converted
    return {k: v for k, v in state.items() if k in target or not k.startswith(_AUXILIARY_HEADS)}


def upgrade_timm(state: State, net: nn.Module) -> State:
    """timm's repositories keep old layouts, which each of its model files knows how to convert."""
    convert = getattr(inspect.getmodule(type(net)), "checkpoint_filter_fn", None)
    return convert(state, net) if convert and state.keys() != net.state_dict().keys() else state


def _rename(state: State, rules: Rules) -> State:
    renamed = {}
    for key, tensor in state.items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    # Were two tensors to get one name, one would be lost unseen.
    return renamed if len(renamed) == len(state) else dict(state)


def _unwrap(state: State) -> State:
    return _rename(state, _WRAPPERS)


def _unhold(state: State) -> State:
    return _rename(state, _WRAPPERS + _HOLDER)


def _old_densenet(state: State) -> State:
    return _rename(state, _OLD_DENSENET)


def _timm_vgg(state: State) -> State:
    """timm holds VGG's hidden linear layers as convolutions."""
    if "pre_logits.fc1.weight" not in state:
        return state
    flat = {
        key: tensor.flatten(1) if key.startswith("pre_logits.") and tensor.dim() == 4 else tensor
        for key, tensor in state.items()
    }
    return _rename(flat, _TIMM_VGG)


def _resnet(state: State) -> State:
    return _rename(state, _TRANSFORMERS_RESNET)


def _vit(state: State) -> State:
    """transformers keeps query, key and value apart, where timm has one matrix."""
    if "vit.embeddings.cls_token" not in state:
        return state
    state = _rename(state, _TRANSFORMERS_VIT)
    for query in [key for key in state if ".attn.query." in key]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in state for part in parts):
            state[query.replace("query", "qkv")] = torch.cat([state.pop(part) for part in parts])
    return state
