"""Classes, concepts and splits from a table of paths and labels."""

import os
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from cwbench.api import UserError
from cwbench_tasks import _table_files
from cwbench_tasks._attributes import Attribute, BadCell, Unusable, read_attribute, read_names
from cwbench_tasks._examples import Findings
from cwbench_tasks._folders import is_image
from cwbench_tasks._listing import EITHER, NO_CLASS, PRESENT, SPLITS, UNKNOWN, Listing, sides_of
from cwbench_tasks._names import Blanks, distinct, fold, is_list, slips
from cwbench_tasks._table_files import USUAL, Columns
from cwbench_tasks._tables import Table, as_integer

_NUMBERED = {"0": "train", "1": "val", "2": "test"}


def list_rows(
    root: Path, columns: Columns, literal: Collection[str], findings: Findings
) -> Listing:
    table, blanks = _table_files.read(root, columns, findings), Blanks(literal)
    role = {
        name: _column(table, given) if (given := getattr(columns, name)) else table.first(*usual)
        for name, usual in USUAL.items()
    }
    if not role["label"]:
        raise UserError(
            f"{table.path} has no column named label or class. Choose one with "
            f"--set task.label=COLUMN, from {', '.join(table.headings.values())}."
        )
    cells, home = table.columns[str(role["path"])], root / (columns.images or "")
    for row, cell in enumerate(cells):
        # A row of totals must not become a class.
        if not is_image(cell) and not os.path.isfile(home / cell):  # noqa: PTH113
            raise UserError(
                f"{table.where(row)}: {cell[:60]!r} is not an image's path. "
                "Give it with its extension, or remove the row."
            )
    classes, labels = _classes(table, role["label"], blanks)
    others = [name for name in table.columns if name not in role.values()]
    attributes = _attributes(table, columns.concepts, others, blanks, findings)
    states = np.hstack([np.zeros((len(cells), 0), np.int8), *(one.states for one in attributes)])
    bank = [name for one in attributes for name in one.concepts]
    if len(set(bank)) < len(bank):
        twice = next(name for name in bank if bank.count(name) > 1)
        raise UserError(f"{table.path} gives the concept {twice!r} twice. Rename one.")
    sides = _sides(table, role["split"], columns.splits, blanks, findings)
    owners = None
    if column := role["group"]:
        owners = [
            cell.lower() for cell in blanks.cleared(table.headings[column], table.columns[column])
        ]
    findings.notes += blanks.notes()
    sizes = np.bincount(labels[labels != NO_CLASS]), np.sum(states == PRESENT, axis=0)
    for names, counts in zip((classes, bank), sizes, strict=True):
        findings.notes += slips(dict(zip(names, counts.tolist(), strict=True)))
    if idle := np.flatnonzero((labels == NO_CLASS) & (states == UNKNOWN).all(axis=1)).tolist():
        findings.notes.append(
            f"{len(idle):,} rows have neither a class nor a concept, and are not used. "
            f"The first: {table.where(idle[0])}."
        )
    # A list of names outranks any column of yes and no.
    kinds = {one.kind for one in attributes}
    plain = "names" if "names" in kinds else "yes or no"
    return Listing(
        classes,
        bank,
        _table_files.locate(root, table, cells, columns.images),
        labels,
        states,
        sides,
        owners,
        defaults=_defaults(attributes, labels, columns.concepts is not None, findings),
        core=[name for one in attributes if one.kind == plain for name in one.concepts],
    )


def _column(table: Table, name: str) -> str:
    if found := table.first(name):
        return found
    raise UserError(
        f"{table.path} has no column {name!r}, only {', '.join(table.headings.values())}."
    )


def _classes(table: Table, column: str, blanks: Blanks) -> tuple[list[str], np.ndarray]:
    cells = blanks.cleared(table.headings[column], table.columns[column], ["none", "unknown"])
    name_of = {cell: as_integer(cell) for cell in dict.fromkeys(cells)}
    lists = (cell for cell in name_of if is_list(cell) and not re.fullmatch(r".[^\W\d]+.", cell))
    if several := next(lists, None):
        raise UserError(
            f"{table.where(cells.index(several))}: {table.headings[column]} is the list "
            f"{several[:60]}. Write one class's name; several labels belong in a column, concepts."
        )
    classes = distinct(name_of[cell] for cell in cells)
    index = {name: position for position, name in enumerate(classes)}
    label_of = {cell: index.get(fold(name), NO_CLASS) for cell, name in name_of.items()}
    return list(classes.values()), np.array([label_of[cell] for cell in cells])


