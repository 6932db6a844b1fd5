"""Concepts from the boxes of MS COCO 2014 or 2017."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cwbench.api import Boxes, Download, ImageFiles, MissingData, UserError
from cwbench_tasks._examples import RARE_TEST_SHARE, Examples, Findings, held_out, nearly_all
from cwbench_tasks._folders import find, homes

MIN_SIDE = 30
MAX_ANNOTATION_BYTES = 2 * 10**9
# Validation and training photographs.
_OFFICIAL = {"2017": (5_000, 118_287), "2014": (40_504, 82_783)}
_LAYOUT = "coco/annotations/instances_val2017.json and coco/val2017/ (or 2014), and train likewise"


def _download(path: str, size: float) -> Download:
    terms = "MS COCO: annotations under CC BY 4.0; each photograph keeps its Flickr licence."
    return Download(f"http://images.cocodataset.org/{path}", int(size), terms, "coco")


VALIDATION_DOWNLOADS = (
    _download("annotations/annotations_trainval2017.zip", 253e6),
    _download("zips/val2017.zip", 816e6),
)
TRAINING_DOWNLOAD = _download("zips/train2017.zip", 19.3e9)


@dataclass(frozen=True)
class Instances:
    """One annotation file: its boxes that are large enough and not crowds, by photograph."""

    bank: list[str]
    listed: int
    """Photographs in the file, with boxes or without."""
    paths: list[str]
    sizes: np.ndarray
    """(photographs, 2) width and height."""
    photograph: np.ndarray
    """(m,) indices into `paths`, ascending."""
    concept: np.ndarray
    corners: np.ndarray
    """(m, 4) in pixels."""

    def __getitem__(self, rows: np.ndarray) -> "Instances":
        photograph, concept, corners = self.photograph[rows], self.concept[rows], self.corners[rows]
        return replace(self, photograph=photograph, concept=concept, corners=corners)


@dataclass(frozen=True)
class Objects:
    """What is on disk; no image has been opened yet."""

    year: str
    train: Instances | None
    val: Instances

    def split(self, findings: Findings) -> tuple[tuple[Examples, Examples], Boxes, str]:
        """Training and test crops, the test photographs' boxes, and a name for this data."""
        val, crops = _crops(self.val, findings)
        if self.train:
            train, training_crops = _crops(self.train, findings)
            return (training_crops, crops), _boxes(val), self._label(val, train)
        test = held_out(crops.groups, val.concept, RARE_TEST_SHARE)
        return (crops[~test], crops[test]), _boxes(val[test]), self._label(val)

    def _label(self, *parts: Instances) -> str:
        usable = sum(len(np.unique(part.photograph)) for part in parts)
        official = tuple(part.listed for part in parts) == _OFFICIAL[self.year][: len(parts)]
        split = "" if self.train else ", split by cwbench"
        if not (official and nearly_all(usable, sum(len(part.paths) for part in parts))):
            return f"sample of {usable:,} COCO photographs{split}"
        return f"COCO {self.year}" if self.train else f"COCO {self.year} validation set{split}"


def list_objects(root: Path, validation_only: bool = False) -> Objects:
    coco = homes(root, "coco")

    def locate(split: str) -> tuple[Path, Path] | None:
        name = f"instances_{split}.json"
        images = find(coco, split, f"images/{split}")
        annotations = find(coco, f"annotations/{name}", name)
        if images and not annotations and split.startswith("train"):
            raise MissingData(name, root, f"it in annotations/, beside {images}")
        return (annotations, images) if annotations and images else None

    years = [year for year in _OFFICIAL if locate(f"val{year}")]
    trained = [year for year in years if not validation_only and locate(f"train{year}")]
    year = next(iter(trained + years), "")
    if not (val_files := locate(f"val{year}") if year else None):
        raise MissingData("COCO photographs with their boxes", root, _LAYOUT)
    train_files = locate(f"train{year}") if trained else None
    val = read_instances(*val_files)
    train = read_instances(*train_files) if train_files else None
    if train and train.bank != val.bank:
        raise UserError(f"instances_train{year}.json and {val_files[0]} differ in categories.")
    return Objects(year, train, val)


