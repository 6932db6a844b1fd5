"""Linear classifiers and cross-validation, shared by the baselines."""

from collections.abc import Callable

import torch
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import roc_auc_score
from torch import Tensor

from cwbench.api import Features, Readout

FOLDS = 4
_CHUNK_VALUES = 2**23


def in_chunks(function: Callable[[Tensor], Tensor], *parts: Tensor) -> Tensor:
    """`function` over the rows of all the parts, which may be mapped files larger than memory."""
    rows = max(1, _CHUNK_VALUES // parts[0][0].numel())
    return torch.cat([function(chunk) for part in parts for chunk in part.split(rows)])


def with_background(train: Features) -> tuple[Tensor, Tensor]:
    """Labels and folds for the rows of `x` and then the background, which counts as negative."""
    none = torch.zeros(len(train.background), train.y.shape[1], dtype=torch.bool)
    return torch.cat([train.y, none]), torch.cat([folds(train), torch.arange(len(none)) % FOLDS])


def folds(train: Features) -> Tensor:
    """Each row's fold. A photograph stays whole, and rare concepts are dealt out evenly."""
    names, group = train.groups.unique(return_inverse=True)
    rarity = torch.where(train.y, train.y.sum(0), len(train.y)).amin(1)
    rarest = torch.full([len(names)], len(train.y)).scatter_reduce(0, group, rarity, "amin")
    order = (rarest.double() + torch.rand(len(names))).argsort()
    return (order.argsort() % FOLDS)[group]


def aucs(scores: Tensor, y: Tensor) -> Tensor:
    """(k,) AUCs of (n, k) scores."""
    return torch.tensor([roc_auc_score(*pair) for pair in zip(y.T, scores.T, strict=True)])


def balanced(y: Tensor, used: Tensor) -> Tensor:
    """Weights (n, m) on the `used` rows that give each class half of each column."""
    positive, negative = used * y, used * ~y
    return sum(side / (2 * side.sum(0).clamp(min=1e-9)) for side in (positive, negative))  # type: ignore[return-value]


class Logistic:
    """Many ridge-penalised logistic regressions on the same rows, solved together.

    Cross-validation needs hundreds. As columns of one product they cost a few scikit-learn fits.
    """

    def __init__(self, x: Tensor) -> None:
        self.mean = x.mean(0)
        centred = x - self.mean
        variances, self.basis = torch.linalg.eigh(centred.T @ centred / len(x))
        self.variances, self.x = variances.clamp(min=0), centred @ self.basis

    def fit(
        self, y: Tensor, weights: Tensor, penalties: Tensor, iterations: int = 60
    ) -> tuple[Tensor, Tensor]:
        """Coefficients (d, m) and biases (m,) that minimise Σᵢ weightᵢ·lossᵢ + penalty·‖w‖²/2."""
        # In these units the Hessian is near the identity, so L-BFGS needs few steps.
        scale = (0.1 * self.variances[:, None] + penalties).rsqrt()
        u, bias = torch.zeros_like(scale), torch.zeros_like(penalties)
        signs = 1 - 2 * y.float()
        signed_weights = signs * weights

        def loss() -> Tensor:
            w = scale * u
            margins = signs * torch.addmm(3 * bias, self.x, w)
            slopes = signed_weights * margins.sigmoid()
            u.grad, bias.grad = scale * (self.x.T @ slopes + penalties * w), 3 * slopes.sum(0)
            fit = (weights * torch.nn.functional.softplus(margins)).sum()
            return fit + (penalties * w.square()).sum() / 2

        search = torch.optim.LBFGS(
            [u, bias], max_iter=iterations, history_size=10, line_search_fn="strong_wolfe"
        )
        search.step(loss)
        coefficients = self.basis @ (scale * u)
        return coefficients, 3 * bias - self.mean @ coefficients

    def fit_folds(
        self, y: Tensor, used: Tensor, fold: Tensor, penalties: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Coefficients (d, folds, p, k) and biases (folds, p, k), each fold left out in turn."""
        n, k = y.shape
        shape = (FOLDS, len(penalties), k)
        kept = fold[:, None, None, None] != torch.arange(FOLDS)[:, None, None]
        labels = y[:, None, None].expand(n, *shape).flatten(1)
        weights = balanced(labels, (kept * used[:, None, None]).expand(n, *shape).flatten(1))
        each = penalties[:, None].expand(shape).flatten()
        # Enough steps to rank the penalties.
        coefficients, bias = self.fit(labels, weights, each, iterations=25)
        return coefficients.unflatten(1, shape), bias.view(shape)


def flat_sgd(train: Features, loss: str) -> Readout:
    """The CW paper's rivals: scikit-learn's defaults on the flattened maps."""
    x = train.x.flatten(1).numpy()
    rows = [SGDClassifier(loss=loss).fit(x, y).coef_[0] for y in train.y.T.numpy()]
    return Readout(torch.stack([torch.from_numpy(row) for row in rows]), view="flat")
