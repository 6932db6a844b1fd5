"""Which of a task's examples a run trains and tests on."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cwbench.api import ClassSplit, ConceptSplit, Images, Splits
from cwbench.support.errors import UserError, plain, unknown
from cwbench.support.files import digest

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
        return cls(split.images, rows, labels, known, groups)

    def where(self, keep: np.ndarray) -> "Rows":
        labels, known = self.labels[keep], self.known[keep]
        return Rows(self.images, self.rows[keep], labels, known, self.groups[keep])

    def columns(self, columns: list[int]) -> "Rows":
        labels, known = self.labels[:, columns], self.known[:, columns]
        return Rows(self.images, self.rows, labels, known, self.groups)

    def held_out(self) -> np.ndarray:
        """A fixed share of the groups."""
        names, group = np.unique(self.groups, return_inverse=True)
        order = np.random.RandomState(1).permutation(len(names))
        return (order < _VALIDATION_SHARE * len(names))[group]

    def digest(self) -> str:
        arrays = (self.rows, self.labels.numpy(), self.known.numpy(), self.groups)
        hashes = [hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for array in arrays]
        return digest(self.images.digest(), hashes)


@dataclass(frozen=True)
class Examples:
    concepts: tuple[str, ...]
    main_train: Rows
    main_test: Rows
    concept_train: Rows
    concept_test: Rows
    concept_pool: np.ndarray
    """The rows of the task's concept training images in use, whether or not some are held out."""
    background: np.ndarray
    """Rows of the task's main training images, in random order, none of them ever held out."""
    validation: bool
    digest: str
    """Of all the task's data."""


def choose_examples(
    splits: Splits, concepts: Sequence[str], most: int, validation: bool
) -> Examples:
    main_train, main_test = Rows.of(splits.main_train), Rows.of(splits.main_test)
    train, test = Rows.of(splits.concept_train), Rows.of(splits.concept_test)
    content = [part.digest() for part in (main_train, main_test, train, test)]
    data_digest = digest(content, list(splits.classes), list(splits.bank), splits.image_size)

    main_held, concepts_held = main_train.held_out(), train.held_out()
    kept = _at_most(most, train.labels.numpy())
    pool = train.rows[kept]
    if validation:
        main_train, main_test = main_train.where(~main_held), main_train.where(main_held)
        test, kept = train.where(kept & concepts_held), kept & ~concepts_held
    columns = [list(splits.bank).index(name) for name in concepts]
    train, test = train.where(kept).columns(columns), test.columns(columns)
    _check_counts(concepts, {"training": train, "validation" if validation else "test": test})
    if len(main_train.rows) < 4 or not len(main_test.rows):
        raise UserError("The main objective needs at least 4 training images and 1 test image.")

    background = np.random.RandomState(2).permutation(np.flatnonzero(~main_held))
    background = background[:_BACKGROUND_IMAGES]
    return Examples(
        tuple(concepts),
        main_train,
        main_test,
        train,
        test,
        pool,
        background,
        validation,
        data_digest,
    )


def choose_concepts(
    asked: Sequence[str] | None, splits: Splits, groups: Mapping[str, Sequence[str]]
) -> list[str]:
    """The bank's own spelling of each concept asked for; a group's name stands for its members."""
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
