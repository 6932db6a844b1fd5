"""Telling a BatchNorm by what it computes, whatever its class."""

import copy
from collections import OrderedDict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.instancenorm import _InstanceNorm


def batch_norm_parts(norm: nn.Module) -> tuple[int, OrderedDict[str, nn.Module]] | None:
    """A BatchNorm's channels, and the modules that it applies afterwards. None for anything else.

    timm's BatchNormAct2d has an activation inside, and torchvision's FrozenBatchNorm2d is no
    subclass, so such a module is tried against the formula.
    """
    if type(norm).forward in (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward):
        return int(vars(norm)["num_features"]), OrderedDict()
    mean = getattr(norm, "running_mean", None)
    if not isinstance(mean, Tensor) or isinstance(norm, _InstanceNorm):
        return None
    trial = copy.deepcopy(norm).cpu().float()
    trial.eval()
    for following in (OrderedDict(), OrderedDict(trial.named_children())):
        for shape in ((4, len(mean), 3, 5), (16, len(mean))):
            # A module that is something else may fail on these inputs in any way.
            with suppress(Exception):
                if _agrees(trial, nn.Sequential(following), shape):
                    return len(mean), OrderedDict((name, getattr(norm, name)) for name in following)
    return None


@torch.no_grad()
def _agrees(norm: Any, following: nn.Module, shape: tuple[int, ...]) -> bool:
    random = torch.Generator().manual_seed(0)
    # Values of our own, since trained ones may hide an activation: a zero weight does.
    for name in ("running_mean", "running_var", "weight", "bias"):
        if isinstance(tensor := getattr(norm, name, None), Tensor):
            tensor.uniform_(0.5, 1.5, generator=random)
    x = 5 * torch.randn(shape, generator=random)
    statistics = norm.running_mean, norm.running_var
    affine = getattr(norm, "weight", None), getattr(norm, "bias", None)
    expected = nn.functional.batch_norm(x, *statistics, *affine, eps=getattr(norm, "eps", 1e-5))
    return torch.allclose(norm(x), following(expected), rtol=1e-3, atol=1e-3)
