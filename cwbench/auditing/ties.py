"""Whether a concept's examples go with a class, so that the one can be taken for the other."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cwbench.auditing.study import Study

_TIED = 0.3
"""The gap between a class's shares of the examples and of the negatives."""
FEWEST_COMPARABLE = 5


def tie_warnings(
    study: Study, classes: Tensor, names: Sequence[str], predicted: bool
) -> Iterator[str]:
    """`classes` (n,) are the training examples' own, or else those that the model predicts."""
    sides = zip(study.concepts, study.train.positive.T, study.train.negative.T, strict=True)
    for concept, positive, negative in sides:
        shown, lacking = (
            torch.bincount(classes[side & (classes >= 0)], minlength=len(names))
            for side in (positive, negative)
        )
        with_it, without = shown / shown.sum().clamp(min=1), lacking / lacking.sum().clamp(min=1)
        tied = int((with_it - without).argmax())
        if with_it[tied] - without[tied] < _TIED:
            continue
        facts = (
            f"The examples tie {concept!r} to the class {names[tied]!r}: {with_it[tied]:.0%} of "
            f"them are {'predicted to be ' * predicted}of it, and {without[tied]:.0%} of the "
            "negatives."
        )
        comparable = int(shown.minimum(lacking).sum())
        if not study.holds_class_fixed:
            cure = "Give the examples their classes" if predicted else "Use class-adjusted"
            yield f"{facts} {study.method.name} may remove the class too. {cure}, or vary them."
        elif comparable < FEWEST_COMPARABLE:
            yield f"{facts} Too few images ({comparable}) break the tie to tell the two apart."
        else:
            yield f"{facts} Holding the class fixed rests on the {comparable} that break the tie."
