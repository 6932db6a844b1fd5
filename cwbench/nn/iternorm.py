"""IterNorm's approximation P of Σₙ^(-1/2), computed in two ways, each with its gradient.

P₀ = I and Pₜ = (3Pₜ₋₁ − Pₜ₋₁³Σₙ)/2, for a symmetric Σₙ of trace 1 (Huang et al., 2019).
Taken literally, this recurrence amplifies rounding errors once it has converged.
"""

import torch
from torch import Tensor

from cwbench.nn import products


class Spectral:
    """The steps act on each eigenvalue alone, so one `eigh` replaces all their products."""

    @staticmethod
    def forward(normalised: Tensor, iterations: int) -> tuple[Tensor, list[Tensor]]:
        """P (d, d), and what `backward` needs."""
        # A diverged network gets NaN from the trace, as from BatchNorm, not an error from LAPACK.
        values, vectors = torch.linalg.eigh(normalised.nan_to_num())
        values = values.double().clamp(min=0)
        roots, slopes = torch.ones_like(values), torch.zeros_like(values)
        for _ in range(iterations):
            cubes = roots**3
            slopes = 1.5 * slopes * (1 - roots**2 * values) - 0.5 * cubes
            roots = 1.5 * roots - 0.5 * cubes * values
        return vectors * roots.to(vectors.dtype) @ vectors.mT, [vectors, values, roots, slopes]

    @staticmethod
    def backward(grad: Tensor, saved: list[Tensor]) -> Tensor:
        """The gradient for Σₙ from that for P, by the Daleckii-Krein formula."""
        vectors, values, roots, slopes = saved
        gaps = values[:, None] - values
        # Between equal eigenvalues the divided difference is the derivative.
        differences = torch.where(gaps.abs() < 1e-11, slopes, (roots[:, None] - roots) / gaps)
        rotated = vectors.mT @ grad @ vectors
        return vectors @ (rotated * differences.to(grad.dtype)) @ vectors.mT


class NewtonSchulz:
    """The stable coupled form, with Y = ΣₙP. Only products, so a GPU never waits for the host."""

    @staticmethod
    def forward(normalised: Tensor, iterations: int) -> tuple[Tensor, list[Tensor]]:
        """P (d, d), and what `backward` needs."""
        identity = torch.eye(len(normalised), dtype=normalised.dtype, device=normalised.device)
        p, y, saved = identity, normalised.clone(), []
        for _ in range(iterations):
            step = torch.addmm(identity, p, y, beta=1.5, alpha=-0.5)
            saved += [p, y, step]
            p, y = step @ p, y @ step
        return p, saved

    @staticmethod
    def backward(grad: Tensor, saved: list[Tensor]) -> Tensor:
        """The gradient for Σₙ from that for P, through the steps in reverse."""
        grad_p, grad_y = grad, torch.zeros_like(grad)
        for start in reversed(range(0, len(saved), 3)):
            p, y, step = saved[start : start + 3]
            grad_step = torch.addmm(grad_p @ p.mT, y.mT, grad_y)
            grad_p = torch.addmm(step.mT @ grad_p, grad_step, y.mT, alpha=-0.5)
            grad_y = torch.addmm(grad_y @ step.mT, p.mT, grad_step, alpha=-0.5)
        return grad_y


def solver_for(tensor: Tensor) -> type[Spectral] | type[NewtonSchulz]:
    return Spectral if products.on_cpu(tensor) else NewtonSchulz
