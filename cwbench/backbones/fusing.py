"""Merging BatchNorms into the convolutions before them, for layers that are never trained."""

from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

_TOLERANCE = 1e-4


@torch.no_grad()
def without_batchnorm(net: nn.Module, example: Tensor) -> nn.Module:
    """A merged copy of `net` in eval mode, or `net` itself if that would change its output."""
    if any(type(module) is nn.BatchNorm2d for module in net.eval().modules()):
        # Tracing runs the network's code on stand-ins, where anything may go wrong.
        with suppress(Exception):
            fused, expected = fuse(net).eval(), net(example.clone())
            if (fused(example.clone()) - expected).norm() <= _TOLERANCE * expected.norm():
                return fused
    return net
