"""Algorithm 1 as one autograd function: five products with the data, forward and backward."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cwbench.nn import iternorm
from cwbench.nn.distributed import sum_over_ranks
from cwbench.nn.moments import batch_moments
from cwbench.nn.precision import full_precision
from cwbench.nn.products import arrange, combine, outer_sum


def whitening_matrix(
    covariance: Tensor, iterations: int, eps: float
) -> tuple[Tensor, list[Tensor]]:
    """IterNorm's W (d, d), and what `covariance_gradient` needs."""
    sigma = covariance.clone()
    sigma.diagonal().add_(eps)
    trace = sigma.diagonal().sum()
    normalised = sigma / trace
    root, saved = iternorm.solver_for(sigma).forward(normalised, iterations)
    return root * trace.rsqrt(), [root, normalised, trace, *saved]


def covariance_gradient(grad_whitening: Tensor, saved: list[Tensor]) -> Tensor:
    """The symmetric gradient for Σ from that for W = P(Σ / tr Σ) / √(tr Σ)."""
    root, normalised, trace, *rest = saved
    symmetric = (grad_whitening + grad_whitening.mT) / 2
    grad = iternorm.solver_for(root).backward(symmetric, rest)
    through_trace = (grad * normalised).sum() + (symmetric * root).sum() / 2
    grad.diagonal().sub_(through_trace)
    return grad * trace.rsqrt() / trace


class WhiteningFunction(torch.autograd.Function):
    """QᵀW(Z − μ) for maps (n, d, h, w) or vectors (n, d), with this batch's μ and W beside it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, rotation: Tensor, iterations: int, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        with full_precision(x):
            maps = arrange(_as_4d(x))
            count, mean, covariance = batch_moments(maps)
            whitening, saved = whitening_matrix(covariance, iterations, eps)
            # A copy, so that Q may be aligned or broadcast before the backward pass.
            rotation = rotation.to(maps.dtype, copy=True)
            matrix = rotation.mT @ whitening
            output = combine(-matrix @ mean, (matrix, maps))
        ctx.save_for_backward(x, rotation, matrix, count, mean, *saved)
        ctx.mark_non_differentiable(mean, whitening)
        return _laid_out_like(x, output), mean, whitening

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor, *_: Tensor) -> tuple[Tensor, None, None, None]:
        x, rotation, matrix, count, mean, *saved = ctx.saved_tensors
        with full_precision(x):
            maps = arrange(_as_4d(x))
            grad = _laid_out_like(maps, _as_4d(grad_output))
            total, grad_matrix = sum_over_ranks(grad.sum((0, 2, 3)), outer_sum(grad, maps))
            grad_whitening = rotation @ (grad_matrix - total.outer(mean))
            through_covariance = covariance_gradient(grad_whitening, saved) * (2 / count)
            bias = -(matrix.mT @ total / count + through_covariance @ mean)
            grad_maps = combine(bias, (matrix.mT, grad), (through_covariance, maps))
        return _laid_out_like(x, grad_maps), None, None, None


def _as_4d(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else x[:, :, None, None]


def _laid_out_like(like: Tensor, maps: Tensor) -> Tensor:
    """Maps with the shape, dtype and memory layout of `like`; never a view, for in-place ReLUs."""
    same = maps.dtype == like.dtype and maps.stride() == like.stride()
    # The compiler turns a tensor that was written through a view into a view.
    if same and not torch.compiler.is_compiling():
        return maps
    return torch.empty_like(like).copy_(maps.view_as(like))
