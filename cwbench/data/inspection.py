"""What a task's splits hold, and what is wrong with them."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from cwbench.api import ClassSplit, ConceptSplit, ImageFiles, Images, Splits

_Parts = Mapping[str, Mapping[str, ClassSplit | ConceptSplit]]
"""By kind, then by side."""


@dataclass(frozen=True)
class Inspection:
    sides: tuple[str, ...]
    """The splits that are counted: train, test and, if the data has one, validation."""
    classes: dict[str, tuple[int, ...]]
    """The examples of each in each split."""
    concepts: dict[str, tuple[int, ...]]
    """The examples of each in each split, and then all those where it is unknown."""
    unreadable: list[str]
    warnings: list[str]


def inspect(splits: Splits) -> Inspection:
    """Trusts nothing: a plugin's task may have left in unreadable files, or test photographs."""
    main = {"train": splits.main_train, "test": splits.main_test}
    concept = {"train": splits.concept_train, "test": splits.concept_test}
    if splits.main_validation and splits.concept_validation:
        main["validation"] = splits.main_validation
        concept["validation"] = splits.concept_validation
    sizes = (part.labels.bincount(minlength=len(splits.classes)).tolist() for part in main.values())

    unknown = np.zeros(len(splits.bank), int)
    for part in concept.values():
        if part.known is not None:
            unknown += (~part.known).sum(0).numpy()
    counts = zip(*map(_positives, concept.values()), unknown.tolist(), strict=True)

    parts: _Parts = {"class": main, "concept": concept}
    unreadable = list(splits.skipped)
    for images in (part.images for sides in parts.values() for part in sides.values()):
        if isinstance(images, ImageFiles):
            unreadable += images.scan().problems.values()
    return Inspection(
        tuple(main),
        dict(zip(splits.classes, zip(*sizes, strict=False), strict=False)),
        dict(zip(splits.bank, counts, strict=True)),
        list(dict.fromkeys(unreadable)),
        [*splits.notes, *_overlaps(parts, splits.image_size)],
    )


def _positives(part: ConceptSplit) -> list[int]:
    return (part.labels if part.known is None else part.labels & part.known).sum(0).tolist()


def _overlaps(parts: _Parts, size: int) -> Iterator[str]:
    content = {
        (kind, side): _content(part.images, size)
        for kind, sides in parts.items()
        for side, part in sides.items()
    }
    for side, held in (("train", "test"), ("train", "validation"), ("validation", "test")):
        if ("class", side) not in content or ("class", held) not in content:
            continue
        held_out = np.concatenate([content[kind, held] for kind in parts])
        for kind, sides in parts.items():
            own, images = content[kind, side], sides[side].images
            if copies := np.flatnonzero(np.isin(own, held_out) & (own != 0)).tolist():
                files = images if isinstance(images, ImageFiles) else None
                example = files.path(copies[0]) if files else f"example {copies[0]}"
                yield (
                    f"{len(copies):,} of the {kind} {side.replace('train', 'training')} examples "
                    f"come from an image that is also in a {held} split, such as {example}."
                )


def _content(images: Images, size: int) -> np.ndarray:
    """(n,) hashes of the files, or else of the pixels. Zero for an unreadable file."""
    if isinstance(images, ImageFiles):
        return images.scan().content
    pixels = (images.read(index, size).float().numpy().tobytes() for index in range(len(images)))
    return np.frombuffer(b"".join(hashlib.sha256(one).digest()[:8] for one in pixels), np.int64)
