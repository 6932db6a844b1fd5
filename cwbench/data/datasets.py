"""A user's own datasets, as a task's splits."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from cwbench.api import ClassSplit, ConceptSplit, Images, Splits
from cwbench.data.class_names import class_names
from cwbench.data.reading import Row, read
from cwbench.support.errors import UserError
from cwbench.support.files import digest

_TEST_SHARE = 0.3
_MOST_CLASSES = 100_000


class DatasetImages(Images):
    """Rows of a user's datasets. Their shape (channels, h, w) is the network's, whatever `size`."""

    def __init__(self, rows: Sequence[Row], shape: tuple[int, ...]) -> None:
        self.rows, self.shape = rows, shape
        self.hashes = [row.hash for row in rows]

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, index: int, size: int) -> Tensor:
        return transforms.resize(self.rows[index].image(), list(self.shape[1:]))

    def digest(self) -> str:
        return digest(self.hashes, self.shape)

    def fingerprints(self) -> np.ndarray:
        return np.array([int(content, 16) >> 1 for content in self.hashes], np.int64)


def splits_of(train: Any, test: Any, concepts: Mapping[str, Any], chosen: Sequence[str]) -> Splits:
    """`train` and `test` hold labelled images, and each concept its images."""
    main = {"train": read(train, "train", True), "test": read(test, "test", True)}
    sets = {name: read(data, name, False) for name, data in concepts.items()}
    notes = [note for found in (*main.values(), *sets.values()) for note in found.notes]
    # In the order of the hashes, so that shuffling a loader changes no number.
    train_rows, test_rows = (
        sorted(found.rows, key=lambda row: (row.hash, str(row.label))) for found in main.values()
    )
    shape = _shape([*train_rows, *test_rows])
    notes += [note for name, found in sets.items() for note in _resized(name, found.rows, shape)]
    classes, order = _classes(
        train_rows, test_rows, list(class_names(train).values()), list(class_names(test).values())
    )
    concept_train, concept_test = _concept_splits([found.rows for found in sets.values()], shape)
    main_train, main_test = (_class_split(rows, classes, shape) for rows in (train_rows, test_rows))
    return Splits(
        label=f"{len(train_rows):,} images of your own",
        image_size=shape[1],
        classes=classes,
        bank=list(concepts),
        concepts=chosen,
        main_train=main_train,
        main_test=main_test,
        concept_train=concept_train,
        concept_test=concept_test,
        notes=[*notes, *order],
    )


def _shape(rows: Sequence[Row]) -> tuple[int, ...]:
    shape, *others = (shape for shape, _ in Counter(row.shape for row in rows).most_common(2))
    if others:
        raise UserError(
            f"The training and test images must have one shape, but there are {shape} and "
            f"{others[0]}. Resize or crop them alike."
        )
    return shape


def _resized(name: str, rows: Sequence[Row], shape: tuple[int, ...]) -> Iterator[str]:
    if other := next((row.shape for row in rows if row.shape[0] != shape[0]), None):
        raise UserError(f"{name!r} has images of shape {other}, but 'train' has {shape}.")
    if count := sum(row.shape != shape for row in rows):
        yield f"{count:,} images of {name!r} are resized to {shape[1]}×{shape[2]}, as in 'train'."


def _classes(
    train: Sequence[Row], test: Sequence[Row], declared: list[str], declared_in_test: list[str]
) -> tuple[list[str], list[str]]:
    """The classes in the order of the logits, and a note if that order was our choice."""
    labels = {row.label for row in (*train, *test)}
    numbers = [label for label in labels if isinstance(label, int)]
    if len(numbers) == len(labels):
        if max(numbers) >= _MOST_CLASSES:
            raise UserError(f"The label {max(numbers)} is no class index. Number them from 0.")
        for number, (name, other) in enumerate(zip(declared, declared_in_test, strict=False)):
            if name != other and other in declared:
                raise UserError(
                    f"Class {number} is {name!r} in 'train' and {other!r} in 'test'. "
                    "Give both the same classes."
                )
        return [str(number) for number in range(max(2, 1 + max(numbers)))], []
    found = {str(label) for label in labels}
    if found <= set(declared):
        return declared, []
    if unseen := sorted(found - {str(row.label) for row in train}):
        raise UserError(f"'test' has the class {unseen[0]!r}, which 'train' lacks. Is it misspelt?")
    if len(found) < 2:
        raise UserError(f"Every image is a {min(found)!r}. Give class indices in place of names.")
    names = sorted(found)
    shown = ", ".join(names[:8]) + (", …" if len(names) > 8 else "")
    return names, [
        f"The network's outputs are taken to be in sorted order: {shown}. For another order, "
        "give class indices, or list the names in the dataset's attribute `classes`."
    ]


def _class_split(rows: Sequence[Row], classes: Sequence[str], shape: tuple[int, ...]) -> ClassSplit:
    index = {name: number for number, name in enumerate(classes)}
    images = DatasetImages(rows, shape)
    # An image that a sampler repeats is still one photograph, for intervals and for holding out.
    groups = np.unique(images.fingerprints(), return_inverse=True)[1]
    labels = torch.tensor([index[str(row.label)] for row in rows])
    return ClassSplit(images, labels, torch.from_numpy(groups))


def _concept_splits(
    sets: Sequence[Sequence[Row]], shape: tuple[int, ...]
) -> Iterator[ConceptSplit]:
    """An image that several sets hold becomes one example, so it is in one split only."""
    rows = {row.hash: row for found in sets for row in found}
    members = [{row.hash for row in found} for found in sets]
    held_out: dict[str, bool] = {}
    for member in sorted(members, key=len):
        # In the order of the hashes, which is as good as random and needs no seed.
        for position, content in enumerate(fresh := sorted(member - held_out.keys())):
            held_out[content] = position < _TEST_SHARE * len(fresh)
    for side in (False, True):
        hashes = sorted(content for content in rows if held_out[content] == side)
        labels = np.array([[h in member for member in members] for h in hashes], bool)
        images = DatasetImages([rows[content] for content in hashes], shape)
        yield ConceptSplit(images, torch.from_numpy(labels.reshape(len(hashes), len(members))))
