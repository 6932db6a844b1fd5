"""The control metrics, on a network whose answer is known by construction.

Channels 0 and 1 hold the class. Concept j raises channel 2 + j in one cell, and a copy, 5 + j.
The head reads the class channels, and channels 2 and 3 as shortcuts. It ignores the copies.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from cwbench.api import ConceptModel, Readout
from cwbench.metrics._interventions import interventions
from cwbench.plugins.registry import METRICS
from cwbench.records.protocols import FAIR
from cwbench.records.statistics import resample

N, D, K = 120, 400, 3
CHANNELS = torch.eye(D)
PERFECT, IGNORED = CHANNELS[2:5], CHANNELS[5:8]


class Toy:
    def __init__(self, readout, leaning=(6.0, 6.0), copies=0.0):
        torch.manual_seed(0)
        self.classes, self.shortcuts = np.arange(N) // 4 % 2, {0: 0, 1: 1}
        self.weights, self.readout, self.editable = resample(np.arange(N), FAIR), readout, True
        self.clean = 0.02 * torch.randn(N, D, 2, 2)
        self.clean[np.arange(N), self.classes] += 1
        self.cells, self.strengths = torch.randint(4, [N]), 2 + 2 * torch.rand(N)
        self.head = torch.zeros(2, D)
        self.head[[0, 1], [0, 1]] = 1
        self.head[[0, 1], [2, 3]] = torch.tensor(leaning)
        self.head[[0, 1], [5, 6]] = copies
        linear = nn.Linear(D, 2, bias=False).requires_grad_(False)
        linear.weight[:] = self.head
        net = nn.Sequential(nn.Identity(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear)
        self.model = ConceptModel(net, "0", readout)

    def maps(self, concept):
        maps = self.clean.clone()
        for channel in () if concept is None else (2 + concept, 5 + concept):
            maps.flatten(2)[np.arange(N), channel, self.cells] += self.strengths
        return maps

    def inputs(self, concept, rows):
        return iter(self.maps(concept)[rows].split(32))

    def logits(self, concept):
        return self.model(self.maps(concept)).double().numpy()

    def ceiling_logits(self, concept):
        return self.maps(concept)[:, :2].mean((2, 3)).numpy()

    def training_maps(self):
        for concept in (None, 0, 1, 2):
            yield (
                self.maps(concept),
                (torch.arange(K) != (K if concept is None else concept)).expand(N, K),
            )

    def measure(self, name):
        run = SimpleNamespace(fitted=SimpleNamespace(planted=self), concepts=["a", "b", "c"])
        with torch.no_grad():
            return METRICS.load(name)().measure(run)

    def values(self):
        names = ("cause", "spill", "repair", "collateral", "effect_agreement")
        return [self.measure(name).value for name in names]

    def purity(self):
        scores = torch.cat([self.readout(self.maps(concept))[:, 0] for concept in (None, 0)])
        return roc_auc_score(np.arange(2 * N) >= N, scores)


def test_a_perfect_axis_scores_one():
    toy = Toy(Readout(PERFECT))
    assert toy.values() == pytest.approx([1, 0, 1, 0, 1], abs=1e-3)
    assert toy.measure("repair").details == {"untouched": 0, "ceiling": 1}
    cause = toy.measure("cause")
    # A quarter of the strength reaches one logit, six times over; centring halves its square.
    size = 6 / 4 * float(toy.strengths.square().mean() / 2) ** 0.5
    assert cause.details["effect_size"] == pytest.approx(size, rel=1e-4)
    assert (cause.details["pull"], cause.details["warnings"]) == ({"a": 1, "b": 1}, [])


def test_a_random_axis_scores_zero():
    torch.manual_seed(1)
    cause, spill, repair, *_ = Toy(Readout(torch.randn(K, D))).values()
    assert (cause, spill, repair) == pytest.approx([0, 0, 0], abs=0.02)


def test_a_readable_axis_that_the_network_ignores_is_pure_and_causes_nothing():
    toy = Toy(Readout(IGNORED))
    assert toy.purity() == 1
    assert toy.values() == pytest.approx([0, 0, 0, 0, 0], abs=1e-6)


def test_no_edit_scores_as_the_untouched_network():
    toy = Toy(Readout(PERFECT, write=False))
    toy.editable = False
    assert toy.values() == [0, 0, 0, 0, 0]


def test_an_axis_that_carries_half_of_the_effect_leaves_a_quarter_of_its_square():
    assert Toy(Readout(PERFECT), (3.0, 3.0), copies=3.0).measure("cause").value == pytest.approx(
        0.75
    )


def test_the_interval_weighs_photographs_as_every_run_does():
    toy = Toy(
        Readout(PERFECT * torch.tensor([[1], [0], [1]]) + IGNORED * torch.tensor([[0], [1], [0]])),
        (6.0, 3.0),
    )
    toy.strengths[: N // 2] *= 3
    found = toy.measure("cause")
    assert found.details["shortcuts"] == pytest.approx({"a": 1, "b": 0}, abs=1e-6)
    assert found.replicates == pytest.approx(36 / (36 + 9))
    swapped = interventions(toy).swap_effect(0, np.zeros(N, int))
    assert swapped[:, 0] == pytest.approx(0.75 * toy.strengths.numpy(), rel=1e-4)


def test_owning_every_axis_fools_cause_and_spill_shows_it():
    cause, spill, *_ = Toy(Readout(CHANNELS[:8].expand(K, 8, D))).values()
    assert (cause, spill) == pytest.approx([1, 1], abs=1e-3)


def test_leaning_harder_on_the_axis_fools_cause_and_repair_and_the_size_show_it():
    modest, leaning = (Toy(Readout(PERFECT), (w, w), copies=3.0) for w in (3.0, 30.0))
    first, second = modest.measure("cause"), leaning.measure("cause")
    assert second.value > 0.99 > 0.8 > first.value
    assert second.details["effect_size"] > 5 * first.details["effect_size"]
    assert leaning.measure("repair").value == modest.measure("repair").value == 0


def test_a_faint_edit_fools_effect_agreement_and_cause_shows_it():
    cause, *_, agreement = Toy(Readout(PERFECT), (0.1, 0.1), copies=6.0).values()
    assert cause < 0.05 and agreement > 0.99


def test_an_edit_that_overwrites_the_class_is_collateral():
    toy = Toy(Readout(CHANNELS[[0, 1, 4]]))
    assert toy.measure("collateral").value == pytest.approx(0.5, abs=0.15)
    assert toy.measure("clean_top1").value == 1


def test_a_shortcut_that_was_not_learnt_is_named():
    (warning,) = Toy(Readout(PERFECT), (6.0, 0.1)).measure("cause").details["warnings"]
    assert "'b'" in warning
