"""What a task's splits hold, and what is wrong with them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cwbench.api import ClassSplit, ConceptSplit, ImageFiles, Images, Splits


@dataclass(frozen=True)
class Inspection:
    classes: dict[str, tuple[int, int]]
    """Training and test examples of each."""
    concepts: dict[str, tuple[int, int, int]]
    """Training and test examples of each, and examples of both splits where it is unknown."""
    unreadable: list[str]
    warnings: list[str]


def inspect(splits: Splits) -> Inspection:
    """Trusts nothing: a plugin's task may have left in unreadable files, or test photographs."""
    main = splits.main_train, splits.main_test
    concept = splits.concept_train, splits.concept_test
    train, test = (part.labels.bincount(minlength=len(splits.classes)).tolist() for part in main)
    classes = dict(zip(splits.classes, zip(train, test, strict=True), strict=False))

    unknown = np.zeros(len(splits.bank), int)
    for part in concept:
        if part.known is not None:
            unknown += (~part.known).sum(0).numpy()
    train, test = (_positives(part) for part in concept)
    counts = zip(train, test, unknown.tolist(), strict=True)

    unreadable = list(splits.skipped)
    for images in (part.images for part in (*main, *concept)):
        if isinstance(images, ImageFiles):
            unreadable += images.scan().problems.values()
    return Inspection(
        classes,
        dict(zip(splits.bank, counts, strict=True)),
        list(dict.fromkeys(unreadable)),
        [*splits.notes, *_overlaps(splits)],
    )


def _positives(part: ConceptSplit) -> list[int]:
    return (part.labels if part.known is None else part.labels & part.known).sum(0).tolist()


def _overlaps(splits: Splits) -> Iterator[str]:
    size = splits.image_size
    tested = np.concatenate(
        [_content(part.images, size) for part in (splits.main_test, splits.concept_test)]
    )
    trained: dict[str, ClassSplit | ConceptSplit] = {
        "class": splits.main_train,
        "concept": splits.concept_train,
    }
    for kind, part in trained.items():
        content = _content(part.images, size)
        copies = np.flatnonzero(np.isin(content, tested) & (content != 0)).tolist()
        if copies:
            files = part.images if isinstance(part.images, ImageFiles) else None
            example = files.path(copies[0]) if files else f"example {copies[0]}"
            yield (
                f"{len(copies):,} of the {kind} training examples come from an image that is "
                f"also in a test split, such as {example}."
            )


def _content(images: Images, size: int) -> np.ndarray:
    """(n,) hashes of the files, or else of the pixels. Zero for an unreadable file."""
    if isinstance(images, ImageFiles):
        return images.scan().content
    pixels = (images.read(index, size).float().numpy().tobytes() for index in range(len(images)))
    return np.frombuffer(b"".join(hashlib.sha256(one).digest()[:8] for one in pixels), np.int64)
