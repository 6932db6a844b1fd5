"""A linear head for weights that were trained on other classes."""

import warnings

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from threadpoolctl import threadpool_limits
from torch import nn

from cwbench.support.errors import UserError
from cwbench.training.trainer import Objective

_MOST_IMAGES = 50_000
# Products an iteration. Below this, NumPy's and SciPy's thread pools only stall each other.
_WORTH_THREADS = 10**9
_STRENGTHS = np.logspace(-3.5, 0.5, 9)


def fit_linear(net: nn.Module, head: nn.Linear, objective: Objective) -> None:
    """Multinomial logistic regression on `head`'s inputs, regularised as a held-out fifth says."""
    if len(objective.labels.unique()) < 2:
        raise UserError("A new head is needed, but the training images are all of one class.")
    random = np.random.default_rng(0)
    rows = np.sort(random.permutation(len(objective.labels))[:_MOST_IMAGES])
    seen: list[torch.Tensor] = []
    with head.register_forward_pre_hook(lambda _, args: seen.append(args[0].cpu())):
        for _ in objective.inputs.take(rows).through(net, "logits").batches("Fitting the head"):
            pass
    x, y = torch.vstack(seen).numpy(), objective.labels[rows].numpy()
    mean, scale = x.mean(0), x.std(0).mean() or 1
    x = (x - mean) / scale
    weights = np.ones(len(y)) if (w := objective.class_weights) is None else w.numpy()[y]
    held_out = random.random(len(y)) < 0.2
    held_out[np.unique(y, return_index=True)[1]] = False

    model, best, lowest = LogisticRegression(warm_start=True), 1.0, np.inf
    threads = 1 if x.size * len(np.unique(y)) < _WORTH_THREADS else None
    with (
        threadpool_limits(threads, "blas"),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        for c in _STRENGTHS if held_out.any() else ():
            model.set_params(C=c).fit(x[~held_out], y[~held_out], weights[~held_out])
            guessed = model.predict_proba(x[held_out])
            loss = log_loss(
                y[held_out], guessed, sample_weight=weights[held_out], labels=np.unique(y)
            )
            if loss > lowest:
                break
            best, lowest = c, loss
        model.set_params(C=best).fit(x, y, weights)

    weight, bias = model.coef_ / scale, model.intercept_ - model.coef_ @ mean / scale
    if len(model.classes_) == 2:
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    with torch.no_grad():
        head.weight.zero_()
        head.weight[model.classes_] = torch.from_numpy(weight).to(head.weight)
        if head.bias is not None:
            # The fitted logits sum to zero, so a class without training images never wins.
            head.bias.fill_(-20)
            head.bias[model.classes_] = torch.from_numpy(bias).to(head.bias)
