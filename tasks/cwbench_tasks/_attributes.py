"""Concepts from one column of a table: yes or no, categories, lists or measurements."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from cwbench.api import ConceptSplit
from cwbench_tasks._listing import ABSENT, PRESENT, UNKNOWN
from cwbench_tasks._names import Blanks, distinct, fold, is_list, listed
from cwbench_tasks._tables import is_blank, truth

MOST_VALUES = 100
_MOST_GRADES = 10


@dataclass(frozen=True)
class Attribute:
    kind: str
    """One of "yes or no", "signs", "categories", "names" and "measurement"."""
    concepts: list[str]
    states: np.ndarray
    """(n, concepts) PRESENT, ABSENT or UNKNOWN."""


class Unusable(Exception):
    """Why a column gives no concept, as the end of a sentence about it."""


class BadCell(Unusable):
    """The column would give concepts, but for one cell."""

    def __init__(self, cell: str, expected: str) -> None:
        super().__init__(f"has {cell[:60]!r} where {expected} is expected")
        self.cell, self.expected = cell, expected


def read_attribute(heading: str, cells: list[str], blanks: Blanks) -> Attribute:
    answers = Counter({cell: n for cell, n in Counter(cells).items() if not is_blank(cell)})
    among_numbers = Blanks(seen=blanks.seen)  # There "NA" is never a name.
    readings = (("yes or no", truth, "0 or 1"), ("signs", _sign, "-1 or 1"))
    strays = {expected: _unreadable(answers, read) for _, read, expected in readings}
    for kind, read, expected in readings:
        if answers and not strays[expected]:
            shown = {cell: [0] * read(cell) for cell in answers}
            return _attribute(kind, [heading], among_numbers.cleared(heading, cells), shown)
    # A few mistyped cells must be reported, and not turn a concept into categories.
    expected, odd = min(strays.items(), key=lambda pair: pair[1].total())
    few = min(ConceptSplit.FEWEST, 0.2 * answers.total())
    if 0 < odd.total() < few:
        raise BadCell(next(iter(odd)), expected)

    cells = blanks.cleared(heading, cells, names=["none"])
    values = [cell for cell in dict.fromkeys(cells) if cell]
    if not values:
        raise Unusable("is empty")
    if 0 < (words := _unreadable(answers, _number)).total() < few:
        raise Unusable(f"has {next(iter(words))[:60]!r} among its numbers")
    if answers and not words:
        numbers = {cell: _number(cell) for cell in answers}
        whole = all(number.is_integer() for number in numbers.values())
        if not whole or len(set(numbers.values())) > _MOST_GRADES:
            if whole and len(answers) == len(cells):
                raise Unusable("differs in every row")
            return _measurement(heading, among_numbers.cleared(heading, cells), numbers)
        names = {cell: [f"{numbers[cell]:.0f}" if cell in numbers else cell] for cell in values}
    elif _holds_lists(values):
        names = _lists(values)
    else:
        names = {cell: [cell] for cell in values}
    attribute = _named("categories", f"{heading}=", cells, names)
    if len(names) == 1 or not attribute.states.size or (attribute.states != ABSENT).all():
        raise Unusable(f"has the one value {values[0][:60]!r}")
    return attribute


def read_names(heading: str, cells: list[str], blanks: Blanks) -> Attribute:
    """A column that lists each image's concepts. A blank says nothing; "none" lists none."""
    cells = blanks.cleared(heading, cells, names=["none"])
    names = _lists([cell for cell in dict.fromkeys(cells) if cell], "none" in blanks.literal)
    # A cell of bare separators says nothing either.
    names = {cell: found for cell, found in names.items() if re.search(r"[^\s,;|]", cell)}
    return _named("names", "", cells, names)


def _unreadable(counts: Counter[str], read: Callable[[str], object]) -> Counter[str]:
    strays: Counter[str] = Counter()
    for cell, count in counts.items():
        try:
            read(cell)
        except ValueError:
            strays[cell] = count
    return strays


def _number(cell: str) -> float:
    value = float(cell.replace(",", ".").replace("−", "-"))
    if not math.isfinite(value) or "_" in cell:
        raise ValueError(cell)
    return value


def _sign(cell: str) -> bool:
    if abs(value := _number(cell)) != 1:
        raise ValueError(cell)
    return value > 0


def _holds_lists(values: list[str]) -> bool:
    """Without brackets, "red, round" is taken for a list if "red" or "round" occurs alone."""
    alone = set(map(fold, values))
    parts = (re.split("[,;|]", cell) for cell in values)
    return any(map(is_list, values)) or any(
        len(names) > 1 and alone & set(map(fold, names)) for names in parts
    )


def _lists(values: list[str], none_is_a_name: bool = False) -> dict[str, list[str]]:
    names = {}
    for cell in values:
        try:
            names[cell] = [] if cell.lower() == "none" and not none_is_a_name else listed(cell)
        except ValueError:
            raise BadCell(cell, "a list of names such as striped|dotted") from None
    return names


def _named(kind: str, prefix: str, cells: list[str], names: Mapping[str, list[str]]) -> Attribute:
    bank = distinct(name for cell in cells for name in names.get(cell, ()))
    if prefix and len(bank) > min(MOST_VALUES, max(2, len(cells) / 2)):
        raise Unusable(f"has {len(bank):,} values in {len(cells):,} rows, too many for categories")
    index = {name: position for position, name in enumerate(bank)}
    shown = {cell: [index[fold(name)] for name in found] for cell, found in names.items()}
    return _attribute(kind, [prefix + name for name in bank.values()], cells, shown)


def _measurement(heading: str, cells: list[str], numbers: Mapping[str, float]) -> Attribute:
    """One concept: at least the median."""
    values = [numbers[cell] for cell in cells if cell in numbers]
    least, median = min(values), statistics.median_high(values)
    cut = min((value for value in values if value >= median and value > least), default=None)
    if cut is None:
        raise Unusable(f"has the one value {least:g}")
    shown = {cell: [0] * (number >= cut) for cell, number in numbers.items()}
    return _attribute("measurement", [f"{heading}>={cut:.12g}"], cells, shown)


def _attribute(
    kind: str, concepts: list[str], cells: list[str], shown: Mapping[str, list[int]]
) -> Attribute:
    """`shown` gives the concepts that a cell shows. Of any other cell nothing is known."""
    states = np.full((len(shown) + 1, len(concepts)), ABSENT, np.int8)
    for row, present in enumerate(shown.values()):
        states[row, present] = PRESENT
    states[-1] = UNKNOWN
    rows = {cell: row for row, cell in enumerate(shown)}
    return Attribute(kind, concepts, states[[rows.get(cell, -1) for cell in cells]])
