"""Products between d×d matrices and maps (n, d, h, w), in the layout that the maps already have.

They are matrix products and not 1×1 convolutions, which cuDNN rounds to TF32 by default.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

CACHED_VALUES = 2**19  # about as many floats as stay in a core's cache
FEWEST_CELLS = 48  # that make an image worth a product of its own on a CPU


def on_cpu(tensor: Tensor) -> bool:
    """The one switch between the ways that suit a CPU and those that suit an accelerator."""
    return tensor.device.type == "cpu"


def precise(tensor: Tensor) -> Tensor:
    """The tensor in float32, or as it is if float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def full_precision(tensor: Tensor) -> AbstractContextManager[object]:
    """A context in which autocast leaves products on this tensor's device alone."""
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


def transform(maps: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    """matrix @ cell + bias at every cell, differentiably: (n, d, h, w) -> (n, e, h, w)."""
    n, _, h, w = maps.shape
    if maps.is_contiguous() and h * w > 1:
        flat = torch.baddbmm(bias[:, None], matrix.expand(n, -1, -1), maps.flatten(2))
        return flat.unflatten(2, (h, w))
    return F.linear(maps.movedim(1, -1), matrix, bias).movedim(-1, 1)


def arrange(maps: Tensor) -> Tensor:
    """The maps in float32 or better, in a layout that `outer_sum` and `combine` need not copy."""
    layout = torch.contiguous_format if _image_by_image(maps) else torch.channels_last
    return precise(maps).contiguous(memory_format=layout)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """The sum over all cells of left rightᵀ, (d, d), for arranged maps."""
    left, right = _matrices(left), _matrices(right).mT
    if on_cpu(left):
        # One image after another, without a d×d result for each.
        return left.new_zeros(left.shape[1], left.shape[1]).addbmm_(left, right)
    return torch.bmm(left, right).sum(0)


def scatter(maps: Tensor, mean: Tensor) -> Tensor:
    """The sum over all cells of (cell − mean)(cell − mean)ᵀ, (d, d), for arranged maps."""
    parts: Sequence[Tensor] = [maps]
    if on_cpu(maps) and not torch.compiler.is_compiling():
        # A centred copy of the whole batch would cost more in page faults than the product does.
        parts = maps.split(max(1, CACHED_VALUES // maps.shape[1:].numel()))
    total = mean.new_zeros(len(mean), len(mean))
    for part in parts:
        # Centring first: E[xxᵀ] − μμᵀ loses every digit when the mean is large.
        centred = part - mean[:, None, None]
        total += outer_sum(centred, centred)
    return total


def combine(bias: Tensor, *terms: tuple[Tensor, Tensor]) -> Tensor:
    """bias + Σ matrix @ cell over (matrix, arranged maps) terms, written into one new tensor."""
    result = torch.empty_like(terms[0][1]).copy_(bias[:, None, None])
    target = _matrices(result)
    for matrix, maps in terms:
        target.baddbmm_(matrix.expand(len(target), -1, -1), _matrices(maps))
    return result


def _image_by_image(maps: Tensor) -> bool:
    """Whether one product for each image beats transposing the batch for a single product."""
    _, d, h, w = maps.shape
    return maps.is_contiguous() and h * w >= (FEWEST_CELLS if on_cpu(maps) else d)


def _matrices(maps: Tensor) -> Tensor:
    """A view (b, d, cells) of arranged maps."""
    if _image_by_image(maps):
        return maps.flatten(2)
    return maps.movedim(1, -1).flatten(0, 2).mT[None]
