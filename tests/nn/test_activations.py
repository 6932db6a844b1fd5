from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cwbench.nn import Activation, activation


@pytest.mark.parametrize(
    ("kind", "expected"), [("mean", 1), ("max", 6), ("positive-mean", 4), ("max-pool-mean", 2.5)]
)
def test_known_values(kind, expected):
    assert activation(torch.tensor([[[[2.0, 6, -3, -1]]]]), kind).item() == expected


@given(h=st.integers(1, 10), w=st.integers(1, 10))
def test_pooling_covers_the_whole_map(h, w):
    maps = torch.randn(2, 3, h, w, generator=torch.Generator().manual_seed(0))
    peaks = [tile.amax((2, 3)) for row in maps.split(3, 2) for tile in row.split(3, 3)]
    assert_close(activation(maps, "max-pool-mean"), torch.stack(peaks).mean(0))


def test_a_map_with_nothing_positive_scores_zero():
    maps = torch.full((1, 1, 2, 2), -1.0, requires_grad=True)
    score = activation(maps, "positive-mean")
    score.backward()
    assert score == 0
    assert not maps.grad.any()


@pytest.mark.parametrize("kind", get_args(Activation))
def test_gradient_matches_finite_differences(kind):
    maps = torch.randn(2, 2, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: activation(x, kind), maps)


def test_bad_input():
    with pytest.raises(ValueError, match="Unknown activation"):
        activation(torch.zeros(1, 1, 1, 1), "median")
    with pytest.raises(ValueError, match="shape"):
        activation(torch.zeros(1, 1), "mean")


def test_even_pooling_weighs_a_small_maps_cells_alike_and_is_the_papers_where_that_does():
    one_cell_each = torch.eye(16).view(16, 1, 4, 4)
    assert (activation(one_cell_each, "even-pool-mean") == 0.25).all()
    corner = -torch.eye(16)[15].view(1, 1, 4, 4)
    assert (activation(corner, "max-pool-mean"), activation(corner, "even-pool-mean")) == (-0.25, 0)
    maps = torch.randn(2, 3, 6, 9)
    assert_close(activation(maps, "even-pool-mean"), activation(maps, "max-pool-mean"))
