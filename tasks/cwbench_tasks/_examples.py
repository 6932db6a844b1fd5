"""From listed files to splits that share no photograph."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cwbench.api import ClassSplit, ConceptSplit, ImageFiles, Splits, UserError

ImageSize = Annotated[int, Field(ge=32, le=1024)] | None
TEST_SHARE = 0.2
# Rare concepts need more than the usual fifth to be tested at all.
RARE_TEST_SHARE = 0.4


@dataclass(frozen=True)
class Examples:
    """Readable images with their labels: (n,) classes, or (n, bank) concepts."""

    images: ImageFiles
    labels: np.ndarray
    groups: np.ndarray
    """(n,) int64 hashes. They decide our splits, so they depend on content and not on place."""
    known: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: np.ndarray) -> "Examples":
        known = None if self.known is None else self.known[rows]
        return Examples(self.images.select(rows), self.labels[rows], self.groups[rows], known)


@dataclass
class Findings:
    """What a task has to tell its user."""

    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def readable(
        self, images: ImageFiles, labels: np.ndarray, known: np.ndarray | None = None
    ) -> Examples:
        """The examples that can be read, each photograph a group."""
        scan = images.scan()
        self.skipped += scan.problems.values()
        if scan.problems and len(scan.problems) == len(images):
            raise UserError(f"None of {len(images):,} images can be read. {scan.problems[0]}.")
        return Examples(images, labels, scan.content, known)[scan.sizes[:, 0] > 0]


def nearly_all(readable: int, listed: int) -> bool:
    """A few bad files leave a data set itself. Its lists beside a part of its images do not."""
    return 0.99 * listed <= readable <= listed


def linked(content: np.ndarray, *owners: Sequence[str]) -> np.ndarray:
    """(n,) groups that join examples with the same content, or the same non-blank owner."""
    count = len(content)
    firsts = []
    for ids in (content, *map(np.asarray, owners)):
        _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
        blank = ids == ids.dtype.type()
        firsts.append(np.where(blank, np.arange(count), first[inverse]))
    ends = np.concatenate(firsts), np.tile(np.arange(count), len(firsts))
    graph = coo_array((np.ones(len(ends[0])), ends), shape=(count, count))
    components, component = connected_components(graph, directed=False)
    lowest = np.full(components, np.iinfo(np.int64).max)
    np.minimum.at(lowest, component, content)
    return lowest[component]


def held_out(groups: np.ndarray, strata: np.ndarray, share: float = TEST_SHARE) -> np.ndarray:
    """(n,) True for about `share` of each stratum, in whole groups, taken in order of their hash.

    A group that spans strata is counted in the rarest of them.
    """
    _, stratum, frequency = np.unique(strata, return_inverse=True, return_counts=True)
    rarity = np.argsort(np.argsort(frequency, kind="stable"))[stratum]
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    home = np.full(len(sizes), len(frequency))
    np.minimum.at(home, group, rarity)
    test = np.zeros(len(sizes), bool)
    for value in np.unique(home):
        members = np.flatnonzero(home == value)
        ends = np.cumsum(sizes[members])
        test[members] = ends - sizes[members] / 2 < share * ends[-1]
    return test[group]


def rarest(labels: np.ndarray) -> np.ndarray:
    """(n,) each example's rarest concept, or -1, from (n, bank) booleans."""
    order = np.argsort(labels.sum(axis=0), kind="stable")
    return np.where(labels.any(axis=1), order[labels[:, order].argmax(axis=1)], -1)


def runnable(splits: Splits) -> Splits:
    """`splits`, less the default concepts that a split has too few examples of, or against."""
    fewest = np.full(len(splits.bank), np.iinfo(int).max)
    for part in (splits.concept_train, splits.concept_test):
        against = ~part.labels if part.known is None else ~part.labels & part.known
        fewest = np.min([fewest, part.labels.sum(0).numpy(), against.sum(0).numpy()], axis=0)
    enough = [
        name for name in splits.concepts if fewest[splits.bank.index(name)] >= ConceptSplit.FEWEST
    ]
    rare = ", ".join(repr(name) for name in splits.concepts if name not in enough)
    if not rare or not enough:  # With none left, the harness's own refusal gives the counts.
        return splits
    note = (
        f"Not run by default: {rare}. A concept needs {ConceptSplit.FEWEST} examples and "
        f"{ConceptSplit.FEWEST} counter-examples in each split."
    )
    return replace(splits, concepts=enough, notes=[*splits.notes, note])


def natural_size(images: ImageFiles) -> int:
    """The usual shorter side, up to the 224 px that the published networks take."""
    return int(np.clip(np.median(images.scan().sizes.min(axis=1)), 32, 224))


def assemble(
    main: tuple[Examples, Examples],
    concept: tuple[Examples, Examples],
    findings: Findings,
    image_size: int | None,
    **description: Any,
) -> Splits:
    """`Splits` from (train, test) pairs, less the training copies of any test photograph."""
    tested = np.concatenate([main[1].images.scan().content, concept[1].images.scan().content])

    def apart(train: Examples, test: Examples, kind: str) -> tuple[Examples, Examples]:
        copies = np.isin(train.images.scan().content, tested)
        if copies.any():
            findings.notes.append(
                f"Left out {copies.sum():,} of the {kind} training examples whose image is also "
                f"in a test split, such as {train.images.path(int(copies.argmax()))}."
            )
            train = train[~copies]
        for split, name in ((train, "training"), (test, "test")):
            if not len(split):
                raise UserError(f"No {kind} {name} examples are left. Add more distinct images.")
        numbers = _numbered(np.concatenate([test.groups, train.groups]))
        return replace(train, groups=numbers[len(test) :]), replace(
            test, groups=numbers[: len(test)]
        )

    main, concept = apart(*main, "class"), apart(*concept, "concept")
    main_train, main_test = (
        ClassSplit(part.images, torch.tensor(part.labels).long(), torch.tensor(part.groups))
        for part in main
    )
    concept_train, concept_test = (
        ConceptSplit(
            part.images,
            torch.tensor(part.labels).bool(),
            torch.tensor(part.groups),
            None if part.known is None else torch.tensor(part.known),
        )
        for part in concept
    )
    return Splits(
        image_size=image_size or natural_size(main[1].images),
        main_train=main_train,
        main_test=main_test,
        concept_train=concept_train,
        concept_test=concept_test,
        skipped=list(dict.fromkeys(findings.skipped)),
        notes=findings.notes,
        **description,
    )


def _numbered(groups: np.ndarray) -> np.ndarray:
    """Hashes as 0, 1, 2… in order of appearance."""
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]
