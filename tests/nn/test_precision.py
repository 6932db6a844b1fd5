"""A user's choice of TF32 holds for the network, and not for the whitening in it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cwbench.nn import ConceptWhitening

MATMUL = torch.backends.cuda.matmul
BY_BACKEND = hasattr(torch.backends.mkldnn, "conv")


def tf32_allowed():
    return MATMUL.fp32_precision == "tf32" if BY_BACKEND else MATMUL.allow_tf32


class Products(TorchDispatchMode):
    """Notes, at each float32 matrix product, whether a GPU would round it."""

    def __init__(self):
        super().__init__()
        self.rounded = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "mm" in func.__name__ and args[0].dtype != torch.float64:
            self.rounded.append(tf32_allowed() or args[0].dtype != torch.float32)
        return func(*args, **(kwargs or {}))


@pytest.fixture(params=["high", "medium", "by backend"])
def tf32(request):
    if request.param != "by backend":
        torch.set_float32_matmul_precision(request.param)
    elif BY_BACKEND:
        MATMUL.fp32_precision = "tf32"
    else:
        pytest.skip("needs torch 2.9")
    yield request.param
    torch.set_float32_matmul_precision("highest")


def test_no_product_of_the_layer_is_rounded(either_path, tf32):
    layer, x = ConceptWhitening(8, ["a"]), torch.randn(6, 8, 4, 4, requires_grad=True)
    with Products() as seen, torch.autocast("cpu", torch.bfloat16):
        layer(x).square().sum().backward()
        layer.align_maps({"a": x})
        layer.calibrate([x])
        layer.eval()(x)
    assert len(seen.rounded) > 10
    assert not any(seen.rounded)
    assert tf32_allowed()
    assert tf32 == "by backend" or torch.get_float32_matmul_precision() == tf32


def test_the_layer_compiles_with_tf32_allowed(tf32):
    x = torch.randn(6, 8, 4, 4)
    compiled = torch.compile(ConceptWhitening(8), backend="aot_eager")
    torch.testing.assert_close(compiled(x), ConceptWhitening(8)(x))
    assert tf32_allowed()
    torch.compiler.reset()
