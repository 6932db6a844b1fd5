import pytest
import torch

from cwbench.nn import as_maps, from_maps


@pytest.mark.parametrize(
    ("shape", "channel_dim", "expected"),
    [
        ((2, 3, 4, 5), None, (2, 3, 4, 5)),
        ((2, 4, 5, 3), -1, (2, 3, 4, 5)),
        ((2, 7, 3), None, (2, 3, 7, 1)),
        ((2, 3, 7), 1, (2, 3, 7, 1)),
        ((2, 3), None, (2, 3, 1, 1)),
    ],
)
def test_maps_are_a_view_and_convert_back(shape, channel_dim, expected):
    tensor = torch.randn(shape)
    maps = as_maps(tensor, channel_dim)
    assert maps.shape == expected
    assert maps.data_ptr() == tensor.data_ptr()
    assert torch.equal(from_maps(maps.contiguous(), tensor, channel_dim), tensor)


def test_each_token_is_a_cell():
    tokens = torch.randn(2, 4, 4)
    assert torch.equal(as_maps(tokens)[1, :, 3, 0], tokens[1, 3])


@pytest.mark.parametrize(
    ("tensor", "channel_dim", "cause"),
    [
        (torch.zeros(3), None, "Expected maps"),
        (torch.zeros(1, 1, 1, 1, 1), None, "Expected maps"),
        (torch.zeros(2, 3), 0, "channel_dim"),
        (torch.zeros(2, 3), 2, "channel_dim"),
        ([torch.zeros(2, 3)], None, "list"),
    ],
)
def test_bad_input(tensor, channel_dim, cause):
    with pytest.raises(ValueError, match=cause):
        as_maps(tensor, channel_dim)
