"""WBCAtt: white blood cells, with eleven attributes that pathologists use to tell them apart."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from pydantic import Field

from cwbench.api import Download, ImageFiles, MissingData, Splits, Task, UserError
from cwbench_tasks import _wbc_sources
from cwbench_tasks._examples import (
    TEST,
    TRAIN,
    VALIDATION,
    Examples,
    Findings,
    assemble,
    runnable,
)
from cwbench_tasks._folders import find, images_under, subfolders
from cwbench_tasks._tables import Table, read_table

CLASSES = ("basophil", "eosinophil", "lymphocyte", "monocyte", "neutrophil")
ATTRIBUTES = {
    "cell_size": ("big", "small"),
    "cell_shape": ("irregular", "round"),
    "nucleus_shape": (
        "irregular",
        "segmented-bilobed",
        "segmented-multilobed",
        "unsegmented-band",
        "unsegmented-indented",
        "unsegmented-round",
    ),
    "nuclear_cytoplasmic_ratio": ("high", "low"),
    "chromatin_density": ("loosely", "densely"),
    "cytoplasm_vacuole": ("yes", "no"),
    "cytoplasm_texture": ("frosted", "clear"),
    "cytoplasm_colour": ("blue", "light blue", "purple blue"),
    "granule_type": ("coarse", "nil", "round", "small"),
    "granule_colour": ("nil", "pink", "purple", "red"),
    "granularity": ("yes", "no"),
}
BANK = tuple(f"{name}={value}" for name, values in ATTRIBUTES.items() for value in values)
# Of each attribute, the value that the class explains least on the training split, provided that
# the class explains less than half of its variance. Otherwise finding the class would pass for
# finding the concept.
CONCEPTS = (
    "cell_size=big",
    "cell_shape=irregular",
    "nucleus_shape=segmented-multilobed",
    "chromatin_density=loosely",
    "cytoplasm_vacuole=yes",
    "cytoplasm_colour=purple blue",
)
TABLES = {
    TEST: "pbc_attr_v1_test.csv",
    TRAIN: "pbc_attr_v1_train.csv",
    VALIDATION: "pbc_attr_v1_val.csv",
}
_IMAGES = 10_298
_WHOLE = "caa045ff054c972af97cf5ef20ad5a6e74714d8a2ac57b4fe484709c9cf23361"
_LAYOUT = "pbc_attr_v1_{train,val,test}.csv, and PBC_dataset_normal_DIB/ or its zip"


class Wbc(Task):
    """Five kinds of white blood cell, with their shapes, colours and textures as concepts."""

    name = "wbc"
    layer = "layer3.1"  # A block's output, as in `planted`, so that no skip path goes round it.
    concept_groups: ClassVar[Mapping[str, Sequence[str]]] = {
        name.replace("_", " "): [
            f"{name}={value}" for value in (values if len(values) > 2 else values[:1])
        ]
        for name, values in ATTRIBUTES.items()
    }
    main_metrics = ("top1",)
    downloads: ClassVar[Mapping[str, Sequence[Download]]] = {"full": _wbc_sources.DOWNLOADS}

    image_size: int = Field(128, ge=32, le=1024)
    """In pixels."""
    crop: float = Field(0.7, gt=0, le=1)
    """The central share of each side that is kept. The cell lies in the middle."""

    def load(self, root: Path) -> Splits:
        names, sides, labels = _read_labels(root)
        findings = Findings()
        listed = _locate(names, root, findings)
        sides, labels = sides[listed.labels], labels[listed.labels]
        label = _label(listed.groups, sides, labels, findings)

        # The test split is listed first, so it keeps a photograph that has copies.
        once = np.zeros(len(listed), bool)
        once[np.unique(listed.groups, return_index=True)[1]] = True
        images = listed.images.cropped(self.crop)
        present = [
            column[:, None] == np.arange(len(values))
            for column, values in zip(labels.T[1:], ATTRIBUTES.values(), strict=True)
        ]
        main = Examples(images, labels[:, 0], listed.groups)
        concept = Examples(images, np.hstack(present), listed.groups)
        rows = [once & (sides == side) for side in (TRAIN, TEST, VALIDATION)]
        splits = assemble(
            [main[chosen] for chosen in rows],
            [concept[chosen] for chosen in rows],
            findings,
            self.image_size,
            label=label,
            classes=CLASSES,
            bank=BANK,
            concepts=CONCEPTS,
        )
        return runnable(splits)


def _read_labels(root: Path) -> tuple[list[str], np.ndarray, np.ndarray]:
    """File names, (n,) splits, and (n, 12) classes and attributes' values as indices."""
    near = subfolders(root)
    homes = [root, *near, *(inner for folder in near for inner in subfolders(folder))]
    rows = []
    for side, file in TABLES.items():
        if not (path := find(homes, file)):
            raise MissingData(file, root, _LAYOUT)
        table = read_table(path, ["img_name"])
        columns = {"label": CLASSES, **ATTRIBUTES}.items()
        labels = zip(*(_indices(table, *column) for column in columns), strict=True)
        rows += sorted(
            zip(table.columns["img_name"], [side] * len(table.lines), labels, strict=True)
        )
    names, sides, labels = zip(*rows, strict=True)
    return list(names), np.array(sides), np.array(labels)


def _indices(table: Table, column: str, values: Sequence[str]) -> list[int]:
    cure = "Use the file as WBCAtt publishes it."
    if column not in table.columns:
        raise UserError(f"{table.path} has no column {column}. {cure}")
    for line, cell in zip(table.lines, table.columns[column], strict=True):
        if cell.lower() not in values:
            raise UserError(
                f"{table.path}, line {line}: {column} is {cell[:60]!r}, not one of "
                f"{', '.join(values)}. {cure}"
            )
    return [values.index(cell.lower()) for cell in table.columns[column]]


def _locate(names: list[str], root: Path, findings: Findings) -> Examples:
    """The photographs that are there, each labelled with its row. Copies arrange them freely."""
    on_disk: dict[str, str] = {}
    for path in images_under(root):
        on_disk.setdefault(Path(path).name.lower(), path)
    found = {
        row: on_disk[name.lower()] for row, name in enumerate(names) if name.lower() in on_disk
    }
    if not found:
        raise MissingData(f"photograph that the tables name, such as {names[0]},", root, _LAYOUT)
    return findings.readable(ImageFiles(found.values()), np.array(list(found)))


def _label(content: np.ndarray, sides: np.ndarray, labels: np.ndarray, findings: Findings) -> str:
    """Only the published photographs with the published labels are called WBCAtt."""
    everything = np.column_stack([content, sides, labels]).astype("<i8")
    if hashlib.sha256(everything.tobytes()).hexdigest() == _WHOLE:
        return "WBCAtt"
    cure = "Its results are not ranked with WBCAtt's. To fetch that: cwbench data get wbc"
    if len(content) < _IMAGES:
        findings.notes.append(f"This copy has {len(content):,} of {_IMAGES:,} photographs. {cure}")
        return f"WBCAtt sample of {len(content):,} images"
    findings.notes.append(f"This copy's photographs or labels are not the published ones. {cure}")
    return "An altered copy of WBCAtt"
