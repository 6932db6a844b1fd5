from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss
from sklearn.utils.class_weight import compute_sample_weight
from torch import nn

from cwbench.api import ConceptModel, Readout
from cwbench.metrics.importance import (
    Attribution,
    AxisImportance,
    Importance,
    Losses,
)
from cwbench.nn import convert


def toy(images=60, batch=7):
    """Three unbalanced classes, decided by channels 0 and 1 of four. Sorted, as real data is."""
    torch.manual_seed(0)
    x = torch.randn(images, 4, 2, 2)
    head = nn.Linear(4, 3).requires_grad_(False)
    head.weight[:] = torch.tensor([[0.0, 0, 0, 0], [6, 0, 0, 0], [0, 6, 0, 0]])
    head.bias[:] = torch.tensor([2.0, 0, -1])
    net = nn.Sequential(nn.Identity(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    targets, order = net(x).argmax(1).sort(stable=True)
    x = x[order]
    readout = Readout(torch.eye(4)[[0, 3]])
    fitted = SimpleNamespace(
        model=ConceptModel(net, "0", readout),
        readout=readout,
        axes_per_concept=1,
        inputs=lambda split, rows: iter(x[np.asarray(rows)].split(batch)),
    )
    return x, SimpleNamespace(
        fitted=fitted,
        concepts=["used", "unused"],
        classes=["a", "b", "c"],
        labels=np.ones((images, 2), bool),
        targets=targets.numpy(),
        main_weights=np.random.default_rng(0).exponential(size=(5, images)),
        mean=np.zeros(4),
    )


def balanced_loss(targets, probabilities, weights=1):
    weights = weights * compute_sample_weight("balanced", targets)
    return log_loss(targets, probabilities, sample_weight=weights)


@pytest.mark.parametrize("batch", [1, 7, 100])
def test_importance_equals_scikit_learns_losses_under_one_permutation_of_the_whole_set(batch):
    x, run = toy(batch=batch)
    found, permuted = Importance().measure(run), x.clone()
    permuted[:, 0] = x[np.random.RandomState(0).permutation(len(x)), 0]
    p, q = (run.fitted.model(inputs).double().softmax(1).numpy() for inputs in (x, permuted))

    def ratio(weights=1):
        return balanced_loss(run.targets, q, weights) / balanced_loss(run.targets, p, weights)

    assert ratio() > 3
    assert found.per_concept == pytest.approx([ratio(), 1], rel=1e-4)
    assert found.concept_replicates[2, 0] == pytest.approx(ratio(run.main_weights[2]), rel=1e-4)
    for c in range(3):
        own = run.targets == c
        expected = balanced_loss(own, q[:, c]) / balanced_loss(own, p[:, c])
        assert found.details["per_class"][c] == pytest.approx([expected, 1], rel=1e-4)


def test_a_certain_mistake_has_a_finite_loss_and_an_untested_class_has_none():
    losses = Losses(np.array([0, 1]), 3)
    losses.add(torch.tensor([[900.0, 0, -900], [900, 0, -900]]))
    assert losses.tested.tolist() == [0, 1]
    assert losses.per_class == pytest.approx([450, 450])


def test_a_concept_with_several_axes_has_each_of_them_permuted():
    x, run = toy()
    net = run.fitted.model.net
    site = convert(net, "0", run.concepts, num_features=4, axes_per_concept=2)
    run.fitted.model = ConceptModel(net, "0.axes", site.scores)
    run.fitted.readout, run.fitted.axes_per_concept = Readout.of_channels(2, "mean", 2), 2
    # With both deciding channels switched, each image gets its donor's prediction.
    p = net(x).double().softmax(1).numpy()
    q = p[np.random.RandomState(0).permutation(len(x))]
    expected = balanced_loss(run.targets, q) / balanced_loss(run.targets, p)
    assert Importance().measure(run).per_concept == pytest.approx([expected, 1], rel=1e-4)
    assert AxisImportance().measure(run).details["named"] == {"used": [0, 1], "unused": [2, 3]}


def test_a_readout_without_an_edit_has_no_importance_but_its_channels_do():
    _, run = toy()
    run.fitted.axes_per_concept = 0
    assert Importance().measure(run) is None
    assert AxisImportance().measure(run).details["named"] == {}


def test_all_axes_are_measured_on_a_subset_that_keeps_the_rare_class():
    _, run = toy(images=2000, batch=500)
    run.targets[run.targets == 2] = [2] + [0] * ((run.targets == 2).sum() - 1)
    seen, inputs = set(), run.fitted.inputs
    run.fitted.inputs = lambda split, rows: (
        (split == "main" and seen.update(rows)) or inputs("", rows)
    )
    details = AxisImportance().measure(run).details
    assert details["images"] == len(seen) == 256
    assert sorted(np.bincount(run.targets[list(seen)])) == [1, 127, 128]
    assert details["axes"][:2].min() > 1.5 and details["axes"][2:] == pytest.approx(1)
    assert details["concepts"] == pytest.approx(details["axes"][[0, 3]])
    assert details["named"] == {"used": [0], "unused": [3]}


def test_attribution_keeps_every_list_and_skips_classes_without_images():
    _, run = toy()
    accounts = [{"weight": [0.5, 0], "residual": [0.8]}, {}, {"weight": [0.1, 0], "residual": [1]}]
    run.fitted.attribute = lambda: accounts
    found = Attribution().measure(run)
    assert found.per_concept == pytest.approx([0.3, 0])
    assert found.details == {
        "classes": ["a", "c"],
        "quantities": {"weight": [[0.5, 0], [0.1, 0]], "residual": [[0.8], [1]]},
    }
    run.fitted.attribute = lambda: None
    assert Attribution().measure(run) is None
