from collections import OrderedDict

import pytest
import torch
from torch import nn


@pytest.fixture
def linear():
    """Makes a network whose site is its input, and whose logits are ∓ weights · its mean."""

    def make(*weights):
        d = len(weights)
        layers = {"site": nn.Conv2d(d, d, 1, bias=False), "pool": nn.AdaptiveAvgPool2d(1)}
        layers |= {"flat": nn.Flatten(), "head": nn.Linear(d, 2, bias=False)}
        net = nn.Sequential(OrderedDict(layers))
        nn.init.dirac_(net.site.weight)
        net.head.weight.data = torch.tensor([[-1.0], [1.0]]) * torch.tensor(weights)
        torch.manual_seed(0)
        return net

    return make


@pytest.fixture
def shortcut():
    """Channel 0 shows the class. Channel 2 shows a tint, which most of class 1 has."""
    torch.manual_seed(0)
    labels = torch.arange(500) % 2
    tinted = torch.rand(500) < torch.where(labels == 1, 0.85, 0.15)
    images = torch.randn(500, 3, 8, 8)
    images[:, 0] += labels[:, None, None] - 0.5
    images[:, 2] += tinted[:, None, None]
    return images, labels, tinted
