"""Classes and concepts from a CSV of paths and labels."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict

from cwbench.api import UserError
from cwbench_tasks._examples import Findings
from cwbench_tasks._folders import IMAGE_SUFFIXES, composed
from cwbench_tasks._listing import (
    ABSENT,
    EITHER,
    NO_CLASS,
    PRESENT,
    TEST,
    TRAIN,
    UNKNOWN,
    Listing,
    held_name,
)
from cwbench_tasks._tables import Table, as_integer, is_blank, read_table, truth

_USUAL = {
    "path": (
        "path",
        "image_path",
        "file_path",
        "filepath",
        "file",
        "file_name",
        "filename",
        "image",
    ),
    "label": ("label", "class"),
    "split": ("split",),
    "group": ("group", "patient", "patient_id"),
}
_SPLITS = {name: name for name in ("train", "test", "val")}
_SPLITS |= {"training": "train", "testing": "test", "valid": "val", "validation": "val"}


class Columns(BaseModel):
    """The [table] of a cwbench.toml. A column not named here is sought by its usual names."""

    model_config = ConfigDict(extra="forbid")

    file: str
    path: str | None = None
    label: str | None = None
    concepts: list[str] | None = None
    split: str | None = None
    group: str | None = None


def list_rows(root: Path, columns: Columns, findings: Findings) -> Listing:
    table = read_table(root / columns.file, [columns.path] if columns.path else _USUAL["path"])
    role = {
        name: _column(table, given) if (given := getattr(columns, name)) else table.first(*usual)
        for name, usual in _USUAL.items()
    }
    if not role["label"]:
        raise UserError(
            f"{table.path} has no column named label or class. Name it in a cwbench.toml."
        )
    paths = table.columns[str(role["path"])]
    for line, path in zip(table.lines, paths, strict=True):
        # A row of totals must not become a class.
        if not path.lower().endswith(IMAGE_SUFFIXES) and not os.path.isfile(root / path):  # noqa: PTH113
            raise UserError(
                f"{table.path}, line {line}: {path[:60]!r} is not an image's path. "
                "Give it with its extension, or remove the row."
            )
    classes, labels = _classes(table, role["label"])
    others = [name for name in table.columns if name not in role.values()]
    bank, states = _concepts(table, columns.concepts, others, findings)

    splits = table.parse(role["split"], lambda cell: _SPLITS[cell.lower()], "train, val or test")
    side = {"train": TRAIN, held_name(set(filter(None, splits)), findings): TEST, None: EITHER}
    rows = [row for row, split in enumerate(splits) if split in side]
    owners = table.parse(role["group"], str.lower, "a name")
    return Listing(
        classes,
        bank,
        [_on_disk(root, paths[row]) for row in rows],
        labels[rows],
        states[rows],
        np.array([side[splits[row]] for row in rows]),
        [owners[row] or "" for row in rows],
    )


def _column(table: Table, name: str) -> str:
    if found := table.first(name):
        return found
    raise UserError(
        f"{table.path} has no column {name!r}, only {', '.join(table.headings.values())}."
    )


def _on_disk(root: Path, cell: str) -> str:
    """Allows for Windows's backslashes, and for accents stored as macOS does."""
    name = cell.replace("\\", "/")
    if not name.isascii():
        spellings = (name, composed(name), unicodedata.normalize("NFD", name))
        with suppress(OSError):
            name = next((other for other in spellings if (root / other).exists()), name)
    return str(root / name)


def _fold(name: str) -> str:
    return " ".join(composed(name).lower().split())


def _distinct(names: Sequence[str]) -> dict[str, str]:
    """By `_fold`, each name's commonest spelling, sorted; numbers sort as numbers."""
    spelling: dict[str, str] = {}
    for name, _ in Counter(filter(None, names)).most_common():
        spelling.setdefault(_fold(name), composed(name))
    numbers = all(name.isdecimal() for name in spelling)
    return dict(sorted(spelling.items(), key=lambda pair: (numbers * len(pair[0]), pair[1])))


def _classes(table: Table, column: str) -> tuple[list[str], np.ndarray]:
    # "none" and "unknown" may well be classes, so only the marks of a missing value are blank.
    cells = [
        "" if is_blank(cell) and cell.lower() not in ("none", "unknown") else as_integer(cell)
        for cell in table.columns[column]
    ]
    classes = _distinct(cells)
    index = {name: position for position, name in enumerate(classes)}
    return list(classes.values()), np.array([index.get(_fold(cell), NO_CLASS) for cell in cells])


def _concepts(
    table: Table, chosen: list[str] | None, others: list[str], findings: Findings
) -> tuple[list[str], np.ndarray]:
    """From one column of names, or from a column of 0 and 1 for each concept."""
    if chosen is None and (column := table.first("concepts", "concept")):
        return _named_concepts(table.columns[column])
    if chosen is None:
        columns = [name for name in sorted(others) if _mostly_truths(table.columns[name])]
        if ignored := [table.headings[name] for name in others if name not in columns]:
            findings.notes.append(f"Not concepts, since they are not 0 or 1: {', '.join(ignored)}.")
    else:
        columns = list(dict.fromkeys(_column(table, name) for name in chosen))
    if not columns:
        raise UserError(f"{table.path} has no concepts. Add a column of 0 and 1 for each.")
    state = {True: PRESENT, False: ABSENT, None: UNKNOWN}
    states = [[state[on] for on in table.parse(name, truth, "0 or 1")] for name in columns]
    return [table.headings[name] for name in columns], np.array(states, np.int8).T


def _named_concepts(cells: list[str]) -> tuple[list[str], np.ndarray]:
    """A blank cell says nothing; "none" says that the image shows no concept."""
    rows = [
        [] if is_blank(cell) else [name.strip() for name in re.split("[,;|]", cell) if name.strip()]
        for cell in cells
    ]
    bank = _distinct([name for names in rows for name in names])
    index = {name: position for position, name in enumerate(bank)}
    states = np.full((len(rows), len(bank)), UNKNOWN, np.int8)
    for row, names in enumerate(rows):
        if names or cells[row].lower() == "none":
            states[row] = ABSENT
            states[row, [index[_fold(name)] for name in names]] = PRESENT
    return list(bank.values()), states


def _mostly_truths(cells: list[str]) -> bool:
    """Mostly, so that a mistyped cell is reported and does not hide its whole column."""
    counts = Counter(cell for cell in cells if not is_blank(cell))
    truths = 0
    for cell, count in counts.items():
        with suppress(ValueError):
            truth(cell)
            truths += count
    return truths > 0.8 * counts.total()
