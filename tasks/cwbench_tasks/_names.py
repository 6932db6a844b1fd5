"""The names of classes and concepts, as cells hold them."""

import ast
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from cwbench.api import ConceptSplit
from cwbench_tasks._folders import composed
from cwbench_tasks._tables import is_blank

_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_QUOTED_NAMES = re.compile(rf"{_QUOTED}(?:[\s,;|]+{_QUOTED})*,?")
# As Python, JSON, NumPy, R and SQL write them. "(a)" may well be a name.
_LIST = re.compile(r"""(?:\[|\{|(?:c|set|list|array)\(|\((?=['")]))(.*)[\])}]""", re.DOTALL)


def fold(name: str) -> str:
    return " ".join(composed(name).lower().split())


def distinct(names: Iterable[str]) -> dict[str, str]:
    """By `fold`, each name's commonest spelling, sorted; numbers sort as numbers."""
    spelling: dict[str, str] = {}
    for name, _ in Counter(filter(None, names)).most_common():
        spelling.setdefault(fold(name), composed(name))
    numbers = all(name.isdecimal() for name in spelling)
    return dict(sorted(spelling.items(), key=lambda pair: (numbers * len(pair[0]), pair[1])))


def slips(rows: Mapping[str, int]) -> list[str]:
    """Notes on the rare names that are a commoner one but for punctuation, such as "zebra."."""
    commonest: dict[str, str] = {}
    notes = []
    for name, count in Counter(rows).most_common():
        letters = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())
        if (usual := commonest.setdefault(letters, name)) != name and count < ConceptSplit.FEWEST:
            notes.append(f"{name!r} ({count} rows) is kept apart from {usual!r}. Is it mistyped?")
    return notes


def is_list(cell: str) -> bool:
    """Whether a cell is written as a list, even one that was cut short."""
    return bool(_LIST.fullmatch(cell)) or cell.startswith(("['", '["', "character(0)"))


def listed(cell: str) -> list[str]:
    """The names in "a, b", "a|b", "['a', 'b']" and the like. ValueError if that is in doubt."""
    if cell == "character(0)":
        return []
    inner = brackets[1].strip() if (brackets := _LIST.fullmatch(cell)) else cell
    if _QUOTED_NAMES.fullmatch(inner):
        try:
            names = [
                ast.literal_eval(name.replace(r"\/", "/")) for name in re.findall(_QUOTED, inner)
            ]
        except SyntaxError:
            raise ValueError(cell) from None
    else:
        names = re.split("[,;|]", inner)
        # "[0, 1]" may be indices or a row of yes and no.
        numbers = re.fullmatch(r"([-\d.,;|\s]|true|false)+", inner, re.IGNORECASE)
        if is_list(cell) and (numbers or re.search(r"""['"\[\]{}:]""", inner)):
            raise ValueError(cell)
    return [name.strip() for name in names if name.strip()]


@dataclass
class Blanks:
    """Keeps count of the words that were taken for missing values, since "NA" may be a name."""

    literal: Collection[str] = ()
    """Words, in lower case, that the user says are names."""
    seen: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def cleared(self, heading: str, cells: list[str], names: Collection[str] = ()) -> list[str]:
        """`cells`, with "" for each mark of a missing value that is not among `names`."""
        marks = {
            cell: count
            for cell, count in Counter(cells).items()
            if cell and is_blank(cell) and cell.lower() not in (*names, *self.literal)
        }
        if not marks:
            return cells
        self.seen[heading].update(marks)
        return ["" if cell in marks else cell for cell in cells]

    def notes(self) -> list[str]:
        found = [
            f"{mark!r} in {heading} ({count:,} rows)"
            for heading, marks in self.seen.items()
            for mark, count in marks.items()
        ]
        cure = "If such a word is a name: --set task.literal=WORD,WORD"
        return [f"Read as missing: {', '.join(found)}. {cure}"] if found else []
