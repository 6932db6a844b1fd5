"""A residual network small enough to train on the spot."""

from collections import OrderedDict

from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.skip = nn.Sequential(
            nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        )

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(branch)) + self.skip(x)).relu()


def small_cnn(classes: int) -> nn.Module:
    """For 32 px images, whose maps at the three sites are 8, 8 and 4 cells wide."""
    stem = nn.Sequential(nn.Conv2d(3, 12, 3, 2, 1, bias=False), nn.BatchNorm2d(12), nn.ReLU())
    return nn.Sequential(
        OrderedDict(
            stem=stem,
            block1=Block(12, 16, stride=2),
            block2=Block(16, 32, stride=1),
            block3=Block(32, 64, stride=2),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(64, classes),
        )
    )
