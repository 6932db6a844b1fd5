"""A whole ResNet18 training step at 224 px, with its share of an alignment."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.resnet import SITES, images, network, precision
from benchmarks.timing import Options, Table, Work, measure
from cwbench.nn import replace

ALIGN_EVERY = 20
CONCEPT_COUNTS = (3, 7)


def tables(options: Options) -> Iterator[Table]:
    batch = options.batch or (64 if options.device == "cuda" else 32)
    x = images(batch, options)
    steps = {"BatchNorm": training_step(network(options), x, options)}
    alignments = {}
    for layer, path in SITES.items():
        net = network(options)
        replace(net, path, [])
        steps[f"CW at {layer}"] = training_step(net, x, options)
        for count in CONCEPT_COUNTS:
            alignments[f"CW at {layer}, {count} concepts"] = alignment(path, count, x, options)

    rows = measure(steps, options, rounds=12)
    # An alignment weighs a twentieth in the result, so it needs fewer rounds.
    for name, aligning in measure(alignments, options, rounds=1).items():
        rows[name] = rows[name.partition(",")[0]].plus(aligning, every=ALIGN_EVERY)
    yield Table(
        f"ResNet18 training step, batch {batch}, 224 px",
        rows,
        baselines=["BatchNorm"],
        note=f"Rows with concepts include 1/{ALIGN_EVERY} of an alignment on {batch} images each.",
    )


def training_step(net: nn.Module, x: Tensor, options: Options) -> Work:
    optimiser = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9)
    labels = torch.randint(365, (len(x),), device=x.device)

    def step() -> None:
        with precision(options):
            loss = F.cross_entropy(net(x), labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def alignment(path: str, count: int, x: Tensor, options: Options) -> Work:
    net = network(options)
    batches = {f"concept {j}": x + j for j in range(count)}
    layer = replace(net, path, list(batches))

    def align() -> None:
        with precision(options):
            layer.align(net, batches)

    return align
