"""One method with one seed at one site, and the record that says so."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cwbench.api import ConceptMethod, Framing, IntrinsicMethod, Metric
from cwbench.api.plugin import declared_version
from cwbench.engine.checkpoint import is_whole
from cwbench.engine.keys import key_of
from cwbench.engine.score import score
from cwbench.engine.site import Site
from cwbench.plugins.hashing import source_digest, syntax_digest
from cwbench.plugins.registry import METHODS, TASKS
from cwbench.records import (
    RECIPE,
    SCHEMA_VERSION,
    Protocol,
    Record,
    Setup,
    read_record,
    record_path,
)
from cwbench.support.errors import UserError
from cwbench.training.budget import Budget


@dataclass(frozen=True)
class Run:
    site: Site
    method: ConceptMethod
    seed: int
    metrics: Sequence[Metric]
    results: Path
    keeps_network: bool
    """Whether an intrinsic method's run needs a checkpoint to count as finished."""

    @cached_property
    def id(self) -> str:
        """`score` imports the rest of the engine, so all of that code counts."""
        return key_of(inspect.unwrap(score), self.site.key, self.method, self.seed)

    @cached_property
    def record(self) -> Record:
        """What is known so far: no metrics yet, or those of an earlier call."""
        with suppress(UserError):
            return read_record(self._path)
        return self._empty_record()

    @property
    def pending(self) -> dict[str, Metric]:
        """The metrics that are still to be measured, by their keys."""
        done = self.record.hashes.metric_keys.values()
        return {key: metric for metric in self.metrics if (key := key_of(metric)) not in done}

    @property
    def checkpoint(self) -> Path | None:
        kept = self.keeps_network and isinstance(self.method, IntrinsicMethod)
        return self._path.with_suffix(".safetensors") if kept else None

    @property
    def finished(self) -> bool:
        return not self.pending and (self.checkpoint is None or is_whole(self.checkpoint))

    @property
    def _path(self) -> Path:
        return record_path(self.results, self.site.spec.task.name, self.method.name, self.id)

    def _empty_record(self) -> Record:
        spec, method, kind = self.site.spec, self.method, type(self.method)
        settings = method.model_dump(mode="json")
        defaults = {key: field.default for key, field in kind.model_fields.items()}
        defaults |= defaults_of(kind, spec.protocol)
        source = {"method": source_digest(kind), "code": syntax_digest(kind)}
        return Record(
            schema_version=SCHEMA_VERSION,
            recipe=RECIPE,
            run_id=self.id,
            task=spec.task.name,
            task_origin=TASKS.origin(type(spec.task)),
            method=method.name,
            origin=METHODS.origin(kind),
            method_version=declared_version(kind),
            protocol=spec.protocol.name,
            seed=self.seed,
            metrics={},
            settings=settings,
            changed_settings=[key for key in settings if getattr(method, key) != defaults[key]],
            setup=setup_of(self.site),
            hashes=self.site.hashes.model_copy(update=source, deep=True),
            batch_size=spec.batch_size,
        )


def defaults_of(method: type[ConceptMethod], protocol: Protocol) -> dict[str, Any]:
    return dict(method.paper_settings) if protocol.paper_settings else {}


def _preprocessing(site: Site) -> dict[str, Any]:
    """Nothing where the publisher states no framing, so that such runs join release 2's tables."""
    reader, stated = site.networks.reader, site.networks.cut.backbone.preprocessing
    if reader.framing == Framing(reader.framing.crop_ratio):
        return {}
    framing = {key: value for key, value in asdict(reader.framing).items() if key != "crop_ratio"}
    return framing | {
        "image_size": reader.size,
        "bgr": stated.bgr,
        "mean": [*stated.mean],
        "std": [*stated.std],
    }


def setup_of(site: Site) -> Setup:
    spec, reader, cut = site.spec, site.networks.reader, site.networks.cut
    # Only the settings that had a say are recorded.
    unused = {"epochs"} | ({"pretraining"} if cut.backbone.pretrained else set())
    if not spec.protocol.trains:
        unused |= {"steps", "learning_rate", "layers"}
    if cut.prefix_dtype == "float32":
        unused.add("prefix_dtype")  # Left unsaid, as in the records from before the setting.
    for key in ("schedule", "scale_rates", "clip", "augment"):  # So are these, at their defaults.
        if not spec.protocol.trains or getattr(spec.budget, key) == getattr(Budget(), key):
            unused.add(key)
    return Setup(
        data=site.splits.label,
        split="validation" if spec.validation else "test",
        image_size=reader.size,
        crop_ratio=reader.framing.crop_ratio,
        preprocessing=_preprocessing(site),
        backbone=str(spec.backbone),
        weights=cut.backbone.weights,
        revision=cut.backbone.revision,
        layer=cut.layer,
        layer_number={path: number for number, path in cut.backbone.sites.items()}.get(cut.layer),
        concepts=list(site.concepts),
        budget=spec.budget.model_dump(exclude=unused),
        task_settings=spec.task.model_dump(mode="json"),
    )
