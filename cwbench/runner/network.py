"""The whole network, from pixels to logits and concept scores."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cwbench.api import ConceptModel


class Normalise(nn.Module):
    """Scales uint8 pixels as the weights expect. Floats count as normalised already."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.float() if pixels.is_floating_point() else (pixels - self.mean) / self.std


def joined(front: nn.Module, model: ConceptModel) -> ConceptModel:
    net = nn.Sequential(OrderedDict(front=front, back=model.net))
    return ConceptModel(net, f"back.{model.layer}", model.readout).eval()


def channels_last(net: nn.Module, example: Tensor) -> nn.Module:
    """The faster layout, unless the network's own code cannot take it."""
    try:
        with torch.no_grad():
            net.to(memory_format=torch.channels_last)(example)
    except RuntimeError:
        net.to(memory_format=torch.contiguous_format)
    return net