def _attributes(
    table: Table, chosen: list[str] | None, others: list[str], blanks: Blanks, findings: Findings
) -> list[Attribute]:
    """From the `chosen` columns, or else from all that can give concepts."""
    names = table.first("concepts", "concept")
    wanted = sorted(others) if chosen is None else [_column(table, name) for name in chosen]
    unused = {f"column {number}": "has no heading" for number in table.unnamed}
    unused |= {
        table.headings[name]: "is not among the TOML file's concepts"
        for name in others
        if name not in wanted
    }
    attributes = []
    for column in dict.fromkeys(wanted):
        heading, cells = table.headings[column], table.columns[column]
        lists = column == names and chosen is None
        try:
            attributes.append((read_names if lists else read_attribute)(heading, cells, blanks))
        except Unusable as reason:
            needed = chosen is not None or lists
            if isinstance(reason, BadCell) and (needed or not (names or is_list(reason.cell))):
                raise table.bad_cell(column, reason.cell, reason.expected) from None
            if needed and any(cells):
                raise UserError(f"{table.path}: {heading} {reason}. Leave it out.") from None
            unused[heading] = str(reason)
            blanks.seen.pop(heading, None)
    if unused:
        reasons = "; ".join(f"{heading} {reason}" for heading, reason in unused.items())
        findings.notes.append(f"Columns that are not used: {reasons}.")
    return attributes


def _defaults(
    attributes: list[Attribute], labels: np.ndarray, asked: bool, findings: Findings
) -> list[str]:
    """The concepts to run unless the user chooses."""
    has_names = any(one.kind == "names" for one in attributes)
    defaults: list[str] = []
    left: dict[str, list[str]] = {}
    for one in attributes:
        for position, (name, states) in enumerate(zip(one.concepts, one.states.T, strict=True)):
            if has_names and one.kind != "names":
                why = "the column of concepts comes first"
            elif one.kind == "measurement" and not asked:
                why = "a measurement, cut at its median"
            elif one.kind == "categories" and position == 1 and _opposed(one.states):
                why = "the opposite of another"
            elif one.kind == "categories" and not asked and _follows(states, labels):
                why = "decided by the class alone"
            else:
                defaults.append(name)
                continue
            left.setdefault(why, []).append(name)
    if left:
        reasons = "; ".join(f"{', '.join(names)} ({why})" for why, names in left.items())
        findings.notes.append(f"Run only if --concepts names them: {reasons}.")
    return defaults


def _opposed(states: np.ndarray) -> bool:
    known = states[states[:, 0] != UNKNOWN]
    return states.shape[1] == 2 and bool((known[:, 0] != known[:, 1]).all())


def _follows(states: np.ndarray, labels: np.ndarray) -> bool:
    told = states != UNKNOWN
    shown, classes = states[told], labels[told]
    return NO_CLASS not in classes and len(np.unique(2 * classes + shown)) == len(
        np.unique(classes)
    )


def _sides(
    table: Table, column: str | None, meanings: dict[str, str], blanks: Blanks, findings: Findings
) -> np.ndarray:
    if column is None:
        return np.full(len(table.lines), EITHER)
    heading = table.headings[column]
    cells = blanks.cleared(heading, table.columns[column], list(map(str.lower, meanings)))
    words = {cell: as_integer(cell).lower() for cell in dict.fromkeys(cells) if cell}
    meanings = {word.lower(): split.lower() for word, split in meanings.items()}
    numbers = {word for word in words.values() if word.isdecimal()} - meanings.keys()
    if numbers and not meanings:
        # 0 and 1 alone could be either way round, and more numbers are folds.
        if not {"0", "2"} <= numbers <= _NUMBERED.keys():
            raise UserError(
                f"{table.path}: {heading} is numbered {', '.join(sorted(numbers)[:9])}. Say what "
                'each means in the [table] of a cwbench.toml: splits = {0 = "train", 1 = "test"}'
            )
        meanings = _NUMBERED
        findings.notes.append(f"Took {heading} 0 for training, 1 for validation and 2 for testing.")
    splits = {cell: SPLITS.get(meanings.get(word, word)) for cell, word in words.items()}
    if odd := [cell for cell, split in splits.items() if split is None]:
        raise table.bad_cell(column, odd[0], "train, val or test")
    side = sides_of(set(map(str, splits.values())))
    sides = np.array([side[str(splits[cell])] if cell else EITHER for cell in cells])
    if ours := int((sides == EITHER).sum()):
        findings.notes.append(f"{ours:,} rows have no split, so cwbench splits them.")
    return sides
