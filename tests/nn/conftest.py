import pytest
import torch

from cwbench.nn import products


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "accelerator"])
def either_path(request, monkeypatch):
    """Run a test as a CPU would compute it, then as a GPU would."""
    monkeypatch.setattr(products, "on_cpu", lambda tensor: request.param == "cpu")
