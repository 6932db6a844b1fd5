"""A user's own images, whichever way they were described."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from cwbench_tasks._examples import TEST, TRAIN, VALIDATION

ABSENT, PRESENT, UNKNOWN = 0, 1, -1
NO_CLASS = -1
EITHER = -1
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
}


@dataclass(frozen=True)
class Listing:
    """One row for each image. No image has been opened yet."""

    classes: list[str]
    bank: list[str]
    paths: list[str]
    labels: np.ndarray
    """(n,) indices into `classes`, or NO_CLASS."""
    states: np.ndarray
    """(n, bank) PRESENT, ABSENT or UNKNOWN."""
    sides: np.ndarray
    """(n,) TRAIN, TEST, VALIDATION, or EITHER where the split is ours to make."""
    owners: list[str] | None = None
    """The patient or the like behind each image; "" for none."""
    defaults: list[str] | None = None
    """The concepts to run unless the user chooses. None: all."""
    core: list[str] | None = None
    """The concepts of `Splits.core`. None: all."""


def sides_of(splits: Collection[str]) -> dict[str, int]:
    """Without a test split, the validation split serves as one."""
    return {"train": TRAIN, "test": TEST, "val": VALIDATION if "test" in splits else TEST}
