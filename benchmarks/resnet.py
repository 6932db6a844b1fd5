"""The network and the images that the whole-network benchmarks share."""

import torch
from torch import Tensor, nn
from torchvision.models import resnet18

from benchmarks.timing import Options

SITES = {2: "layer1.0.bn1", 8: "layer2.1.bn1", 16: "layer4.1.bn1"}


def network(options: Options) -> nn.Module:
    return resnet18(num_classes=365).to(options.device, memory_format=_layout(options))


def images(batch: int, options: Options) -> Tensor:
    return torch.randn(batch, 3, 224, 224).to(options.device, memory_format=_layout(options))


def precision(options: Options) -> torch.autocast:
    return torch.autocast(options.device, torch.bfloat16, enabled=options.autocast)


def _layout(options: Options) -> torch.memory_format:
    return torch.channels_last if options.channels_last else torch.contiguous_format
