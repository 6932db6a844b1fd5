"""Carries out a plan, one method after another."""

import platform
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from cwbench.plugins.containment import contained
from cwbench.records import Record, read_record, record_path, write_record
from cwbench.runner.checkpoint import save_checkpoint
from cwbench.runner.fitting import Fitter
from cwbench.runner.planning import Job, Plan
from cwbench.runner.scoring import measure
from cwbench.support.console import warn
from cwbench.support.errors import UserError
from cwbench.training import devices

_LIBRARIES = ("cwbench", "torch", "torchvision", "numpy", "scikit-learn", "pillow")


@dataclass(frozen=True)
class Outcome:
    name: str
    record: Record | None = None
    reused: bool = False
    error: Exception | None = None


def execute(plan: Plan) -> Iterator[Outcome]:
    """A method that fails does not stop the others."""
    devices.prepare(plan.experiment.device)
    fitter = Fitter(plan.experiment)
    for job in plan.jobs():
        if devices.from_first(job.finished):
            _make_current(job.record, plan.request.results)
            yield Outcome(job.name, job.record, reused=True)
            continue
        try:
            outcome = _run(job, plan, fitter)
        except Exception as error:
            if devices.world_size() > 1:
                raise  # The other processes would wait for this one for ever.
            outcome = Outcome(job.name, error=error)
        yield outcome


def _make_current(record: Record, results: Path) -> None:
    """The leaderboard shows a method's latest source. After an edit is undone, that is this one."""
    folder = record_path(results, record.task, record.method, record.run_id).parent
    for path in folder.glob("[!.]*.json"):
        with suppress(UserError):
            other = read_record(path)
            edited = other.origin == record.origin and other.hashes.method != record.hashes.method
            if edited and other.finished and record.finished and other.finished > record.finished:
                record.finished = datetime.now(UTC)
                write_record(record, results)


def _run(job: Job, plan: Plan, fitter: Fitter) -> Outcome:
    started, experiment, record = time.monotonic(), plan.experiment, job.record
    train, test = experiment.selection.train, experiment.selection.test
    if not job.metrics:
        warn(f"{job.checkpoint} is missing or damaged, so it is made again.")
    with contained(), devices.in_float32():
        fitted = fitter.fit(job.method, record.seed)
    with contained(), devices.in_float32():
        scores, failed = measure(fitted, list(job.metrics.values()))
        record.oracle, record.facts = fitted.oracle, fitted.facts
    for source, metric in job.metrics.items():
        record.metrics.pop(metric.name, None)
        if metric.name not in failed:
            record.hashes.metrics[metric.name] = source
    record.metrics |= scores
    record.family = "post-hoc" if record.facts.network == "frozen" else "intrinsic"
    record.counts = {
        "main_train": len(train.main),
        "main_test": len(test.main),
        "concept_train": len(train.concepts),
        "concept_test": len(test.concepts),
        "skipped_files": len(experiment.splits.skipped),
        **fitted.outputs.network.counts,
    }
    record.notes = list(experiment.splits.notes)
    record.versions = {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES}
    record.hardware = devices.describe(experiment.device)
    record.seconds = round((record.seconds or 0) + time.monotonic() - started, 1)
    record.peak_memory_mb = _peak_memory_mb()
    record.finished = datetime.now(UTC)
    if devices.rank() == 0:
        if job.checkpoint is not None:
            save_checkpoint(job.checkpoint, experiment, fitted.outputs.network.model, record)
        write_record(record, plan.request.results)
    error = RuntimeError(f"These metrics failed: {', '.join(failed)}.") if failed else None
    return Outcome(job.name, record, error=error)


def _peak_memory_mb() -> float | None:
    """The process's peak resident memory so far."""
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6)
