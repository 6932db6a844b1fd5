"""What a user asks for: the options of `cwbench run`."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from cwbench.records import ProtocolName


class Request(BaseModel):
    """One or more methods on one task, site, concept group and seed. None: the task's default."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    task: str
    methods: list[str]
    data: Path | None = None
    protocol: ProtocolName = "fair"
    backbone: str | None = None
    weights: str | None = None
    layer: str | None = None
    concepts: list[str] | None = None
    """Concept names, or the name of one of the task's groups."""
    seed: int = Field(0, ge=0, lt=2**31)
    settings: dict[str, Any] = {}
    """Keys are `key`, `METHOD.key`, `train.key` or `task.key`."""
    metrics: list[str] = []
    """Metrics beyond the default ones, or `all`."""
    validation: bool = False
    """Score on a held-out part of the training data, and leave the test set unread."""
    device: str = "auto"
    batch_size: int = Field(32, gt=0)
    """For evaluation only. It changes the rounding, which a training run can magnify."""
    checkpoints: bool = True
    """Save each intrinsic method's network. A run is then unfinished without that file."""
    results: Path = Path("results")
