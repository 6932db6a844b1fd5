"""A user's own images, whichever way they were described."""

from dataclasses import dataclass

import numpy as np

from cwbench_tasks._examples import Findings

ABSENT, PRESENT, UNKNOWN = 0, 1, -1
NO_CLASS = -1
TRAIN, TEST, EITHER = 0, 1, -1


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
    """(n,) TRAIN, TEST, or EITHER where the split is ours to make."""
    owners: list[str] | None = None
    """The patient or the like behind each image; "" for none."""


def held_name(names: set[str], findings: Findings) -> str | None:
    """Which of a user's splits is the test set."""
    held = [name for name in ("test", "val", "valid", "validation") if name in names]
    if held[1:]:
        findings.notes.append(f"Testing on {held[0]!r}; {held[1]!r} is not used.")
    return next(iter(held), None)
