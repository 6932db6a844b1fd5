"""The layer on a real GPU: `sh tests/gpu/run.sh`."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision.models import resnet18

from cwbench.nn import ConceptWhitening, convert, fold, replace

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

DEVICE = "cuda"
NAMES = ["a", "b", "c"]
LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.fixture(autouse=True)
def reproducible():
    torch.manual_seed(0)
    # TF32 convolutions round far more than the differences that these tests look for.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@contextmanager
def no_waiting_for_the_gpu():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def images():
    return torch.randn(16, 3, 64, 64, device=DEVICE)


def network():
    net = resnet18(num_classes=10).to(DEVICE)
    return net, replace(net, "layer2.1.bn1", NAMES)


def assert_near(actual, expected, tolerance):
    assert (actual.cpu() - expected.cpu()).norm() <= tolerance * expected.norm().cpu()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(16, 64, 28, 28), (16, 512, 7, 7), (2, 64, 2, 2)])
@pytest.mark.parametrize("compiled", [False, True])
def test_output_and_gradient_equal_the_cpus_in_float64(shape, layout, compiled):
    torch.compiler.reset()
    reference = ConceptWhitening(shape[1])
    reference.rotation.copy_(torch.linalg.qr(torch.randn_like(reference.rotation))[0])
    layer = torch.compile(copy.deepcopy(reference).to(DEVICE), fullgraph=True, disable=not compiled)
    x, grad = torch.randn(shape) + 3, torch.randn(shape)
    ours = x.to(DEVICE, memory_format=layout, copy=True).requires_grad_()
    theirs = x.double().requires_grad_()
    output, expected = layer(ours), reference.double()(theirs)
    output.backward(grad.to(DEVICE))
    expected.backward(grad.double())
    assert_near(output, expected, 1e-3)
    assert_near(ours.grad, theirs.grad, 1e-3)


def test_alignment_equals_the_cpus():
    layer, reference = ConceptWhitening(32, NAMES).to(DEVICE), ConceptWhitening(32, NAMES)
    maps = {name: torch.randn(8, 32, 7, 7) + torch.randn(32, 1, 1) for name in NAMES}
    layer.align_maps({name: x.to(DEVICE) for name, x in maps.items()})
    reference.align_maps(maps)
    assert_near(layer.rotation, reference.rotation, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_statistics_stay_float32_under_autocast(dtype):
    x = (torch.randn(16, 32, 14, 14, device=DEVICE) + 30).to(dtype)
    layer, reference = (ConceptWhitening(32).to(DEVICE) for _ in range(2))
    with torch.autocast(DEVICE, dtype):
        assert layer(x).dtype == dtype
    reference(x.float())
    assert_close(layer.state_dict(), reference.state_dict())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_training_step_never_waits_for_the_gpu(layout):
    net, layer = network()
    net.to(memory_format=layout)
    optimiser = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    x, labels = images().contiguous(memory_format=layout), torch.randint(10, (16,), device=DEVICE)

    def step():
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = F.cross_entropy(net(x), labels)
            layer.align(net, {name: x + j for j, name in enumerate(NAMES)})
        loss.backward()
        optimiser.step()

    step()  # libraries may synchronise while they start up
    with no_waiting_for_the_gpu():
        step()
    assert layer.alignments == 2
    assert all(parameter.isfinite().all() for parameter in net.parameters())


def test_converting_and_folding_keep_the_logits():
    (net, _), x = network(), images()
    net(x)
    expected = net.eval()(x)
    convert(net, "layer4.1.bn1", NAMES, [x])
    assert_close(net(x), expected, atol=1e-4, rtol=0)
    assert_close(fold(net)(x), expected, atol=1e-4, rtol=0)


def test_a_checkpoint_opens_on_the_cpu(tmp_path):
    (net, layer), x = network(), images()
    net(x)
    layer.align(net, {name: x + j for j, name in enumerate(NAMES)})
    torch.save(net.state_dict(), tmp_path / "net.pt")
    on_cpu = network()[0].cpu().eval()
    on_cpu.load_state_dict(torch.load(tmp_path / "net.pt", "cpu", weights_only=True))
    assert_near(on_cpu(x.cpu()), net.eval()(x), 1e-4)
