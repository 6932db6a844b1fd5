"""Insertion that preserves the network's function."""

import copy

import pytest
import torch
from captum.attr import LayerActivation
from safetensors.torch import load, save
from timm.models.vision_transformer import VisionTransformer
from torch import fx, nn
from torch.testing import assert_close
from torchvision.models import resnet18
from torchvision.ops import Permute

from cwbench.nn import convert, output_at, revert

NAMES = ["a", "b"]


def small_net():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        Permute([0, 2, 3, 1]),
        nn.Flatten(),
        nn.Linear(8 * 4 * 4, 6),
    )


def images(n=16, side=6):
    return torch.randn(n, 3, side, side) + 1


def turn(site):
    width = len(site.concepts) * site.axes_per_concept
    columns = torch.linalg.qr(torch.randn(site.num_features, width))[0]
    site.set_axes(columns)
    return columns


def assert_same_logits(net, original, x):
    for training in (False, True):
        assert_close(net.train(training)(x), original.train(training)(x), atol=1e-4, rtol=0)


def test_resnet_logits_are_kept_with_three_sites():
    net, x = resnet18(num_classes=10), images(8, 64)
    original = copy.deepcopy(net)
    for path in ("layer1.0.bn1", "layer2.1.bn1", "layer4.1.bn1"):
        turn(convert(net, path, NAMES, x.split(4)))
    assert_same_logits(net, original, images(8, 64))


def test_an_ill_conditioned_site_with_a_large_mean_adds_only_rounding_noise():
    net, x = nn.Sequential(nn.Identity()), torch.randn(64, 4) @ torch.randn(4, 256) + 30
    turn(convert(net, "0", NAMES, [x]))
    assert_close(net(x), x, atol=0, rtol=2e-5)


def test_vit_logits_are_kept_at_tokens_and_vectors():
    net = VisionTransformer(16, 4, num_classes=5, embed_dim=24, depth=2, num_heads=2)
    original, x = copy.deepcopy(net), images(8, 16)
    sites = [convert(net, path, NAMES, [x]) for path in ("blocks.0", "blocks.1.norm1", "fc_norm")]
    for site in sites:
        turn(site)
    shapes = [output_at(net, site.axes, x).shape for site in sites]
    assert shapes == [(8, 24, 17, 1), (8, 24, 17, 1), (8, 24, 1, 1)]
    assert_same_logits(net, original, images(8, 16))


@pytest.mark.parametrize("wrap", [lambda net: net, fx.symbolic_trace])
def test_gradients_of_the_weights_are_kept(wrap):
    net, x = wrap(small_net()), images()
    original = copy.deepcopy(net)
    turn(convert(net, "0.1", NAMES, [x]))
    grads = [torch.autograd.grad(n(x).square().mean(), [*n.parameters()]) for n in (net, original)]
    assert_close(*grads)


def test_channels_last_maps():
    net, x = small_net(), images()
    original = copy.deepcopy(net)
    site = convert(net, "1", NAMES, [x], channel_dim=-1)
    turn(site)
    assert output_at(net.eval(), site.axes, x).shape == (16, 8, 4, 4)
    assert_same_logits(net, original, x)


def test_axes_are_the_rotated_zca_of_the_shrunk_covariance():
    net, x = small_net().eval(), images(30)
    cells = output_at(net, net[0][1], x).detach().transpose(0, 1).flatten(1)
    site = convert(net, "0.1", NAMES, iter(x.split(7)), shrinkage=0.1)
    turn(site)
    sigma = cells.cov(correction=0)
    shrunk = sigma + 0.1 * sigma.trace() / 8 * torch.eye(8)
    assert_close(site.mean, cells.mean(1))
    assert_close(site.whitening, site.whitening.T)
    assert torch.linalg.eigvalsh(site.whitening).min() > 0
    assert_close(site.whitening @ shrunk @ site.whitening, torch.eye(8))
    a = LayerActivation(net, site.axes).attribute(x).transpose(0, 1).flatten(1)
    assert_close(a, site.rotation.T @ site.whitening @ (cells - site.mean[:, None]))


def test_the_prediction_passes_through_the_axes():
    net, x = small_net().eval(), images()
    site = convert(net, "0.1", NAMES, [x])
    site.axes.register_forward_hook(lambda module, inputs, a: torch.zeros_like(a))
    assert_close(net(x), net[1:](site.mean.relu()[:, None, None].expand(16, 8, 4, 4)))


