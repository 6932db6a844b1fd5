"""From a fitted method to its metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from cwbench.api import Evidence, Measurement, Metric
from cwbench.records import PROTOCOLS, Protocol, Score, pack
from cwbench.records.statistics import interval, resample
from cwbench.runner.fitting import Fitted
from cwbench.support.console import say, warn
from cwbench.training.devices import seed_everything


def gather_evidence(fitted: Fitted) -> Evidence:
    bench = fitted.space.bench
    test, main = bench.examples.concept_test, bench.examples.main_test
    scores, vectors = fitted.test()
    classes = None
    if test.images.digest() == main.images.digest():
        task_split = (
            bench.splits.main_train if bench.examples.validation else bench.splits.main_test
        )
        classes = task_split.labels[test.rows].numpy()
    arrays = {
        "scores": scores,
        "labels": test.labels.numpy(),
        "known": test.known.numpy(),
        "groups": test.groups,
        "weights": resample(test.groups, PROTOCOLS[bench.protocol]),
        "vectors": vectors,
        "targets": main.labels.numpy(),
        "main_weights": resample(main.groups, PROTOCOLS[bench.protocol]),
        **fitted.space.main_test,
    }
    return Evidence(
        concepts=bench.examples.concepts,
        classes=bench.splits.classes,
        example_classes=classes,
        lab=fitted,
        **{name: _read_only(array) for name, array in arrays.items()},
    )


@torch.no_grad()
def measure(fitted: Fitted, metrics: Sequence[Metric]) -> tuple[dict[str, Score], list[str]]:
    """The scores, and the metrics that failed. One failure does not lose the others."""
    evidence, scores, failed = gather_evidence(fitted), {}, []
    for metric in metrics:
        if not metric.default and metric.scope != "model":
            say(f"{fitted.method.name}: measuring {metric.name}.")
        seed_everything(fitted.data.seed)
        try:
            if (found := metric.measure(evidence)) is not None:
                protocol = PROTOCOLS[fitted.space.bench.protocol]
                scores[metric.name] = _score(metric, found, evidence.concepts, protocol)
        except Exception as error:
            warn(f"The metric {metric.name} failed on {fitted.method.name}: {error!r}")
            failed.append(metric.name)
    return scores, failed


def _score(
    metric: Metric, found: Measurement, concepts: Sequence[str], protocol: Protocol
) -> Score:
    score = Score(
        value=found.value,
        direction=metric.direction,
        scope=metric.scope,
        details=_plain(found.details),
        per_concept={}
        if found.per_concept is None
        else dict(zip(concepts, found.per_concept, strict=True)),
    )
    if found.replicates is not None:
        score.low, score.high = interval(found.value, found.replicates, protocol, metric.bounded)
        score.replicates = pack(found.replicates)
    if found.concept_replicates is not None:
        columns = map(pack, found.concept_replicates.T)
        score.concept_replicates = dict(zip(concepts, columns, strict=True))
    return score


def _plain(details: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays as lists, with no more digits than mean anything."""
    return {
        key: value.astype(float).round(4).tolist() if isinstance(value, np.ndarray) else value
        for key, value in details.items()
    }


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