def read_instances(path: Path, images: Path) -> Instances:
    if path.stat().st_size > MAX_ANNOTATION_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_ANNOTATION_BYTES // 10**9} GB.")
    try:
        return _instances(json.loads(path.read_bytes(), object_hook=_without_mask), images)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{path} is truncated or is not JSON ({error}). Fetch it again.") from None
    except KeyError as error:
        raise UserError(f"{path} is not in COCO's instances format: it lacks {error}.") from None
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot use {path} as COCO instances: {error}.") from None


def _without_mask(entry: dict[str, Any]) -> dict[str, Any]:
    """Dropping each polygon as it is parsed saves gigabytes on the training file."""
    entry.pop("segmentation", None)
    return entry


def _instances(document: dict[str, Any], images: Path) -> Instances:
    categories = sorted(document["categories"], key=lambda category: category["id"])
    photographs = sorted(document["images"], key=lambda image: image["id"])
    column = {category["id"]: index for index, category in enumerate(categories)}
    row = {image["id"]: index for index, image in enumerate(photographs)}
    single = [box for box in document["annotations"] if not box.get("iscrowd")]
    for key, listed in (("image_id", row), ("category_id", column)):
        if strangers := {box[key] for box in single} - listed.keys():
            raise ValueError(f"a box has the unlisted {key} {strangers.pop()!r}")

    sizes = np.array([(image["width"], image["height"]) for image in photographs], int)
    photograph = np.array([row[box["image_id"]] for box in single], int)
    concept = np.array([column[box["category_id"]] for box in single], int)
    corners = np.array([box["bbox"] for box in single], float).reshape(len(single), 4)
    corners[:, 2:] += corners[:, :2]
    corners = corners.clip(0, np.tile(sizes.reshape(-1, 2)[photograph], 2))
    # Rounded, since (x + 30) - x may fall short of 30 in floating point.
    large = ((corners[:, 2:] - corners[:, :2]).round(6) >= MIN_SIDE).all(axis=1)
    if not large.any():
        raise ValueError(f"it has no box of {MIN_SIDE} px a side or more")
    order = np.lexsort((*corners.T, concept, photograph))
    order = order[large[order]]
    used, photograph = np.unique(photograph[order], return_inverse=True)
    return Instances(
        bank=[str(category["name"]) for category in categories],
        listed=len(photographs),
        paths=[f"{images}/{photographs[index]['file_name']}" for index in used],
        sizes=sizes[used],
        photograph=photograph,
        concept=concept[order],
        corners=corners[order],
    )


def _crops(instances: Instances, findings: Findings) -> tuple[Instances, Examples]:
    """The boxes whose photograph can be read and has the size that they assume."""
    photographs = ImageFiles(instances.paths, upright=False)
    scan = photographs.scan()
    usable = (scan.sizes == instances.sizes).all(axis=1)
    problems = [
        scan.problems.get(index)
        or "{}: {}×{} px, but its boxes are for {}×{}".format(
            instances.paths[index], *scan.sizes[index], *instances.sizes[index]
        )
        for index in np.flatnonzero(~usable).tolist()
    ]
    if not usable.any():
        raise UserError(f"None of {len(usable):,} COCO photographs can be used. {problems[0]}.")
    findings.skipped += problems
    kept = instances[usable[instances.photograph]]
    return kept, Examples(
        photographs.select(kept.photograph, kept.corners),
        np.eye(len(kept.bank), dtype=bool)[kept.concept],
        scan.content[kept.photograph],
    )


def _boxes(test: Instances) -> Boxes:
    used, image = np.unique(test.photograph, return_inverse=True)
    return Boxes(
        ImageFiles([test.paths[index] for index in used], squeeze=True, upright=False),
        torch.tensor(image),
        torch.tensor(test.concept),
        torch.tensor(test.corners / np.tile(test.sizes[test.photograph], 2)).float(),
    )
