"""TCAV scores for 7 concepts against 10 random sets each, by Captum and by cwbench."""

import copy
from collections.abc import Iterator

import torch
from torchvision.models import resnet18

from benchmarks.timing import Options, Table, measure

LAYER, SIZE = "layer4.1.bn1", 128


def tables(options: Options) -> Iterator[Table]:
    # Only here: the other benchmarks need nothing but torch and torchvision.
    from benchmarks.captum_tcav import captum_scores, flat_maps, our_scores

    each, net = options.batch or 50, resnet18().eval()
    for module in net.modules():
        if isinstance(module, torch.nn.ReLU):
            module.inplace = False  # Or Captum's hook would read the layer after its ReLU.
    concepts = [torch.randn(each, 3, SIZE, SIZE) + torch.randn(3, 1, SIZE) for _ in range(7)]
    randoms = [torch.randn(each, 3, SIZE, SIZE) for _ in range(10)]
    images, found = torch.randn(each, 3, SIZE, SIZE), {}
    ours = copy.deepcopy(net).to(memory_format=torch.channels_last).requires_grad_(False)
    activations: list[list[torch.Tensor]] = []

    def captum() -> None:
        found["captum"] = captum_scores(net, LAYER, concepts, randoms, images, 0)[0]

    def cold() -> None:
        activations[:] = [flat_maps(ours, LAYER, sets) for sets in (concepts, randoms)]
        warm()

    def warm() -> None:
        found["ours"] = our_scores(ours, LAYER, activations, images, 0)[0]

    works = {"Captum": captum, "cwbench": cold, "cwbench, activations cached": warm}
    rows = measure(works, options, rounds=1)
    gap = float((found["captum"] - found["ours"]).abs().max())
    title = f"TCAV, 7 concepts × 10 random sets of {each} images, ResNet18 at {SIZE} px, layer 16"
    yield Table(title, rows, ["Captum"], f"Largest difference between the scores: {gap:.3f}.")
