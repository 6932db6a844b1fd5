import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models import resnet18

from cwbench.nn import ConceptAxes, ConceptWhitening, convert, fold, replace


class Wired(nn.Module):
    def __init__(self, wiring, groups=1):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1, groups=groups)
        self.cw, self.wiring = ConceptWhitening(4), wiring

    def forward(self, x):
        return self.wiring(self.conv, self.cw, x)


class OptionalSkip(Wired):
    def forward(self, x, skip=None):
        y = self.conv(x)
        return self.cw(y) + (y if skip is None else skip)


def trained(net, x):
    net(x)
    for layer in net.modules():
        if isinstance(layer, ConceptWhitening):
            layer.rotation.copy_(torch.linalg.qr(torch.randn_like(layer.rotation))[0])
    return net


def test_a_folded_resnet_has_the_same_logits_and_exports():
    net, x = resnet18(num_classes=10), torch.randn(8, 3, 64, 64)
    layer = replace(net, "layer2.1.bn1", ["a"])
    convert(trained(net, x), "layer1.0", ["a"], [x])
    folded = fold(net)
    assert net.training
    assert net.layer2[1].bn1 is layer
    assert isinstance(folded.layer2[1].bn1, nn.Identity)
    assert not any(isinstance(m, ConceptAxes) or m.training for m in folded.modules())
    assert_close(folded(x), net.eval()(x), atol=1e-4, rtol=0)
    assert_close(torch.export.export(folded, (x,)).module()(x), net(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("wiring", "groups", "merged"),
    [
        (lambda conv, cw, x: cw(conv(x)) + x, 1, True),
        (lambda conv, cw, x: cw(conv(x)), 2, False),
        (lambda conv, cw, x: cw(conv(x).relu()), 1, False),
        (lambda conv, cw, x: cw(y := conv(x)) + y, 1, False),
        (lambda conv, cw, x: conv(cw(conv(x))), 1, False),
        (lambda conv, cw, x: cw(conv(x)) + cw(x), 1, False),
        (lambda conv, cw, x: cw(conv(x)) + conv.weight.sum(), 1, False),
        (lambda conv, cw, x: cw(conv(x)) if x.sum() > 0 else x, 1, False),
        (lambda conv, cw, x: cw(conv(x).mean((2, 3))), 1, False),
    ],
)
def test_merges_only_where_that_is_valid(wiring, groups, merged):
    x = torch.randn(16, 4, 5, 5) + 1
    net = trained(Wired(wiring, groups), x)
    folded = fold(net)
    assert isinstance(folded.cw, nn.Identity if merged else nn.Conv2d)
    assert_close(folded(x), net.eval()(x), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("build", [lambda: OptionalSkip(None), lambda: ConceptWhitening(4)])
def test_optional_arguments_and_a_layer_alone(build):
    x = torch.randn(16, 4, 5, 5)
    net = trained(build(), x)
    assert_close(fold(net)(x), net.eval()(x))
