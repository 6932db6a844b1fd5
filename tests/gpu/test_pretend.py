"""The pretend GPU's own rules. Where there is a real one, these check that they are CUDA's."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

ROWS = torch.tensor([0, 1])
REFUSED = {
    "sum": lambda there, here: there + here,
    "product": lambda there, here: here @ there.T,
    "keyword": lambda there, here: torch.add(there, other=here),
    "joined": lambda there, here: torch.cat([there[:1], here]),
    "stacked scalars": lambda there, here: torch.stack([there.sum(), here.sum()]),
    "scalar in place": lambda there, here: here.sum().add_(there.sum()),
    "numpy": lambda there, here: there.numpy(),
    "asarray": lambda there, here: np.asarray(there),
    "index": lambda there, here: here[there > 0],
    "scattered write": lambda there, here: there.__setitem__(ROWS, here),
    "generator": lambda there, here: there.normal_(generator=torch.Generator()),
    "integer product": lambda there, here: there.long() @ there.long(),
    "module": lambda there, here: nn.Linear(2, 2)(there),
    "moved module": lambda there, here: copy.deepcopy(nn.Linear(2, 2).to(there.device))(here),
}
ALLOWED = {
    "scalar": lambda there, here: here.sum() * there,
    "index": lambda there, here: there[ROWS][here > 0],
    "copy": lambda there, here: there.copy_(here),
    "to": lambda there, here: here.to(there) + there,
    "new": lambda there, here: there.new_ones(2) + torch.ones(2, device=there.device),
}


@pytest.fixture
def operands(gpu):
    return torch.ones(2, 2, device=gpu), torch.ones(2, 2)


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses(name, operands):
    with pytest.raises((RuntimeError, TypeError), match=r"device|not implemented"):
        REFUSED[name](*operands)


@pytest.mark.parametrize("name", ALLOWED)
def test_it_allows(name, operands):
    result = ALLOWED[name](*operands)
    assert result.is_cuda and not result.cpu().is_cuda and not operands[1].is_cuda


def test_a_backward_pass_in_python_is_checked(operands):
    there, here = operands

    class Mixing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * here

    with pytest.raises(RuntimeError, match="same device"):
        Mixing.apply(there.requires_grad_()).sum().backward()
