"""Makes a record again from what it holds, with nothing that an earlier run computed."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from cwbench.backbones.loading import OWN
from cwbench.plugins.code import source_digest
from cwbench.plugins.registry import METHODS, METRICS
from cwbench.plugins.settings import configure
from cwbench.records import RECIPE, Record
from cwbench.runner.agreement import Check, check_description, check_score
from cwbench.runner.execution import execute
from cwbench.runner.planning import Plan, plan
from cwbench.runner.recorded import (
    Given,
    at_hand,
    named,
    recorded_task,
    require_hashes,
    require_same,
    weights_not_found,
)
from cwbench.runner.request import Request
from cwbench.support import cache
from cwbench.support.errors import UserError
from cwbench.support.folders import cache_folder


@dataclass(frozen=True)
class Verification:
    checks: list[Check]
    notes: list[str]

    @property
    def agrees(self) -> bool:
        return all(check.agrees for check in self.checks)


def verify(
    record: Record, data: Path | None, given: Given, metrics: Sequence[str] = ()
) -> Verification:
    """`metrics`: the user's own, as ./mine.py:Class. What cannot be made again is refused."""
    if record.recipe != RECIPE:
        maker = "release 1" if record.recipe == 1 else "another release"
        raise UserError(
            f"This record is from {maker} (recipe {record.recipe}). This cwbench trains and scores "
            f"with recipe {RECIPE}, so it cannot make the same numbers. Make a new run."
        )
    require_hashes(record)
    if not record.metrics:
        raise UserError("This record holds no results to verify.")
    with TemporaryDirectory() as results:
        planned = _plan(record, data, given, metrics, Path(results))
        with _empty_cache():
            (outcome,) = execute(planned)
    if outcome.error is not None:
        raise outcome.error
    assert outcome.record is not None
    remade = outcome.record
    checks = check_description(record, remade)
    for metric in planned.metrics.values():
        if metric.name in record.metrics or metric.name in record.hashes.metrics:
            checks += check_score(metric, record, remade)
    return Verification(checks, _notes(record, remade))


def _plan(
    record: Record, data: Path | None, given: Given, metrics: Sequence[str], results: Path
) -> Plan:
    setup = record.setup
    kind = METHODS.load(named(given.method, record.origin or record.method, "--method"))
    if record.origin:
        what = "the method's source"
        require_same("hashes.method", record.hashes.method, source_digest(kind), what)
    task = recorded_task(record, given.task)
    backbone = named(given.backbone, setup.backbone, "--backbone")
    # Only the task's own choice of weights may be fetched: a record's might be anything.
    weights = given.weights or (setup.weights if at_hand(setup.weights, backbone) else None)
    if not (weights or given.backbone or backbone == task.backbone):
        raise weights_not_found(setup.weights)
    options = {
        "task": task.name,
        "methods": [],
        "data": data,
        "protocol": record.protocol,
        "backbone": backbone,
        "weights": None if weights == OWN else weights,
        "layer": f".{setup.layer}",
        "concepts": setup.concepts,
        "seed": record.seed,
        "settings": {f"{kind.name}.{key}": value for key, value in record.settings.items()}
        | {f"train.{key}": value for key, value in setup.budget.items()},
        "metrics": _metrics(record, metrics),
        "validation": setup.split == "validation",
        "device": given.device,
        "checkpoints": False,
        "results": results,
    }
    planned = plan(configure(Request, options), task, classes=[kind])
    experiment = planned.experiment
    require_same("hashes.data", record.hashes.data, experiment.selection.digest, "the data")
    if not weights and planned.setup.weights != setup.weights:
        raise weights_not_found(setup.weights)
    found = experiment.networks.weights_digest
    require_same("hashes.weights", record.hashes.weights, found, "the weights")
    return planned


def _metrics(record: Record, given: Sequence[str]) -> list[str]:
    """How to ask for each of the record's metrics. Its own names are never loaded as code."""
    known = {metric.name: metric.name for metric in METRICS.available()}
    known |= {METRICS.load(spec).name: spec for spec in given}
    if foreign := [name for name in record.metrics if name not in known]:
        raise UserError(
            f"The record has metrics that are not installed: {', '.join(foreign)}. "
            "Name their files with --metrics ./mine.py:Class."
        )
    return [known[name] for name in record.metrics]


@contextmanager
def _empty_cache() -> Iterator[None]:
    """On the cache's own disk, and in one place, so that the next call clears what a kill left."""
    before, folder = os.environ.get("CWBENCH_CACHE"), cache_folder() / "verification"
    with cache.lock(folder):
        if folder.exists():
            shutil.rmtree(folder)
        os.environ["CWBENCH_CACHE"] = str(folder)
        try:
            yield
        finally:
            if before is None:
                del os.environ["CWBENCH_CACHE"]
            else:
                os.environ["CWBENCH_CACHE"] = before
            shutil.rmtree(folder, ignore_errors=True)  # Windows keeps files that are still open.


def _notes(record: Record, remade: Record) -> list[str]:
    lacking = ", ".join(name for name in remade.metrics if name not in record.metrics)
    notes = {
        f"The record lacks {lacking}, which a run measures today.": bool(lacking),
        f"The source of {record.method} has changed since the run.": (
            record.hashes.method != remade.hashes.method
        ),
        "This run trains its network from random weights, which magnifies rounding. Expect it to "
        f"agree only on a machine like the run's ({record.hardware}).": (
            "pretraining" in remade.setup.budget
        ),
    }
    return [note for note, applies in notes.items() if applies]
