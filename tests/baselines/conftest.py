import pytest
import torch

from cwbench.api import Features
from cwbench.api.readout import viewed


@pytest.fixture
def planted():
    """Maps in which concept j shifts channel j, as a method's features and as test maps."""

    def make(view, shift=1.0, n=400, d=10, k=3):
        torch.manual_seed(0)

        def draw():
            y = torch.randint(k + 1, [n])[:, None] == torch.arange(k)
            maps = torch.randn(n, d, 3, 3)
            maps[:, :k] += shift * y[..., None, None]
            return maps, y

        (x, y), test = draw(), draw()
        background = viewed(torch.randn(100, d, 3, 3), view)
        names = tuple("abcdef"[:k])
        groups = torch.arange(n) // 2
        return Features(viewed(x, view), y, background, groups, torch.ones_like(y), names), *test

    return make
