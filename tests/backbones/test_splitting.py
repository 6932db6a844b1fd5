import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cwbench.backbones import describe_sites, load_backbone, split

X = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SMALL = load_backbone("small-cnn", None, 4)


@pytest.fixture
def net():
    return copy.deepcopy(SMALL.net)


@given(st.sampled_from(describe_sites(SMALL, 32, everything=True)))
def test_the_halves_make_the_network_at_any_site(site):
    front, back = split(SMALL.net, site.path, X[:1])
    outputs = []
    with back.get_submodule(site.path).register_forward_hook(lambda *call: outputs.append(call[2])):
        assert torch.equal(back(front(X)), SMALL.net(X))
    assert len(outputs) == 2
    assert torch.equal(*outputs)
    assert {*front.parameters(), *back.parameters()} == set(SMALL.net.parameters())


def test_back_holds_the_networks_own_modules_under_their_paths(net):
    front, back = split(net, "block3.bn1", X)
    assert torch.equal(front(X), net[:3](X))
    assert set(back.state_dict()) == {k for k in net.state_dict() if k.startswith(("block3", "fc"))}
    assert back.get_submodule("fc") is net.fc
    back.set_submodule("block3.bn1", nn.Tanh())
    assert not torch.allclose(back(front(X)), net(X))
    net.set_submodule("block3.bn1", nn.Tanh())
    assert torch.equal(back(front(X)), net(X))


def test_back_follows_the_mode_and_can_be_copied_and_moved(net):
    net.train().stem.eval()
    modes, before = [m.training for m in net.modules()], copy.deepcopy(net.state_dict())
    front, back = split(net, "block3.bn1", X)
    assert [m.training for m in net.modules()] == modes
    torch.testing.assert_close(net.state_dict(), before)
    middle = front.eval()(X).detach()
    twin = copy.deepcopy(back).to(torch.float64).eval()
    assert net.fc.weight.dtype == torch.float32
    torch.testing.assert_close(twin(middle.double()).float(), back.eval()(middle))
    assert not torch.allclose(twin(middle.double()).float(), back.train()(middle))


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first = nn.Conv2d(3, 3, 1)
        self.second = nn.Conv2d(3, 3, 1)
        self.site = nn.BatchNorm2d(3)
        self.fc = nn.Linear(3, 2)
        self.middle = middle

    def forward(self, x, mask=None):
        x = self.middle(self, self.first(x if mask is None else x * mask))
        return self.fc(self.site(x).mean((2, 3)))


def test_back_leaves_its_input_alone():
    net = Net(lambda net, x: net.second(x).add(x.relu_())).eval()
    front, back = split(net, "site", X)
    middle = front(X).detach()
    assert torch.equal(back(middle), net(X))
    assert torch.equal(middle, net.first(X))


def test_tied_weights_stay_on_one_side():
    net = Net(lambda net, x: net.second(net.second(x).relu()))
    front, _ = split(net, "site", X)
    assert set(front.parameters()) == set(net.first.parameters())


@pytest.mark.parametrize(
    "middle",
    [
        lambda net, x: net.second(x) if x.sum() > 0 else x,
        lambda net, x: nn.functional.dropout(net.second(x), training=net.training),
        lambda net, x: net.second(x) * (1 if isinstance(x, torch.Tensor) else 2),
        lambda net, x: x,
    ],
    ids=["branches on data", "reads the mode", "traces wrongly", "nothing to cache"],
)
def test_without_a_safe_cut_the_network_stays_whole(middle):
    net = Net(middle)
    for parameter in net.fc.parameters():
        nn.init.zeros_(parameter)
    front, back = split(net, "site", X)
    assert isinstance(front, nn.Identity)
    assert back is net
    assert net.training