def test_statistics_are_fixed_until_calibrated_again():
    net, x = small_net(), images()
    norm = copy.deepcopy(net[0][1].state_dict())
    site = convert(net, "0.1", NAMES, [x])
    assert_close(site.inner.state_dict(), norm)
    assert all(module.training for module in net.modules())
    turn(site)
    before = copy.deepcopy(site.axes.state_dict())
    net(3 * x)
    assert_close(site.axes.state_dict(), before)
    site.calibrate(net, [3 * x])
    assert_close(output_at(net.eval(), site.axes, 3 * x).mean((0, 2, 3)), torch.zeros(8))
    assert_close(site.rotation, before["rotation"])


@pytest.mark.parametrize("g", [1, 3, 4])
def test_set_axes_and_scores(g):
    site = convert(small_net(), "0.1", NAMES, num_features=8, axes_per_concept=g, activation="max")
    columns, a = turn(site), torch.randn(5, 8, 4, 4)
    assert_close(site.rotation[:, : 2 * g], columns)
    assert_close(site.rotation.T @ site.rotation, torch.eye(8))
    assert_close(site.scores(a)[:, 1], a[:, g : 2 * g].amax((2, 3)).mean(1))
    with pytest.raises(ValueError, match="orthonormal"):
        site.set_axes(2 * columns)
    with pytest.raises(ValueError, match="shape"):
        site.set_axes(columns[:, :1])


def test_saved_sites_load_only_under_the_same_names():
    net, x = small_net().eval(), images()
    site = convert(net, "0.1", NAMES, [x])
    turn(site)
    state, fresh = load(save(net.state_dict())), small_net().eval()
    loaded = convert(fresh, "0.1", NAMES, num_features=8)
    fresh.load_state_dict(state)
    assert torch.equal(output_at(fresh, loaded.axes, x), output_at(net, site.axes, x))
    assert torch.equal(fresh(x), net(x))
    for names, g in [(NAMES[::-1], 1), (NAMES, 2)]:
        revert(fresh)
        convert(fresh, "0.1", names, num_features=8, axes_per_concept=g)
        with pytest.raises(ValueError, match="same order"):
            fresh.load_state_dict(state)


@pytest.mark.parametrize("paths", [["0", "0.1", "3"], ["0.1", "0"]])
def test_revert_restores_the_state_dict_after_nested_conversions(paths):
    net, x = small_net(), images()
    original = copy.deepcopy(net)
    for path in paths:
        turn(convert(net, path, NAMES, [x]))
    assert_same_logits(net, original, x)
    revert(net)
    assert list(net.state_dict()) == list(original.state_dict())
    assert torch.equal(net.eval()(x), original.eval()(x))


def test_autocast_leaves_the_axes_in_float32():
    net, x = small_net().eval(), images()
    original = copy.deepcopy(net)
    with torch.autocast("cpu", torch.bfloat16):
        site = convert(net, "0.1", NAMES, [x])
        assert output_at(net, site.axes, x).dtype == torch.float32
        assert_close(net(x), original(x))


def test_compiles_as_one_graph():
    net, x = small_net().eval(), images()
    convert(net, "0.1", NAMES, [x])
    assert_close(torch.compile(net, fullgraph=True, backend="aot_eager")(x), net(x))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"path": "0.9"}, "Nearest"),
        ({"batches": None}, "num_features"),
        ({"batches": []}, "no batches"),
        ({"batches": torch.zeros(2, 3, 6, 6)}, "one tensor"),
        ({"batches": [torch.ones(2, 3, 6, 6)]}, "never varies"),
        ({"num_features": 5}, "Expected 5 channels"),
        ({"axes_per_concept": 5}, "only 8 channels"),
        ({"axes_per_concept": 0}, "at least 1"),
        ({"shrinkage": 0}, "shrinkage"),
        ({"concepts": ["a", "a"]}, "Repeated"),
    ],
)
def test_bad_input_leaves_the_network_alone(arguments, cause):
    net = small_net()
    keys = list(net.state_dict())
    with pytest.raises(ValueError, match=cause):
        convert(net, **{"path": "0.1", "concepts": NAMES, "batches": [images()], **arguments})
    assert list(net.state_dict()) == keys


def test_a_module_is_converted_only_once():
    net = small_net()
    convert(net, "0.1", NAMES, num_features=8)
    with pytest.raises(ValueError, match="already converted"):
        convert(net, "0.1", NAMES, num_features=8)
