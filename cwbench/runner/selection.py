"""Which of a task's examples a run trains and tests on."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cwbench.api import ClassSplit, ConceptSplit, Images, Splits
from cwbench.data.banks import attribute_groups, narrowed
from cwbench.support.errors import UserError, plain, unknown
from cwbench.support.files import digest

NEGATIVES = "(negatives)"
"""In a bank, the images that a user gave as counter-examples of every concept."""
_VALIDATION_SHARE = 0.3
_BACKGROUND_IMAGES = 1000


@dataclass(frozen=True)
class Rows:
    """Some rows of a collection of images. Labels are (n,) classes or (n, k) concepts."""

    images: Images
    rows: np.ndarray
    labels: Tensor
    known: Tensor
    groups: np.ndarray
    classes: Tensor | None = None
    """Of concept examples, where the task states them."""
    negatives: Tensor | None = None
    """(n,) True for the concept examples that were given as counter-examples, if any were."""

    @classmethod
    def of(cls, split: ClassSplit | ConceptSplit) -> "Rows":
        rows = np.arange(len(split.images))
        if len(split.labels) != len(rows):
            raise UserError(f"The task has {len(split.labels)} labels for {len(rows)} images.")
        known = getattr(split, "known", None)
        known = torch.ones_like(split.labels, dtype=torch.bool) if known is None else known
        labels = (
            split.labels.long() if isinstance(split, ClassSplit) else split.labels.bool() & known
        )
        groups = rows if split.groups is None else split.groups.numpy()
        return cls(split.images, rows, labels, known, groups, getattr(split, "classes", None))

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, keep: np.ndarray) -> "Rows":
        rows, labels, known = self.rows[keep], self.labels[keep], self.known[keep]
        optional = (None if part is None else part[keep] for part in (self.classes, self.negatives))
        return Rows(self.images, rows, labels, known, self.groups[keep], *optional)

    def columns(self, columns: list[int]) -> "Rows":
        return replace(self, labels=self.labels[:, columns], known=self.known[:, columns])

    def held_out(self) -> np.ndarray:
        """A fixed share of the groups."""
        names, group = np.unique(self.groups, return_inverse=True)
        order = np.random.RandomState(1).permutation(len(names))
        return (order < _VALIDATION_SHARE * len(names))[group]

    def places_in(self, other: "Rows") -> np.ndarray:
        """(n,) where each of these images stands among the other rows, or -1."""
        ours, theirs = (part.images.fingerprints()[part.rows] for part in (self, other))
        order = np.argsort(theirs, kind="stable")
        places = order[np.searchsorted(theirs[order], ours).clip(max=len(order) - 1)]
        return np.where(theirs[places] == ours, places, -1)

    def digest(self) -> str:
        arrays = (self.rows, self.labels.numpy(), self.known.numpy(), self.groups)
        hashes = [hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for array in arrays]
        return digest(self.images.digest(), hashes)


@dataclass(frozen=True)
class SplitRows:
    """The examples on one side of a split."""

    main: Rows
    concepts: Rows

    @cached_property
    def concept_classes(self) -> Tensor | None:
        """(n,) each concept example's class, or -1. None unless most of them have one."""
        if self.concepts.classes is not None:
            return self.concepts.classes
        places = torch.from_numpy(self.concepts.places_in(self.main))
        found = places >= 0
        return self.main.labels[places].where(found, -1) if 2 * found.sum() > len(found) else None


@dataclass(frozen=True)
class TrainingRows(SplitRows):
    """All that a method may learn from."""

    background: Rows
    """Main images in random order. Their labels are the concepts that they are known to show."""


@dataclass(frozen=True)
class Selection:
    concepts: tuple[str, ...]
    train: TrainingRows
    test: SplitRows
    """The test split, or else the validation split."""
    validation: bool
    digest: str
    """Of the task's data; of its own validation split only if that is scored."""


