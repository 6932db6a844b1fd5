"""The text of cells and legends, common to the formats that people read."""

from cwbench.leaderboard.grouping import Entry
from cwbench.leaderboard.tables import REFERENCES, Cell, Column, Row, Table
from cwbench.records.statistics import Estimate

ARROWS = {"higher": "↑", "lower": "↓", "neither": ""}
MARK = "Marked *: no row is clearly ahead of it, nor of any better value."


def numbers(estimate: Estimate, digits: int = 3, sign: str = "") -> list[str]:
    """The value, and its interval's ends if it has any, with the digits that tell those apart."""
    kind = "f" if abs(estimate.value) < 1000 else "e"
    known = [x for x in (estimate.value, estimate.low, estimate.high) if x is not None]
    while True:
        value, *ends = (f"{x:{sign}z.{digits}{kind}}" for x in known)
        if len(set(ends)) != 1 or estimate.low == estimate.high:
            return [value, *ends]
        digits += 1


def value(cell: Cell) -> str:
    return numbers(cell.estimate)[0] + "*" * cell.best


def span(estimate: Estimate) -> str:
    """The interval without leading zeros, such as ".921–.958"; empty if there is none."""
    ends = [end.removeprefix("0") for end in numbers(estimate)[1:]]
    return (" to " if ends and ends[0].startswith("-") else "–").join(ends)


def title(column: Column) -> str:
    return f"{column.name} {ARROWS[column.direction]}".strip()


def rank(row: Row) -> str:
    return _range(row.rank.best, row.rank.worst) if row.rank else ""


def seeds(row: Row) -> str:
    """The number of seeds, or its range if the cells differ."""
    counts = [cell.seeds for cell in row.cells if cell] or [len(row.entry.seeds)]
    return _range(min(counts), max(counts))


def facts(entry: Entry) -> str:
    seen = entry.facts
    return f"{seen.network}, {seen.supervision}, {seen.axes_per_concept}" if seen else ""


def has_facts(table: Table) -> bool:
    return any(row.entry.facts for row in table.rows)


def legend(table: Table) -> list[str]:
    """Sentences that explain what the table shows."""
    ranked = sum(row.rank is not None for row in table.rows) > 1
    marked = any(cell and cell.best for row in table.rows for cell in row.cells)
    sentences = {
        "A row is clearly ahead of another if the interval of their paired difference, widened "
        "for the number of pairs, excludes 0; without an interval it never is.": ranked or marked,
        "Rank: the places left open by the rows clearly ahead and clearly behind.": ranked,
        MARK: marked,
        "Observed: the network (frozen or trained), the supervision (none, labels or pairs), and "
        "the axes for each concept.": has_facts(table),
        "An oracle chose on the test set.": any(row.entry.newest.oracle for row in table.rows),
    }
    for column in table.columns:
        if column.beside:
            meaning = REFERENCES[column.beside][column.name]
            sentences[f"Beside {column.beside}, {column.name} is {meaning}."] = True
    return about_intervals(table) + [sentence for sentence, applies in sentences.items() if applies]


def about_intervals(table: Table) -> list[str]:
    cells = [cell for row in table.rows for cell in row.cells if cell]
    intervals = any(cell.estimate.low is not None for cell in cells)
    seeds_only = ", ".join(
        column.name
        for i, column in enumerate(table.columns)
        if any((cell := row.cells[i]) and cell.seeds_only for row in table.rows)
    )
    sentences = {
        "Intervals: 95%, over photographs and seeds.": intervals and table.protocol.bootstrap,
        "Intervals: one standard deviation over five parts of the test set.": (
            intervals and not table.protocol.bootstrap
        ),
        f"Over seeds only: {seeds_only}.": bool(seeds_only),
        "A single seed leaves out the noise of training.": any(c.seeds == 1 for c in cells),
    }
    return [sentence for sentence, applies in sentences.items() if applies]


def notes(table: Table) -> list[str]:
    """What is amiss in this table."""
    found = []
    for i, column in enumerate(table.columns):
        gaps = {r.entry.label: c.undefined for r in table.rows if (c := r.cells[i]) and c.undefined}
        if gaps:
            count = _range(min(gaps.values()), max(gaps.values()))
            found.append(
                f"{column.name} has no value in {count} of the test set's "
                f"{'draws' if table.protocol.bootstrap else 'parts'}, and so no interval, "
                f"for {', '.join(gaps)}."
            )
    return table.notes + found


def _range(least: int, most: int) -> str:
    return str(least) if least == most else f"{least}–{most}"
