import pytest
import torch
from safetensors.torch import load, save
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn

from cwbench.nn import RoutedNetwork
from cwbench.nn.footprints import ClassAdjustment, with_footprints

D = 12


def draw(n, follows):
    """Channel 0 shows the class faintly. A mark in one cell goes with class 1, this often."""
    classes = torch.randint(2, [n])
    marked = (torch.rand(n) < follows) == classes.bool()
    return *images(classes, marked), classes, marked[:, None]


def images(classes, marked):
    clean = torch.randn(len(classes), D, 3, 3)
    clean[:, 0] += 1.2 * classes[:, None, None] - 0.6
    mark = torch.zeros_like(clean)
    mark[:, 1:3, 1, 1] = torch.tensor([12.0, 6])
    return clean + marked[:, None, None, None] * mark, (clean, clean + mark)


def network():
    layers = nn.Conv2d(D, D, 1), nn.Conv2d(D, 16, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2))
    nn.init.dirac_(net[0].weight)
    return net


def train(model, loss, weights):
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(200):
        optimiser.zero_grad()
        loss(torch.multinomial(weights, 64)).backward()
        optimiser.step()


def test_a_shortcut_goes_through_its_route_and_is_gone_without_it():
    torch.manual_seed(0)
    x, _, classes, labels = draw(2000, follows=0.95)
    plain, routed = network(), RoutedNetwork(network(), "0", ["mark"], 2, D)
    train(plain, lambda r: nn.functional.cross_entropy(plain(x[r]), classes[r]), torch.ones(2000))
    routed.fit_axes(routed.maps(x), labels, classes)
    weights = routed.fit_route(labels, classes)
    train(routed, lambda r: routed.loss(x[r], classes[r], labels[r]), weights)

    _, pair, truth, _ = draw(1000, follows=0.5)

    def effect_and_worst_group(model):
        clean, marked = (model(side).detach() for side in pair)
        hits = [
            (each.argmax(1) == c)[truth == c].float().mean()
            for each in (clean, marked)
            for c in (0, 1)
        ]
        return (marked - clean).diff().square().mean(), min(hits)

    saved = save(routed.state_dict())
    whole, _ = effect_and_worst_group(routed)
    routed.remove("mark")
    left, repaired = effect_and_worst_group(routed)
    assert left < 0.05 * whole
    assert repaired > 0.9 > 0.85 > effect_and_worst_group(plain)[1]
    reloaded = RoutedNetwork(network(), "0", ["mark"], 2, D)
    reloaded.load_state_dict(load(saved))
    assert effect_and_worst_group(reloaded)[0] == whole


def test_the_route_is_scikit_learns_logistic_regression_and_sampling_evens_the_classes():
    torch.manual_seed(0)
    classes = torch.randint(3, [900])
    labels = torch.rand(900, 2) < torch.tensor([[0.9, 0.3], [0.1, 0.3], [0.1, 0.3]])[classes]
    routed = RoutedNetwork(network(), "0", ["a", "b"], 3, D, balance=1)
    weights = routed.fit_route(labels, classes)
    expected = LogisticRegression(C=10, tol=1e-8).fit(labels, classes).coef_.T
    assert routed.route.numpy() == pytest.approx(expected, abs=0.01)
    shares = torch.stack([weights[labels[:, 0] & (classes == c)].sum() for c in range(3)])
    assert shares / shares.sum() == pytest.approx(1 / 3, abs=0.03)


def test_a_footprint_holds_the_shift_and_the_added_variance_but_not_the_class():
    torch.manual_seed(0)
    maps, _, classes, labels = draw(3000, follows=0.9)
    maps[:, 5] *= 1 + labels[..., None]
    adjustment = ClassAdjustment(labels, torch.ones_like(labels), classes)
    vectors = maps.mean((2, 3)).double()
    expected = LinearRegression().fit(torch.cat([labels, classes[:, None]], 1), vectors).coef_[:, 0]
    assert (adjustment.concept_weights @ vectors)[0].numpy() == pytest.approx(expected, abs=1e-6)

    rotation = with_footprints(
        torch.eye(D, 1).roll(1, 0), maps.split(999), adjustment.concept_weights, 2
    )
    assert torch.allclose(rotation.T @ rotation, torch.eye(D).double(), atol=1e-9)
    blanked = rotation[:, :3].square().sum(1)
    assert blanked[[1, 2, 5]].min() > 0.95 and blanked[0] < 0.02
