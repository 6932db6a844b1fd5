"""Trying a network on made-up images, with its failures explained."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from cwbench.nn.capture import evaluating
from cwbench.support.errors import UserError

Shape = tuple[int, ...]


def rgb(size: int) -> Shape:
    return 3, size, size


def trial_images(shape: Shape, count: int = 2) -> Tensor:
    """Two by default, since `squeeze()` treats a single image differently."""
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(0))


def run(net: nn.Module, images: Tensor, gradients: bool = False, training: bool = False) -> Any:
    """What `net` returns. Its modes and the random generator are left as they were."""
    device = next(net.parameters(), images).device
    try:
        with evaluating(net), torch.set_grad_enabled(gradients), torch.random.fork_rng(devices=[]):
            net.train(training)
            return net(images.to(device, copy=True))
    except Exception as error:
        channels, height, width = images.shape[1:]
        kind = "RGB" if channels == 3 else f"{channels}-channel"
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"The network fails on {kind} images of {height}×{width} px: "
            f"{type(error).__name__}: {cause}."
        ) from error


def copy_of(net: nn.Module) -> nn.Module:
    # Pruning and the older weight_norm keep a computed weight, which deepcopy refuses.
    values = (value for module in net.modules() for value in vars(module).values())
    computed = {id(v): v.detach().clone() for v in values if isinstance(v, Tensor) and v.grad_fn}
    try:
        return copy.deepcopy(net, computed)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"The network must survive copy.deepcopy, but: {cause}") from error
