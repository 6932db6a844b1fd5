"""ResNet18 inference at 224 px, with the layer as trained and folded into its convolution."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.resnet import SITES, images, network, precision
from benchmarks.timing import Options, Table, measure
from cwbench.nn import fold, replace


def tables(options: Options) -> Iterator[Table]:
    batch = options.batch or (64 if options.device == "cuda" else 8)
    x = images(batch, options)
    works = {"BatchNorm": partial(logits, network(options).eval(), x, options)}
    errors = []
    for layer, path in SITES.items():
        net = network(options)
        replace(net, path, [])
        logits(net, x, options)  # still in train mode, which sets the running statistics
        trained = works[f"CW at {layer}"] = partial(logits, net.eval(), x, options)
        folded = works[f"CW at {layer}, folded"] = partial(logits, fold(net), x, options)
        errors.append(float((folded() - trained()).abs().max()))
    yield Table(
        f"ResNet18 inference, batch {batch}, 224 px",
        measure(works, options, rounds=11),
        baselines=["BatchNorm"],
        note=f"Folding changes a logit by at most {max(errors):.0e}.",
    )


@torch.no_grad()
def logits(net: nn.Module, x: Tensor, options: Options) -> Tensor:
    with precision(options):
        return net(x)
