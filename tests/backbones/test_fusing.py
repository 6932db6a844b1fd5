import pytest
import torch
from torch import nn
from torchvision.models import resnet18

from cwbench.backbones.fusing import without_batchnorm


def norms(net):
    return [module for module in net.modules() if isinstance(module, nn.BatchNorm2d)]


def with_statistics(net):
    torch.manual_seed(0)
    for norm in norms(net):
        norm.running_mean.normal_(std=0.3)
        norm.running_var.uniform_(0.5, 2)
    return net.eval()


def test_a_resnet_keeps_its_function_and_the_original_its_layers():
    net, x = with_statistics(resnet18()), torch.randn(2, 3, 32, 32)
    fused = without_batchnorm(net, x)
    assert (len(norms(fused)), len(norms(net))) == (0, 20)
    other = torch.randn(3, 3, 48, 48)
    torch.testing.assert_close(fused(other), net(other), atol=1e-4, rtol=1e-4)


class SharedConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)

    def forward(self, x):
        return self.conv(self.norm(self.conv(x)))


class Branching(SharedConvolution):
    def forward(self, x):
        return self.norm(self.conv(x)) if x.mean() > 0 else x


@pytest.mark.parametrize("kind", [SharedConvolution, Branching])
def test_a_network_that_cannot_be_merged_is_kept(kind):
    net = with_statistics(kind())
    assert without_batchnorm(net, torch.rand(2, 3, 4, 4)) is net
