"""A network with concept axes survives what people do to models."""

import copy
import io

import pytest
import torch
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from cwbench.nn import convert, replace

X = torch.randn(16, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def plain():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 2))


def build(names=("level1", "zèbre")):
    net = plain()
    replace(net, "1", names)
    convert(net, "0", names, [X])
    return net


def timms(kind):
    def average(net):
        ema = kind(net)
        for _ in range(20):
            ema.update(net)
        return ema.module.state_dict()

    return average


def torchs(net):
    ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9999), use_buffers=True)
    for _ in range(20):
        ema.update_parameters(net)
    return ema.module.state_dict()


def pickled(net):
    torch.save(net, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict()


COPIES = {
    "ModelEmaV2": timms(ModelEmaV2),
    "ModelEmaV3": timms(ModelEmaV3),
    "AveragedModel": torchs,
    "soup": lambda net: {k: sum([v] * 7) / 7 for k, v in net.state_dict().items()},
    "blend": lambda net: {k: 0.9999 * v + 0.0001 * v for k, v in net.state_dict().items()},
    "deepcopy": lambda net: copy.deepcopy(net).double().state_dict(),
    "pickle": pickled,
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_loads_back_and_still_knows_its_concepts(name):
    net, fresh = build(), build()
    net(X)
    state = COPIES[name](net)
    fresh.load_state_dict(state)
    torch.testing.assert_close(fresh.eval()(X), net.eval()(X), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="level1"):
        build(["level2", "zèbre"]).load_state_dict(state)


def test_names_that_were_stored_as_bytes_load_even_if_garbled():
    state = build().state_dict()
    state["1.axis_names"] = state["1.axis_names"].byte()
    build().load_state_dict(state)
    state["1.axis_names"] -= 3
    with pytest.warns(UserWarning, match="garbled"):
        build().load_state_dict(state)


def test_the_mean_of_differently_turned_axes_keeps_the_logits():
    net, states = plain().eval(), []
    expected = net(X)
    site = convert(net, "0", ["a"], [X])
    for column in ([1.0, 0, 0, 0], [0.8, 0.6, 0, 0]):
        site.set_axes(torch.tensor(column)[:, None])
        states.append(copy.deepcopy(net.state_dict()))
    net.load_state_dict({key: (states[0][key] + states[1][key]) / 2 for key in states[0]})
    torch.testing.assert_close(net(X), expected, atol=1e-4, rtol=0)


class Reusing(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 1), nn.Conv2d(4, width, 1)
        self.act = nn.Tanh()
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x):
        x = self.norm(self.act(self.second(self.act(self.first(x)))))
        return x * (1 if isinstance(self.norm, nn.BatchNorm2d) else 2) + self.second.bias.sum()


@pytest.mark.parametrize(
    ("path", "says"),
    [("act", "more than once"), ("second", "no attribute 'bias'"), ("norm", "would change")],
)
def test_a_conversion_that_would_break_the_network_leaves_it_as_it_was(path, says):
    net = Reusing(5)
    modules, state = dict(net.named_modules()), copy.deepcopy(net.state_dict())
    with pytest.raises(ValueError, match=says):
        convert(net, path, ["a"], [X])
    assert dict(net.named_modules()) == modules
    assert all(module.training for module in net.modules())
    torch.testing.assert_close(net.state_dict(), state)


def test_a_module_that_is_called_twice_is_converted_with_a_warning():
    net = Reusing(4).eval()
    expected = net(X)
    with pytest.warns(UserWarning, match="called 2 times"):
        convert(net, "act", ["a"], [X])
    torch.testing.assert_close(net(X), expected, atol=1e-4, rtol=0)
