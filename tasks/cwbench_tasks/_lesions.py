"""What the tables of the ISIC Archive, its challenges and HAM10000 say about each image."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cwbench.api import UserError
from cwbench_tasks._folders import IMAGE_SUFFIXES, composed
from cwbench_tasks._tables import Table, number, read_table, truth

IDS = ("isic_id", "image", "image_name", "image_id", "name")
AGES = ("age_approx", "age")
SIZES = ("clin_size_long_diam_mm",)
CONFIRMATIONS = ("diagnosis_confirm_type", "dx_type")
OWNERS = ("patient_id", "lesion_id")
# The Archive's newer column comes first: it calls some once-benign lesions indeterminate.
VERDICTS = ("diagnosis_1", "benign_malignant", "dx")
# The Archive counts actinic keratosis (ak, and part of akiec) as indeterminate.
_CODES = {
    **dict.fromkeys(("mel", "bcc", "scc"), "malignant"),
    **dict.fromkeys(("nv", "bkl", "df", "vasc"), "benign"),
    **dict.fromkeys(("ak", "akiec", "unk"), "indeterminate"),
}
_COLUMNS = {*IDS, *AGES, *SIZES, *CONFIRMATIONS, *OWNERS, *VERDICTS, *_CODES, "target"}


@dataclass
class Lesions:
    """Each fact by image id. An image that lacks a fact is absent from its mapping."""

    diagnosis: dict[str, str] = field(default_factory=dict)
    age: dict[str, float] = field(default_factory=dict)
    size: dict[str, float] = field(default_factory=dict)
    histopathology: dict[str, bool] = field(default_factory=dict)
    owners: list[tuple[str, dict[str, str]]] = field(default_factory=list)
    """One for each table's patient or lesion column, since tables name the same lesion apart."""
    listed: dict[str, str] = field(default_factory=dict)
    """Every image, with its name as written."""


def image_id(name: str) -> str:
    """The same for a table's cell and for a file, with or without "_downsampled"."""
    stem = composed(re.split(r"[/\\]", name)[-1]).lower()
    if stem.endswith(IMAGE_SUFFIXES):
        stem = stem.rpartition(".")[0]
    return stem.removesuffix("_downsampled")


def read_lesion_table(path: Path) -> Table:
    return read_table(path, IDS, _COLUMNS)


def join(tables: Sequence[Table]) -> Lesions:
    lesions = Lesions()
    for table in tables:
        names = table.parse(table.first(*IDS), str, "a name")
        if None in names:
            raise UserError(f"{table.path}, line {table.lines[names.index(None)]}: no image id.")
        ids = [image_id(str(name)) for name in names]
        lesions.listed |= zip(ids, map(str, names), strict=True)
        for fact, values in _facts(table):
            known = getattr(lesions, fact)
            for line, image, value in zip(table.lines, ids, values, strict=True):
                if value is not None and known.setdefault(image, value) != value:
                    raise UserError(
                        f"{table.path}, line {line}: {fact} of {lesions.listed[image]} is {value}, "
                        f"but was {known[image]} in an earlier row or table. Remove one, or "
                        "choose the tables with --set task.tables=FILE,FILE."
                    )
        for column in filter(table.first, OWNERS):
            owners = zip(ids, table.parse(column, str.lower, "a name"), strict=True)
            if named := {image: owner for image, owner in owners if owner}:
                lesions.owners.append((column.removesuffix("_id"), named))
    return lesions


def _facts(table: Table) -> Iterator[tuple[str, Sequence[Any]]]:
    yield "diagnosis", _diagnoses(table)
    yield "age", table.parse(table.first(*AGES), number, "a number of years")
    yield "size", table.parse(table.first(*SIZES), number, "a number of millimetres")
    column = table.first(*CONFIRMATIONS)
    yield "histopathology", table.parse(column, lambda cell: "histo" in cell.lower(), "a word")


def _verdict(cell: str) -> str:
    word = cell.lower()
    if word.startswith("indeterminate"):
        return "indeterminate"
    return word if word in ("benign", "malignant") else _CODES[word]


def _diagnoses(table: Table) -> list[str | None]:
    """From the first column that says anything about a row."""
    expected = "benign, malignant or indeterminate"
    opinions = [table.parse(table.first(column), _verdict, expected) for column in VERDICTS]
    targets = table.parse(table.first("target"), truth, "0 or 1")
    opinions.append([None if t is None else "malignant" if t else "benign" for t in targets])
    for code in filter(table.first, _CODES):
        opinions.append([_CODES[code] if on else None for on in table.parse(code, truth, "0 or 1")])
    return [next(filter(None, row), None) for row in zip(*opinions, strict=True)]
