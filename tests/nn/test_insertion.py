import pytest
import torch
from torch import nn

from cwbench.nn import fold, insert, output_at


@pytest.mark.parametrize("tokens", [False, True], ids=["maps", "tokens"])
def test_the_logits_stay_while_the_axes_whiten_and_turn(tokens):
    torch.manual_seed(0)
    first, shape = (nn.Linear(8, 6), (9, 8)) if tokens else (nn.Conv2d(8, 6, 1), (8, 3, 3))
    net = nn.Sequential(first, nn.Flatten(), nn.Linear(54, 2)).eval()
    images, examples = 1 + torch.randn(300, *shape), 2 + torch.randn(50, *shape)
    before = net(images)
    site = insert(net, "0", ["bright"], 6, activation="mean", iterations=20)
    site.calibrate(net, images.split(64))
    for _ in range(5):
        site.align(net, {"bright": examples})

    assert torch.allclose(net(images), before, atol=1e-4)
    assert torch.allclose(fold(net)(images), before, atol=1e-4)
    cells = output_at(net, site.whitening, images).transpose(0, 1).flatten(1)
    assert torch.allclose(cells.cov(), torch.eye(6), atol=0.01)
    means = output_at(net, site.whitening, examples).mean((0, 2, 3))
    assert means[0] > 0.99 * means.norm()
