from contextlib import nullcontext

import pytest
import torch

from tests.gpu.pretend import pretend_gpu


@pytest.fixture
def gpu():
    """The real one if there is one. Otherwise a pretend one."""
    with nullcontext() if torch.cuda.is_available() else pretend_gpu():
        yield "cuda"
