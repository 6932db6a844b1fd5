"""No product of `cwbench.nn` is left outside `full_precision`."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import cwbench.nn as cw
from cwbench.nn.erasure import Eraser
from tests.gpu.pretend import PRODUCTS

NAMES = ["a", "b"]


class Products(TorchFunctionMode):
    """Sorts the lines that multiply matrices by whether autocast rounded the result."""

    def __init__(self):
        super().__init__()
        self.exact, self.rounded = set(), set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if PRODUCTS.fullmatch(func.__name__):
            frame = sys._getframe(1)
            while Path(frame.f_code.co_filename).is_relative_to(Path(torch.__file__).parent):
                if frame.f_code.co_name == "forward":
                    break  # One of the network's own layers.
                frame = frame.f_back
            if (file := Path(frame.f_code.co_filename)).parent == Path(cw.__file__).parent:
                rounded = result.dtype == torch.bfloat16
                (self.rounded if rounded else self.exact).add(f"{file.name}:{frame.f_lineno}")
        return result


def replaced(net, x, labels):
    layer = cw.replace(net, "1", NAMES)
    layer.calibrate([net[0](x)])
    net(x).sum().backward()
    layer.align(net, dict(zip(NAMES, x.chunk(2), strict=True)))
    cw.fold(net)(x)
    return net


def inserted(net, x, labels):
    site = cw.insert(net, "2", NAMES, 24)
    site.calibrate(net, [x])
    site.align(net, dict(zip(NAMES, x.chunk(2), strict=True)))
    return net


def converted(net, x, labels):
    site = cw.convert(net, "2", NAMES, [x], axes_per_concept=2, split_signs=True)
    cw.fit_axes(site, cw.output_at(net, site.axes, x).mean((2, 3)), labels)
    return cw.with_scores(net)


def routed(net, x, labels):
    model, classes = cw.RoutedNetwork(net, "2", NAMES, 3, 24), torch.arange(len(x)) % 3
    model.fit_axes(model.maps(x).cpu(), labels, classes)
    model.fit_route(labels, classes)
    model.loss(x, classes.to(x.device), labels).backward()
    return model


def erased(net, x, labels):
    eraser = Eraser.along(*torch.randn(2, 2, 24), torch.zeros(2, 1, 1))
    return net.insert(3, eraser.to(x.device))


@pytest.mark.parametrize("use", [replaced, inserted, converted, routed, erased])
def test_autocast_rounds_no_product(use, gpu):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 24, 1), nn.BatchNorm2d(24), nn.ReLU(), nn.Flatten(), nn.Linear(96, 3)
    net, x = nn.Sequential(*layers).to(gpu), torch.randn(60, 3, 2, 2, device=gpu)
    with Products() as products, torch.autocast(gpu, torch.bfloat16):
        use(net, x, torch.rand(60, 2) < 0.5).eval()(x)
    assert products.exact and not products.rounded
