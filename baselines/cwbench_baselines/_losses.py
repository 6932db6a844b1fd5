"""The concept loss of the methods whose scores are logits."""

from collections.abc import Callable

from torch import Tensor, nn

from cwbench.api import ConceptModel, TrainingData
from cwbench_baselines._linear import balanced


def concept_loss(
    model: ConceptModel,
    data: TrainingData,
    step: int,
    logits: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The class-balanced binary cross-entropy on a batch of concept examples.

    `logits` maps the inputs to (n, k). None: the model's scores.
    """
    inputs, y, known = data.mixed_batch(step)
    with model.frozen_statistics():
        scores = (logits or model.scores)(inputs).float()
    weights = balanced(y, known.float()) / y.shape[1]
    return nn.functional.binary_cross_entropy_with_logits(
        scores, y.float(), weights, reduction="sum"
    )
