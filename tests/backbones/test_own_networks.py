import copy

import pytest
import torch
from torch import nn

from cwbench.backbones import describe_sites, from_module, load_backbone, resolve_layer
from cwbench.support.errors import UserError

SOURCE = """
import torch
from torch import nn

def new():
    body = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*body, nn.Linear(4, 3))

def seeded():
    torch.manual_seed(5)
    return new()

def loaded():
    net = new()
    net.load_state_dict(torch.load({file!r}))
    return nn.DataParallel(net)

def new_head():
    net = loaded().module
    net[4] = nn.Linear(4, 3)
    return net

def broken():
    raise KeyError("oops")

def nothing():
    pass
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "net.py").write_text(SOURCE.format(file=str(tmp_path / "net.pth")))
    net = load_backbone(f"{tmp_path / 'net.py'}:seeded", None, 3).net
    net.train()(torch.ones(2, 3, 8, 8))
    torch.save(net.state_dict(), tmp_path / "net.pth")
    return tmp_path / "net.py"


@pytest.mark.parametrize(
    ("function", "weights", "classes", "expected"),
    [
        ("new", None, 3, ("none", False, False)),
        ("new", None, 5, ("none", False, False)),
        ("seeded", None, 3, ("none", False, False)),
        ("new", "net.pth", 3, ("net.pth", True, False)),
        ("loaded", None, 3, ("own", True, False)),
        ("loaded", None, 5, ("own", True, True)),
        ("loaded", "none", 3, ("none", False, False)),
        ("new_head", None, 3, ("own", True, True)),
    ],
)
def test_what_build_loads_counts_as_pretrained(
    script, monkeypatch, function, weights, classes, expected
):
    monkeypatch.chdir(script.parent)
    backbone = load_backbone(f"./net.py:{function}", weights, classes)
    assert (backbone.weights, backbone.pretrained, backbone.needs_head) == expected
    assert (backbone.sites, backbone.head, backbone.input_size) == ({1: "1"}, "4", None)
    logits = backbone.net(torch.ones(2, 3, 8, 8))
    assert logits.shape == (2, classes)
    assert logits.any() != backbone.needs_head
    assert backbone.net[1].running_mean.any() == backbone.pretrained


def test_the_digest_follows_the_source(script):
    before = load_backbone(f"{script}:loaded", None, 3).digest
    assert load_backbone(f"{script}:loaded", None, 3).digest == before
    edited = script.with_name("edited.py")
    edited.write_text(script.read_text().replace("AdaptiveAvg", "AdaptiveMax"))
    assert load_backbone(f"{edited}:loaded", None, 3).digest != before


@pytest.mark.parametrize(("function", "message"), [("broken", "oops"), ("nothing", "NoneType")])
def test_a_faulty_build_is_explained(script, function, message):
    with pytest.raises(UserError, match=message):
        load_backbone(f"{script}:{function}", None, 3)


def test_random_weights_are_seeded_and_leave_the_global_generator_alone():
    state = torch.manual_seed(1).get_state()
    first = load_backbone("small-cnn", None, 4)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(2)
    assert torch.equal(load_backbone("Small_CNN", "none", 4).net.fc.weight, first.net.fc.weight)
    assert load_backbone("small-cnn", "none", 9).digest == first.digest
    assert (first.pretrained, first.needs_head, first.net.training) == (False, False, False)


@pytest.mark.parametrize(
    ("name", "near"), [("resnet81", "resnet18"), ("timm:resnet18.a1_in1", "resnet18.a1_in1k")]
)
def test_an_unknown_backbone_gets_the_nearest_names(name, near):
    with pytest.raises(UserError, match=f"Did you mean .*{near}"):
        load_backbone(name, "none", 4)


class Odd(nn.Module):
    """Registers its modules out of order, and is tied to 32 px without saying so."""

    def __init__(self):
        super().__init__()
        self.scale = 1.0
        self.out = nn.Linear(5, 3)
        self.late = nn.BatchNorm1d(5)
        self.unused = nn.BatchNorm2d(2)
        self.conv = nn.Conv2d(3, 2, 1)
        self.early = nn.BatchNorm2d(2)
        self.relu = nn.ReLU()
        self.pool = nn.MaxPool2d(8, return_indices=True)
        self.hidden = nn.Linear(32, 5)

    def forward(self, x):
        x, _ = self.pool(self.relu(self.early(self.conv(x))))
        return self.out(self.relu(self.late(self.hidden(x.view(-1, 32)))) * self.scale)


def test_a_module_is_copied_and_understood_by_running_it():
    net = Odd().double()
    before = copy.deepcopy(net.state_dict())
    backbone = from_module(net, 7)
    assert (backbone.head, backbone.needs_head, backbone.input_size) == ("out", True, 32)
    assert backbone.sites == {1: "early", 2: "late"}
    assert backbone.net.conv.weight.dtype == torch.float32
    assert net.training
    torch.testing.assert_close(net.state_dict(), before)


def test_a_modules_digest_follows_its_tensors_settings_and_code():
    net = Odd()
    digests = [from_module(net, 3).digest]
    assert from_module(copy.deepcopy(net), 3).digest == digests[0]
    net.scale = 2.0
    digests.append(from_module(net, 3).digest)
    net.early.running_mean += 1
    digests.append(from_module(net, 3).digest)
    for sign in "+-":  # As at a prompt, where there is no source file.
        forward = eval(f"lambda self, x: {sign}Odd.forward(self, x)")
        net.__class__ = type("Odd", (Odd,), {"forward": forward})
        digests.append(from_module(net, 3).digest)
    assert len(set(digests)) == 5


def test_networks_that_cannot_serve_are_explained():
    with pytest.raises(UserError, match="does not end in a Linear"):
        from_module(nn.Sequential(Odd(), nn.Tanh()), 7)
    with pytest.raises(UserError, match=r"logits of shape \(images, classes\)"):
        from_module(nn.Conv2d(3, 2, 1), 2)
    with pytest.raises(UserError, match="fails on RGB images"):
        from_module(nn.Conv2d(1, 2, 1), 2)


def test_layers_by_number_and_by_path():
    backbone = from_module(Odd(), 3)
    assert resolve_layer(backbone, None) == ("late", 2)
    assert resolve_layer(backbone, " 1") == resolve_layer(backbone, "early") == ("early", 1)
    assert resolve_layer(backbone, "hidden") == ("hidden", None)
    assert describe_sites(backbone, 224)[0] == (1, "early", "BatchNorm2d", (2, 32, 32))
    everything = describe_sites(backbone, 32, everything=True)
    assert [site.path for site in everything] == ["conv", "early", "hidden", "late", "out"]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("3", "The nearest are 1 and 2"),
        ("erly", "Did you mean early"),
        ("relu", "called 2 times"),
        ("unused", "never called"),
        ("pool", "not a tensor"),
    ],
)
def test_a_layer_is_refused_with_the_reason(layer, message):
    with pytest.raises(UserError, match=message):
        resolve_layer(from_module(Odd(), 3), layer)


def test_a_path_that_looks_like_a_number():
    backbone = from_module(nn.Sequential(nn.ReLU(), Odd(), nn.Identity(), nn.Identity()), 3)
    assert resolve_layer(backbone, "1") == ("1.early", 1)
    assert resolve_layer(backbone, ".1") == ("1", None)
    with pytest.raises(UserError, match=r"the module of that name is \.3"):
        resolve_layer(backbone, "3")
