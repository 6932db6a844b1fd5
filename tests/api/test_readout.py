"""Reading and editing, against closed forms."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cwbench.api import Readout
from cwbench.api.readout import SideBySide

D, K = 6, 3


def drawn(seed):
    torch.manual_seed(seed)
    return torch.randn(4, D, 3, 2), torch.randn(K, D), torch.randn(4, 2, 1, 3, 2)


@given(st.integers(0, 999))
def test_a_linear_edit_is_the_oblique_projection_of_its_read_and_write_vectors(seed):
    maps, read, scores = drawn(seed)
    write = read + 0.3 * torch.randn(K, D)
    edited = Readout(read, write=5 * write).edit(maps, [1], scores[:, :1])
    gap = scores[:, 0, 0] - torch.einsum("ndhw,d->nhw", maps, read[1])
    expected = maps + gap[:, None] * (write[1] / (write[1] @ read[1]))[:, None, None]
    assert torch.allclose(edited, expected, atol=1e-3)


def readouts(read):
    def bent(maps):
        return (maps + 0.3 * maps.relu()).mean((2, 3)) @ read.T

    flat = torch.randn(K, D * 6)
    return {
        "pooled": Readout(read),
        "cells": Readout(read, view="cells"),
        "flat": Readout(flat, view="flat"),
        "tiny weights": Readout(read * torch.tensor([[1e-7], [1], [1]])),
        "function": Readout(bent, view="cells"),
        "function of flat maps": Readout(lambda x: x @ flat.T, view="flat"),
        "function that counts cells": Readout(lambda x: x.sum((2, 3)) @ read.T, view="cells"),
        "channels": Readout.of_channels(K),
        "one at a time": SideBySide([Readout(row[None]) for row in read]),
    }


@pytest.mark.parametrize("kind", readouts(torch.ones(K, D)))
def test_two_concepts_both_reach_their_scores_and_the_maps_given_are_kept(kind):
    maps, read, _ = drawn(0)
    readout, before = readouts(read)[kind], maps.clone()
    scores = readout.cell_scores(torch.randn_like(maps))[:, [2, 0]]
    reached = readout.cell_scores(readout.edit(maps, [2, 0], scores))[:, [2, 0]]
    assert ((reached - scores).abs().amax((0, 2, 3, 4)) < 0.01 * scores.std((0, 2, 3, 4))).all()
    assert torch.equal(maps, before)


def test_by_default_nothing_changes_off_the_read_vectors():
    maps, read, scores = drawn(1)
    change = Readout(read).edit(maps, [0, 1], scores) - maps
    others = torch.linalg.svd(read[:2]).Vh[2:]
    assert torch.einsum("ndhw,ed->nehw", change, others).abs().max() < 1e-5


def test_the_cell_scores_of_a_function_are_those_of_a_map_of_that_cell():
    maps, read, _ = drawn(2)
    cells = torch.einsum("ndhw,kd->nkhw", maps, read)[:, :, None]
    assert torch.allclose(
        readouts(read)["function that counts cells"].cell_scores(maps), 6 * cells, atol=1e-4
    )
    assert torch.allclose(Readout(lambda x: x @ read.T).cell_scores(maps), cells, atol=1e-5)


def test_a_concept_with_several_axes_scores_their_mean_and_has_each_set():
    maps, donors = torch.randn(2, 4, D, 3, 2)
    for readout in (Readout(torch.eye(D).view(K, 2, D)), Readout.of_channels(K, "mean", 2)):
        assert torch.allclose(readout(maps), maps.view(4, K, -1).mean(2), atol=1e-6)
        edited = readout.edit(maps, [1], readout.cell_scores(donors)[:, [1]])
        expected = torch.cat([maps[:, :2], donors[:, 2:4], maps[:, 4:]], 1)
        assert torch.allclose(edited, expected, atol=1e-6)