def select(splits: Splits, concepts: Sequence[str], most: int, validation: bool) -> Selection:
    """`most` is the number of training examples kept of each concept in the bank."""
    splits = narrowed(splits, concepts)
    main, main_test = Rows.of(splits.main_train), Rows.of(splits.main_test)
    labelled, test = Rows.of(splits.concept_train), Rows.of(splits.concept_test)
    official = [
        Rows.of(part) for part in (splits.main_validation, splits.concept_validation) if part
    ]
    if len(official) == 1:
        raise UserError("The task must give both main_validation and concept_validation, or none.")
    content = [part.digest() for part in (main, main_test, labelled, test)]
    content += [part.digest() for part in official if validation]
    data_digest = digest(content, list(splits.classes), list(splits.bank), splits.image_size)

    columns = [list(splits.bank).index(name) for name in concepts]
    kept = _at_most(most, labelled.labels.numpy())
    held = np.zeros(len(main), bool) if official else main.held_out()
    background = _background(main.where(~held), labelled.columns(columns))
    if validation and official:
        main_test, test = official
    elif validation:
        main, main_test = main.where(~held), main.where(held)
        held = labelled.held_out()
        test, kept = labelled.where(kept & held), kept & ~held
    train, test = (_marked(part, splits).columns(columns) for part in (labelled.where(kept), test))
    _check_counts(concepts, {"training": train, "validation" if validation else "test": test})
    if len(main) < 4 or not len(main_test):
        raise UserError("The main objective needs at least 4 training images and 1 test image.")
    sides = TrainingRows(main, train, background), SplitRows(main_test, test)
    return Selection(tuple(concepts), *sides, validation, data_digest)


def choose_concepts(
    asked: Sequence[str] | None, splits: Splits, groups: Mapping[str, Sequence[str]]
) -> list[str]:
    """The bank's own spelling of each concept asked for; a group's name stands for its members."""
    if not splits.bank:
        raise UserError(
            "The data has classes but no concepts. Add some, or have them planted in it with "
            "--task planted --set task.base=folder."
        )
    groups = {**attribute_groups(splits), **groups}
    spelling = {plain(name): name for name in splits.bank}
    chosen: list[str] = []
    for word in splits.concepts if asked is None else asked:
        for name in [word] if word in splits.bank else groups.get(plain(word), [word]):
            if name not in splits.bank and plain(name) not in spelling:
                raise unknown("concept", name, [*splits.bank, *groups])
            chosen.append(name if name in splits.bank else spelling[plain(name)])
    if not chosen:
        raise UserError("No concept was chosen. Name some with --concepts a,b,c.")
    return list(dict.fromkeys(chosen))


def _marked(examples: Rows, splits: Splits) -> Rows:
    if NEGATIVES in splits.bank:
        return replace(examples, negatives=examples.labels[:, list(splits.bank).index(NEGATIVES)])
    return (
        replace(examples, negatives=~examples.labels.any(1)) if splits.has_negatives else examples
    )


def _background(main: Rows, labelled: Rows) -> Rows:
    sample = main.where(np.random.RandomState(2).permutation(len(main))[:_BACKGROUND_IMAGES])
    places = torch.from_numpy(sample.places_in(labelled))
    found = (places >= 0)[:, None]
    return replace(
        sample, labels=labelled.labels[places] & found, known=labelled.known[places] & found
    )


def _at_most(most: int, labels: np.ndarray) -> np.ndarray:
    """A mask that keeps `most` examples of each concept, and `most` of those that have none."""
    order = np.random.RandomState(3).permutation(len(labels))
    kept = np.zeros(len(labels), bool)
    for column in np.column_stack([labels, ~labels.any(1)]).T:
        kept[order[column[order]][:most]] = True
    return kept


def _check_counts(concepts: Sequence[str], parts: Mapping[str, Rows]) -> None:
    for split, part in parts.items():
        sides = {"examples": part.labels, "negatives": part.known & ~part.labels}
        for side, mask in sides.items():
            for name, count in zip(concepts, mask.sum(0).tolist(), strict=True):
                if count < ConceptSplit.FEWEST:
                    raise UserError(
                        f"The concept {name!r} has too few {split} {side}: {count}, where at "
                        f"least {ConceptSplit.FEWEST} are needed. Leave it out with --concepts."
                    )
