"""CSV files as spreadsheets save them."""

import csv
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO, TypeVar

from cwbench.api import UserError
from cwbench_tasks._folders import composed

T = TypeVar("T")

MAX_TABLE_BYTES = 10**9
SUFFIXES = (".csv", ".tsv")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 30
_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "unknown", "-", "?", "\\n"}
_YES, _NO = {"1", "true", "yes", "y", "t"}, {"0", "false", "no", "n", "f"}


class NoHeader(UserError):
    """The file is some other table."""


def key(heading: str) -> str:
    """A heading, whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", composed(heading).strip().lower())


def is_blank(cell: str) -> bool:
    return cell.lower() in _BLANKS


def number(cell: str) -> float:
    """A measurement, with a decimal point or comma."""
    value = float(cell.replace(",", "."))
    if not 0 <= value < math.inf:
        raise ValueError(cell)
    return value


def as_integer(cell: str) -> str:
    """A whole number saved as 2.0, 2,0 or 2e+00 becomes "2". Any other cell stays as it is."""
    if re.fullmatch(r"\d+([.,]0+|([.,]\d+)?[eE]\+\d\d)", cell):
        value = float(cell.replace(",", "."))
        return f"{value:.0f}" if value.is_integer() else cell
    return cell


def truth(cell: str) -> bool:
    word = as_integer(cell).lower()
    if word not in _YES | _NO:
        raise ValueError(cell)
    return word in _YES


@dataclass(frozen=True)
class Table:
    path: Path
    headings: dict[str, str]
    """As they are written, by `key`."""
    columns: dict[str, list[str]]
    lines: list[int]

    def first(self, *names: str) -> str | None:
        return next((key(name) for name in names if key(name) in self.columns), None)

    def parse(self, column: str | None, read: Callable[[str], T], expected: str) -> list[T | None]:
        """A column's values; None for a blank cell, and throughout if there is no such column."""
        if column is None:
            return [None] * len(self.lines)
        values: dict[str, T | None] = {}
        for line, cell in zip(self.lines, self.columns[column], strict=True):
            if cell not in values:
                try:
                    values[cell] = None if is_blank(cell) else read(cell)
                except (KeyError, ValueError):
                    raise UserError(
                        f"{self.path}, line {line}: {self.headings[column]} is {cell[:60]!r}. "
                        f"Write {expected}, or leave it empty."
                    ) from None
        return [values[cell] for cell in self.columns[column]]


def read_table(path: Path, ids: Collection[str], wanted: Collection[str] | None = None) -> Table:
    """The `wanted` columns, or all, below the first row that has one of the headings `ids`."""
    if not path.is_file():
        raise UserError(f"No table at {path}.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_TABLE_BYTES // 10**9} GB.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = _rows(file, path, ids)
            _, header = next(rows)
            return _collect(path, header, rows, wanted)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again as CSV UTF-8.") from None


def _rows(file: TextIO, path: Path, ids: Collection[str]) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and trimmed cells, from the header on. Empty rows are left out."""
    line = 0
    try:
        top = list(itertools.islice(file, _HEADER_WITHIN_LINES))
        above, separator = _find_header(top, path, ids)
        # Strict, or an unclosed quotation mark would swallow the rest of the file in silence.
        lines = itertools.chain(top[above:], file)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        for row in reader:
            line = above + reader.line_num
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {line + 1}: {error}. Check its quotation marks.") from None


def _find_header(lines: list[str], path: Path, ids: Collection[str]) -> tuple[int, str]:
    """How many lines lie above the header, and its separator."""
    keys = set(map(key, ids))
    for (above, text), separator in itertools.product(enumerate(lines), _SEPARATORS):
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
        if keys & set(map(key, cells)) and sum(map(bool, cells)) > 1:
            return above, separator
    raise NoHeader(f"{path} has no header row with a column named {' or '.join(ids)}.")


def _collect(
    path: Path,
    header: list[str],
    rows: Iterator[tuple[int, list[str]]],
    wanted: Collection[str] | None,
) -> Table:
    keys = [key(heading) for heading in header]
    position: dict[str, int] = {}
    for index, name in enumerate(keys):
        if name and (wanted is None or name in wanted):
            if name in position:
                raise UserError(f"{path} has two columns named {header[index]!r}. Rename one.")
            position[name] = index
    headings = {name: composed(header[index]) for name, index in position.items()}
    table = Table(path, headings, {name: [] for name in position}, [])
    for line, cells in rows:
        if cells == header:  # Exports that were joined end to end.
            continue
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} headings. "
                "Quote any value that holds the separator."
            )
        cells += [""] * (len(header) - len(cells))
        table.lines.append(line)
        for name, index in position.items():
            table.columns[name].append(cells[index])
    if not table.lines:
        raise UserError(f"{path} has no rows below its header.")
    return table
