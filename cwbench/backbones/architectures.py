"""From a name to an untrained network."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from cwbench.backbones.small_cnn import small_cnn
from cwbench.support.errors import unknown

SMALL_CNN = "small-cnn"
TIMM = "timm:"
RANDOM = "none"
TORCHVISION = "torchvision"
PAPER_WEIGHTS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "vgg16_bn": "timm/vgg16_bn.tv_in1k",
    "densenet161": "timm/densenet161.tv_in1k",
}


def canonical(name: str) -> str:
    """One spelling for each architecture: `VGG16-BN` is `vgg16_bn`; timm's begin with `timm:`."""
    name = name.strip().lower()
    if found := _match(name, [SMALL_CNN, *PAPER_WEIGHTS]) or _match(name, _torchvision_names()):
        return found
    import timm

    model, dot, tag = name.removeprefix(TIMM).partition(".")
    found = model if timm.is_model(model) else _match(model, timm.list_models())
    if not found:
        names = [SMALL_CNN, *_torchvision_names(), *timm.list_models()]
        raise unknown("backbone", name, names, "Your own is given as ./net.py:build.")
    if tag and f"{found}.{tag}" not in (tagged := timm.list_pretrained(f"{found}.*")):
        raise unknown("backbone", name, [found, *tagged])
    return f"{TIMM}{found}{dot}{tag}"


def family(name: str) -> str:
    """A canonical name without library and tag: `timm:resnet18.a1_in1k` is a `resnet18`."""
    return name.removeprefix(TIMM).partition(".")[0]


def build(name: str, classes: int) -> nn.Module:
    if name == SMALL_CNN:
        return small_cnn(classes)
    if name.startswith(TIMM):
        import timm

        return timm.create_model(name.removeprefix(TIMM), num_classes=classes)
    from torchvision import models

    options: dict[str, Any] = {}
    # What torchvision sets when it loads these networks' default weights itself. Auxiliary heads
    # are left out: they turn the output into a tuple in training.
    if name in ("googlenet", "inception_v3"):
        options = {"transform_input": True, "aux_logits": False, "init_weights": False}
    elif name.startswith("vit_"):
        options = {"image_size": models.get_model_weights(name)["DEFAULT"].meta["min_size"][0]}
    return models.get_model(name, num_classes=classes, **options)


def default_weights(name: str) -> str | None:
    """The id of the weights that `name` gets when none are asked for, if it has any."""
    if name == SMALL_CNN:
        return RANDOM
    if name.startswith(TIMM):
        import timm

        config = timm.get_pretrained_cfg(name.removeprefix(TIMM))
        # Its ids for other publishers' repositories name files in those publishers' layouts.
        hub_id = config.hf_hub_id if config else None
        return hub_id if hub_id and hub_id.startswith("timm/") else None
    return PAPER_WEIGHTS.get(name, TORCHVISION)


def _torchvision_names() -> list[str]:
    from torchvision import models

    return models.list_models(models)


def _match(name: str, choices: Iterable[str]) -> str | None:
    def bare(text: str) -> str:
        return re.sub(r"[-_+ ]", "", text)

    return next((choice for choice in choices if bare(choice) == bare(name)), None)
