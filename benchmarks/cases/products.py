"""The layer with each of a CPU's two kernels for its products: `mm`, and oneDNN's convolution."""

from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

from torch import Tensor, nn

from benchmarks.cases.layer import SHAPES, forward_and_backward, maps_and_gradient
from benchmarks.timing import Options, Table, measure
from cwbench.nn import ConceptWhitening, products


def tables(options: Options) -> Iterator[Table]:
    if options.device != "cpu":
        return
    for d, side in SHAPES:
        x, grad = maps_and_gradient(d, side, options)
        step = partial(with_kernel, ConceptWhitening(d), x, grad)
        works = {"mm": partial(step, False), "convolution": partial(step, True)}
        yield Table(
            f"Kernels in the layer, {len(x)}×{d}×{side}×{side}",
            measure(works, options, rounds=11),
            baselines=["mm"],
            note=f"The layer uses {'convolutions' if products._by_convolution(x) else 'mm'} here.",
        )


def with_kernel(layer: nn.Module, x: Tensor, grad: Tensor, convolution: bool) -> None:
    with patch.object(products, "_by_convolution", lambda _: convolution):
        forward_and_backward(layer, x, grad)
