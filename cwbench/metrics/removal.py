"""What happens downstream when a concept's direction is taken out of the site."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from cwbench.api import ConceptModel, Evidence, Measurement, Metric
from cwbench.metrics.leakage import halves
from cwbench.metrics.purity import auc

Edit = Callable[[Tensor], Tensor]

_EXAMPLES = 128
_RANDOM_DIRECTIONS = 8


def directions(run: Evidence) -> Tensor | None:
    """(k, d) unit vectors: the shift of all cells that raises each concept's score fastest.

    For a linear readout it is the readout's own direction. None if there is no gradient.
    """
    model, found = run.lab.model, []
    for concept, positive in enumerate(run.labels.T):
        maps = model.maps(next(run.lab.inputs("concepts", np.flatnonzero(positive))))
        with torch.enable_grad():
            shift = maps.new_zeros(maps.shape[1], 1, 1).requires_grad_()
            try:
                (gradient,) = torch.autograd.grad(
                    model.readout(maps + shift)[:, concept].sum(), shift
                )
            except RuntimeError:
                return None
        found.append(gradient.flatten())
    return nn.functional.normalize(torch.stack(found))


def removing(direction: Tensor, mean: np.ndarray) -> Edit:
    """Sets every cell's component along a unit direction to that of the mean."""
    level = torch.tensor(mean).to(direction) @ direction

    def edit(maps: Tensor) -> Tensor:
        excess = torch.einsum("ndhw,d->nhw", maps, direction) - level
        return maps - excess[:, None] * direction[:, None, None]

    return edit


class DirectionRemoval(Metric):
    """The change in the prediction without the direction, over that without a random one."""

    name = "direction_removal"
    direction = "neither"
    scope = "readout"

    def measure(self, run: Evidence) -> Measurement | None:
        if (found := directions(run)) is None:
            return None
        model, effects = run.lab.model, []
        for direction, positive in zip(found, run.labels.T, strict=True):
            inputs = torch.cat(
                list(run.lab.inputs("concepts", np.flatnonzero(positive)[:_EXAMPLES]))
            )
            randoms = nn.functional.normalize(torch.randn(_RANDOM_DIRECTIONS, len(direction)))
            before = model(inputs).softmax(1)
            changes = []
            for removed in (direction, *randoms.to(direction)):
                with model.editing(removing(removed, run.mean)):
                    changes.append(
                        float((model(inputs).softmax(1) - before).abs().sum(1).mean()) / 2
                    )
            effects.append([changes[0], np.mean(changes[1:])])
        own, random = np.array(effects).T
        ratios = Measurement.mean_of(own / random.clip(1e-9))
        return replace(ratios, details={"own": own.tolist(), "random": random.tolist()})


class Bypass(Metric):
    """The share of a concept that still reaches the head once its direction is removed."""

    name = "bypass"
    direction = "lower"
    scope = "readout"

    def measure(self, run: Evidence) -> Measurement | None:
        if (found := directions(run)) is None:
            return None
        mean, shares = torch.tensor(run.mean).to(found)[:, None, None], []
        for direction, y, known in zip(found, run.labels.T, run.known.T, strict=True):
            fit, score = (_balanced(rows, y) for rows in halves(run.groups, known))
            if not len(fit) or not len(score):
                return None
            inputs = list(run.lab.inputs("concepts", np.concatenate([fit, score])))
            leads = []
            for edit in (nn.Identity(), removing(direction, run.mean), mean.expand_as):
                if (x := _head_inputs(run.lab.model, inputs, edit)) is None:
                    return None
                probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=500))
                guesses = probe.fit(x[: len(fit)], y[fit]).decision_function(x[len(fit) :])
                leads.append(max(auc(guesses, y[score], np.ones(len(score))) - 0.5, 0))
            shares.append(np.array(leads[1:]) / max(*leads, 1e-9))
        without_axis, without_site = np.array(shares).T
        return replace(Measurement.mean_of(without_axis), details={"skip_path": without_site})


def _balanced(rows: np.ndarray, y: np.ndarray) -> np.ndarray:
    sides = [np.random.RandomState(0).permutation(rows[y[rows] == side]) for side in (True, False)]
    return (
        np.concatenate([side[:_EXAMPLES] for side in sides]) if all(map(len, sides)) else rows[:0]
    )


def _head_inputs(model: ConceptModel, inputs: list[Tensor], edit: Edit) -> np.ndarray | None:
    """What the last linear layer is given."""
    seen: list[Tensor] = []
    last = []
    with ExitStack() as hooks:
        hooks.enter_context(model.editing(edit))
        for module in model.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda _, args: seen.extend(args))
                )
        for batch in inputs:
            model(batch)
            last += seen[-1:]
            seen.clear()
    return torch.cat(last).flatten(1).cpu().numpy() if last else None
