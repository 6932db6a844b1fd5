"""What a class's logit does when a concept is edited out of the class's images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cwbench.api import ConceptModel, Readout
from cwbench.auditing.study import Examples
from cwbench.records.statistics import student

PARTS = 8


def jackknife_parts(examples: Examples) -> np.ndarray:
    """(n,) the part of each example. A photograph stays whole, and each concept is dealt evenly."""
    _, first, group = np.unique(examples.rows.groups, return_index=True, return_inverse=True)
    labels = examples.positive.numpy()[first]
    by_rarity = labels.T[np.argsort(-labels.sum(0), kind="stable")]
    order = np.lexsort([np.random.RandomState(0).permutation(len(first)), *by_rarity])
    return (np.argsort(order) % PARTS)[group]


@dataclass(frozen=True)
class Responses:
    """Of m images, each by the logit of its own class."""

    recognised: Tensor
    """(m,) whether that logit is the highest."""
    gradients: Tensor
    """(m, d) at the site, summed over the cells."""
    effects: Tensor
    """(m, k) the logit, less the logit with each concept at its level in the negatives."""
    refitted: Tensor
    """(m, k, PARTS) the same to first order, by the readouts that each left a part out."""

    def interval(self, images: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(k,) mean effects on some of the images, and the half-widths of their 95% intervals.

        The variance over the photographs adds to the jackknife's over the concept examples.
        """
        effects = self.effects[images].double().numpy()
        refitted = self.refitted[images].double().numpy().mean(0)
        names, group = np.unique(groups[images], return_inverse=True)
        if (count := len(names)) < 2:
            return effects.mean(0), np.full(effects.shape[1], np.nan)
        totals = np.zeros((count, effects.shape[1]))
        np.add.at(totals, group, effects - effects.mean(0))
        of_images = np.square(totals).sum(0) * count / (count - 1) / len(effects) ** 2
        of_examples = (PARTS - 1) * refitted.var(1)
        squares = student(count - 1) ** 2 * of_images + student(PARTS - 1) ** 2 * of_examples
        return effects.mean(0), np.sqrt(squares)


@torch.no_grad()
def respond(
    model: ConceptModel,
    batches: Iterable[tuple[Tensor, Tensor]],
    readouts: Sequence[Readout],
    levels: Sequence[Tensor],
) -> Responses:
    """`batches` are inputs with their classes' outputs. The first readout had all the examples."""
    whole, *others = (
        [partial(readout.edit, concepts=[j], scores=level[None, [j]]) for j in range(len(level))]
        for readout, level in zip(readouts, levels, strict=True)
    )
    seen: list[Tensor] = []

    def watch(maps: Tensor) -> Tensor:
        seen.append(maps.detach().requires_grad_())
        return seen[-1]

    found = []
    for inputs, outputs in batches:
        targets = outputs.to(inputs.device)
        with model.editing(watch), torch.enable_grad():
            logits = model(inputs)
            before, maps = _centred(logits, targets), seen.pop()
            (gradient,) = torch.autograd.grad(before.sum(), maps)
        effects = []
        for edit in whole:
            with model.editing(edit):
                effects.append(before - _centred(model(inputs), targets))
        refitted = [
            torch.stack([(gradient * (maps - edit(maps))).sum((1, 2, 3)) for edit in edits], 1)
            for edits in others
        ]
        parts = logits.argmax(1) == targets, gradient.sum((2, 3)), torch.stack(effects, 1)
        found.append([part.cpu() for part in (*parts, torch.stack(refitted, 2))])
    return Responses(*map(torch.cat, zip(*found, strict=True)))


def _centred(logits: Tensor, targets: Tensor) -> Tensor:
    """(n,) less the mean logit, since what all classes gain alike changes no prediction."""
    return logits.gather(1, targets[:, None])[:, 0] - logits.mean(1)
