"""One layer, forward and backward, at the four shapes of a ResNet18 at 224 px."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.plain import PlainWhitening
from benchmarks.timing import Options, Table, measure
from cwbench.nn import ConceptWhitening

SHAPES = [(64, 56), (128, 28), (256, 14), (512, 7)]


def tables(options: Options) -> Iterator[Table]:
    for d, side in SHAPES:
        x, grad = maps_and_gradient(d, side, options)
        plain, fused = PlainWhitening(d), ConceptWhitening(d)
        plain.rotation = fused.rotation = torch.linalg.qr(torch.randn(d, d))[0]
        layers = {"BatchNorm": nn.BatchNorm2d(d), "plain": plain, "CW": fused}
        works = {
            name: partial(forward_and_backward, layer.to(options.device), x, grad)
            for name, layer in layers.items()
        }
        pairs = zip(works["plain"](), works["CW"](), strict=True)
        errors = [float((ours - theirs).norm() / theirs.norm()) for theirs, ours in pairs]
        yield Table(
            f"Layer forward and backward, {len(x)}×{d}×{side}×{side}",
            measure(works, options, rounds=15),
            baselines=["BatchNorm", "CW"],
            note="Relative difference from plain: output {:.0e}, gradient {:.0e}.".format(*errors),
        )


def maps_and_gradient(d: int, side: int, options: Options) -> tuple[Tensor, Tensor]:
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    x, grad = torch.randn(2, options.batch or 64, d, side, side)
    return x.to(options.device, memory_format=layout), grad.to(options.device, memory_format=layout)


def forward_and_backward(layer: nn.Module, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    output = layer(x)
    return output.detach(), torch.autograd.grad(output, x, grad)[0]
