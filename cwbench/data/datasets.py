"""A user's own datasets, as a task's splits."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from torchvision.transforms.v2 import functional as transforms

from cwbench.api import ClassSplit, ConceptSplit, Images, Splits
from cwbench.support.console import track
from cwbench.support.errors import UserError
from cwbench.support.files import digest

_TEST_SHARE = 0.3


class DatasetImages(Images):
    """Rows of indexable datasets, each given with a hash of its pixels."""

    def __init__(self, rows: Sequence[tuple[Any, int]], hashes: Sequence[str]) -> None:
        self.rows, self.hashes = rows, hashes

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, index: int, size: int) -> Tensor:
        dataset, row = self.rows[index]
        return transforms.resize(_image(dataset[row]), [size, size])

    def digest(self) -> str:
        return digest(self.hashes)


def splits_of(train: Any, test: Any, concepts: Mapping[str, Any], chosen: Sequence[str]) -> Splits:
    """`train` and `test` hold (image, class) pairs, and each concept its images."""
    main = [
        _class_split(_indexable(part, name), name)
        for name, part in (("train", train), ("test", test))
    ]
    classes = max(2, 1 + max(int(split.labels.max()) for split in main))
    images = main[0].images
    assert isinstance(images, DatasetImages)
    shape = _image(images.rows[0][0][0]).shape
    if shape[1] != shape[2]:
        raise UserError(f"The images are {shape[1]}×{shape[2]}. Resize or crop them to a square.")
    concept_train, concept_test = _concept_splits(concepts)
    return Splits(
        label=f"{len(images):,} images of your own",
        image_size=shape[1],
        classes=[str(number) for number in range(classes)],
        bank=list(concepts),
        concepts=chosen,
        main_train=main[0],
        main_test=main[1],
        concept_train=concept_train,
        concept_test=concept_test,
    )


def _class_split(dataset: Any, name: str) -> ClassSplit:
    hashes, labels = [], []
    for item, content in _read(dataset, name):
        if isinstance(item, Tensor) or len(item) < 2 or int(item[1]) < 0:
            raise UserError(f"{name} must give (image, class index) pairs.")
        hashes.append(content)
        labels.append(int(item[1]))
    rows = [(dataset, row) for row in range(len(dataset))]
    return ClassSplit(DatasetImages(rows, hashes), torch.tensor(labels))


def _concept_splits(concepts: Mapping[str, Any]) -> Iterator[ConceptSplit]:
    """An image that several sets hold becomes one example, so it is in one split only."""
    rows: dict[str, tuple[Any, int]] = {}
    members: dict[str, set[str]] = {}
    for name, given in concepts.items():
        dataset = _indexable(given, name)
        hashes = [content for _, content in _read(dataset, name)]
        members[name] = set(hashes)
        rows |= {content: (dataset, row) for row, content in enumerate(hashes)}
    held_out: dict[str, bool] = {}
    for member in sorted(members.values(), key=len):
        # In the order of the hashes, which is as good as random and needs no seed.
        for position, content in enumerate(fresh := sorted(member - held_out.keys())):
            held_out[content] = position < _TEST_SHARE * len(fresh)
    for side in (False, True):
        hashes = sorted(content for content in rows if held_out[content] == side)
        labels = np.array([[h in member for member in members.values()] for h in hashes], bool)
        images = DatasetImages([rows[content] for content in hashes], hashes)
        yield ConceptSplit(images, torch.from_numpy(labels.reshape(len(hashes), len(members))))


def _indexable(data: Any, name: str) -> Any:
    if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
        data = data.dataset
    if isinstance(data, IterableDataset) or not hasattr(data, "__getitem__"):
        data = list(_unbatched(data))
    if not len(data):
        raise UserError(f"{name!r} has no images.")
    if not torch.equal(_image(data[0]), _image(data[0])):
        raise UserError(f"{name!r} gives another image each time. Remove its random transforms.")
    return data


def _unbatched(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        parts = [item] if isinstance(item, Tensor) else item
        batched = isinstance(parts[0], Tensor) and parts[0].ndim == 4
        yield from zip(*parts, strict=True) if batched else [item]


def _read(dataset: Any, name: str) -> Iterator[tuple[Any, str]]:
    for row in track(range(len(dataset)), f"Reading {name}", len(dataset)):
        item = dataset[row]
        yield item, hashlib.sha256(_image(item).contiguous().numpy().data).hexdigest()[:16]


def _image(item: Any) -> Tensor:
    image = item[0] if isinstance(item, tuple | list) else item
    if not isinstance(image, Tensor) or image.ndim != 3 or len(image) != 3:
        got = tuple(image.shape) if isinstance(image, Tensor) else type(image).__name__
        raise UserError(f"An image must be a tensor (3, h, w), as the model takes it. Got {got}.")
    if not image.is_floating_point():
        raise UserError(f"An image must hold floats, as the model takes them. Got {image.dtype}.")
    return image.detach().cpu().float()
