"""Turning `ConceptAxes` towards what tells each concept from everything else."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from cwbench.nn.axes import ConceptAxes
from cwbench.nn.decorrelation import correlation_penalty
from cwbench.nn.precision import full_precision

_SHRINKAGES = (0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8)
_FOLDS = 5
_CURVATURE = 0.2
"""The logistic loss's typical second derivative, which turns a shrinkage into a ridge."""


@torch.no_grad()
def fit_axes(
    site: ConceptAxes,
    vectors: Tensor,
    labels: Tensor,
    known: Tensor | None = None,
    groups: Tensor | None = None,
    *,
    decorrelation: float = 0.5,
) -> None:
    """Fit the site's named axes. The network's function does not change.

    Each axis's mean activation tells its concept from all other examples by a logistic loss, while
    the axes stay orthogonal in whitened space. Cross-validation chooses the regularisation.

    Args:
        site: calibrated, as `convert` leaves it when given batches.
        vectors: (n, d) outputs of `site.axes`, averaged over space, for examples of the concepts
            and of other things.
        labels: (n, k) booleans.
        known: (n, k) False where an example is neither positive nor negative.
        groups: (n,) the photograph behind each example, which cross-validation keeps whole.
        decorrelation: the weight of `correlation_penalty`.
    """
    shapes = (len(labels), len(site.mean)), (len(vectors), len(site.concepts))
    if (vectors.shape, labels.shape) != shapes:
        raise ValueError(
            f"Expected vectors (n, {len(site.mean)}) and labels (n, {len(site.concepts)}), "
            f"got {tuple(vectors.shape)} and {tuple(labels.shape)}."
        )
    labels = labels.bool().cpu()
    known = torch.ones_like(labels) if known is None else known.bool().cpu()
    positive, negative = labels & known, ~labels & known
    for name, usable in zip(site.concepts, positive.any(0) & negative.any(0), strict=True):
        if not usable:
            raise ValueError(f"{name!r} needs both examples and counter-examples.")

    # Whitening magnifies faint, noisy directions, so regularise in the channels' own basis.
    whitened = vectors.cpu().double() @ site.rotation.cpu().double().mT
    colouring = torch.linalg.inv(site.whitening.cpu().double())
    x = (whitened - whitened.mean(0)) @ colouring
    scale = (x.var(0) + 1e-3 * x.var(0).mean()).sqrt().clamp(min=1e-12)
    x = x / scale
    groups = torch.arange(len(x)) if groups is None else groups.cpu()
    shrinkage = _cross_validate(x, positive, negative, groups)
    variances, basis, contrasts = _spectrum(x, positive, negative)
    spread = (variances * (1 - shrinkage) + shrinkage).sqrt()
    # In this basis the loss's Hessian is close to the identity.
    basis = basis / spread
    ridge = _CURVATURE * shrinkage / (1 - shrinkage) / spread**2
    to_whitened = colouring @ (basis / scale[:, None])
    start = contrasts / spread[:, None]
    axes = _optimise(x @ basis, positive, negative, start, ridge, to_whitened, decorrelation)
    site.set_axes(_widened(axes, whitened, positive, site.axes_per_concept))


def _spectrum(x: Tensor, positive: Tensor, negative: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The variances (d,) and principal axes of x, and the contrasts (d, k) along those."""
    variances, basis = torch.linalg.eigh(x.mT.cov().reshape(x.shape[1], -1))
    shares = [side.double() / side.sum(0).clamp(min=1) for side in (positive, negative)]
    return variances.clamp(min=0), basis, basis.mT @ (x.mT @ (shares[0] - shares[1]))


def _cross_validate(x: Tensor, positive: Tensor, negative: Tensor, groups: Tensor) -> float:
    """The shrinkage with which Fisher's discriminant, a cheap stand-in, ranks best."""
    shrinkages = x.new_tensor(_SHRINKAGES)[:, None, None]
    fold = groups.unique(return_inverse=True)[1] % _FOLDS
    scores = x.new_zeros(len(_SHRINKAGES), *positive.shape)
    for held in (fold == number for number in fold.unique()):
        if (~held).sum() > 1:
            variances, basis, contrasts = _spectrum(x[~held], positive[~held], negative[~held])
            shrunk = variances[:, None] * (1 - shrinkages) + shrinkages
            scores[:, held] = (x[held] - x[~held].mean(0)) @ basis @ (contrasts / shrunk)
    ranks = scores.argsort(1).argsort(1).double()
    leads = (ranks * (positive / positive.sum(0) - negative / negative.sum(0))).sum((1, 2))
    return _SHRINKAGES[int(leads.argmax())]


def _optimise(
    x: Tensor,
    positive: Tensor,
    negative: Tensor,
    start: Tensor,
    ridge: Tensor,
    to_whitened: Tensor,
    decorrelation: float,
) -> Tensor:
    """Orthonormal axes (d, k) of least logistic loss, from filters (d, k) on x's columns."""
    k, variances = start.shape[1], x.var(0)
    penalty = correlation_penalty(positive, positive | negative)
    x, signs = x.float(), 1 - 2 * positive.float()
    weights = (positive / positive.sum(0) + negative / negative.sum(0)) / 2
    metric = to_whitened.mT @ to_whitened
    # The nudge parts two concepts that have the very same examples.
    nudge = torch.randn(start.shape, generator=torch.Generator().manual_seed(0))
    free = (normalize(start, dim=0) + 1e-3 * normalize(nudge, dim=0)).contiguous().requires_grad_()
    bias = x.new_zeros(k, dtype=free.dtype, requires_grad=True)

    def orthonormal() -> Tensor:
        triangle = torch.linalg.cholesky(free.mT @ metric @ free)
        return torch.linalg.solve_triangular(triangle.mT, free, upper=True, left=False)

    def loss() -> Tensor:
        # An axis has unit length, so the free filter's own length serves as its gain.
        filters = normalize(orthonormal(), dim=0) * free.norm(dim=0)
        fit = (weights * softplus(signs * (x @ filters.float() + bias))).sum() + (
            ridge @ filters.square()
        ).sum() / 2
        total = fit / k + decorrelation * penalty(filters.mT * variances @ filters)
        free.grad, bias.grad = (g.contiguous() for g in torch.autograd.grad(total, [free, bias]))
        return total

    search = torch.optim.LBFGS(
        [free, bias], max_iter=100, history_size=20, line_search_fn="strong_wolfe"
    )
    with full_precision(x):
        search.step(loss)
    return to_whitened @ orthonormal()


def _widened(axes: Tensor, whitened: Tensor, positive: Tensor, each: int) -> Tensor:
    """`each` axes a concept, whose mean is its axis. They differ as its examples differ most."""
    mixing = torch.linalg.qr(axes.new_ones(each, 1), mode="complete").Q
    mixing = mixing * mixing[0, 0].sign()
    taken, columns = axes, []
    for axis, rows in zip(axes.mT, positive.mT, strict=True):
        facets = axes[:, :0]
        if each > 1:
            rest = torch.linalg.qr(taken, mode="complete").Q[:, taken.shape[1] :]
            examples = (whitened[rows] - whitened[rows].mean(0)) @ rest
            facets = rest @ torch.linalg.eigh(examples.mT @ examples).eigenvectors[:, 1 - each :]
            taken = torch.cat([taken, facets], 1)
        columns.append(torch.cat([axis[:, None], facets], 1) @ mixing.mT)
    return torch.cat(columns, 1)
