"""Boards laid out as rows and columns, with ranks and marks. No format is chosen here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cwbench.leaderboard.grouping import Board, Entry, across, mixed_sources
from cwbench.leaderboard.headings import labels, layer_name
from cwbench.leaderboard.ranks import Rank, contest
from cwbench.records import Direction, Protocol
from cwbench.records.statistics import Estimate, Sample, over_seeds

REFERENCES = {
    "score_correlation": {"labels": "the correlation between the true labels"},
    "cause": {"effect_size": "how far the shortcuts move this network's logits"},
    "repair": {
        "untouched": "this network's worst group before the edit",
        "ceiling": "the worst group after training without the shortcuts",
    },
}
"""The numbers in a metric's details that it cannot be read without, and what they are."""


@dataclass(frozen=True)
class Cell:
    estimate: Estimate
    seeds: int
    best: bool = False
    """No row is clearly ahead of it, nor of any better value in its column."""
    undefined: int = 0
    """The number of resamplings without a value. With any, there is no interval."""
    seeds_only: bool = False
    """Whether its interval leaves out the choice of photographs."""
    rank: Rank | None = None
    """In its column, if that has a better direction."""
    behind: frozenset[str] = frozenset()
    """The labels of the rows that are clearly ahead of it in its column."""


@dataclass(frozen=True)
class Column:
    name: str
    direction: Direction
    beside: str = ""
    """For one of the `REFERENCES`, its metric."""


@dataclass(frozen=True)
class Row:
    entry: Entry
    cells: list[Cell | None]
    """One for each column."""
    rank: Rank | None
    """On the first column."""


@dataclass(frozen=True)
class Table:
    heading: str
    protocol: Protocol
    columns: list[Column]
    rows: list[Row]
    notes: list[str]

    def cells(self, metric: str) -> list[tuple[Entry, Cell]]:
        """The rows that have a value in this column, the best first."""
        for i, column in enumerate(self.columns):
            if column.name == metric:
                sign = 1 if column.direction == "lower" else -1
                found = [(row.entry, cell) for row in self.rows if (cell := row.cells[i])]
                return sorted(found, key=lambda pair: sign * pair[1].estimate.value)
        return []


Filled = tuple[Column, list[Sample | None]]
"""A column with its data, row by row."""


def overview(board: Board, metrics: Sequence[str] | None = None) -> Table:
    """A column for each of `metrics` that the board has, ranked by the first."""
    present = board.metrics
    names = board.headline if metrics is None else [name for name in metrics if name in present]
    columns = [
        filled
        for name in names
        for filled in _with_references(Column(name, board.direction(name)), name, board.entries)
    ]
    notes = board.notes + [note for name in names for note in _uneven_concepts(board, name)]
    return _table(board.heading, board.entries, columns, notes)


def by_concept(board: Board, metric: str) -> Table:
    """One metric: a column for its overall value, then one for each concept."""
    direction = board.direction(metric)
    columns = _with_references(Column("overall", direction), metric, board.entries)
    columns += [
        (Column(name, direction), [entry.sample(metric, name) for entry in board.entries])
        for name in board.concepts(metric)
    ]
    notes = board.notes + _uneven_concepts(board, metric)
    return _table(f"{metric} by concept: {board.heading}", board.entries, columns, notes)


def by_layer(boards: Sequence[Board], metric: str) -> list[Table]:
    """One metric, with a column for each layer. Rows have no rank: each column is a contest."""
    tables = []
    for heading, family in across([b for b in boards if metric in b.metrics], "layer"):
        runs = [record for board in family for record in board.records]
        keys = {entry.key: entry.newest for board in family for entry in board.entries}
        records = {
            key: [r for board in family for e in board.entries if e.key == key for r in e.records]
            for key in keys
        }
        entries = list(map(Entry, labels(list(keys.values())), records.values()))
        columns, notes = [], mixed_sources(runs)
        for board in family:
            column = Column(f"layer {layer_name(board.example)}".strip(), board.direction(metric))
            here = {entry.key: entry for entry in board.entries}
            columns += _with_references(column, metric, list(map(here.get, keys)))
            notes += [
                f"At {column.name}: {note}"
                for note in board.notes + _uneven_concepts(board, metric)
            ]
        tables.append(_table(f"{metric} by layer: {heading}", entries, columns, notes, False))
    return tables


def without_empty_rows(table: Table) -> Table:
    return replace(table, rows=[row for row in table.rows if any(row.cells)])


def blocks(columns: Sequence[Column], widths: Sequence[float], room: float) -> list[list[int]]:
    """The columns' indices in runs that fit `room`. A reference stays beside its metric."""
    starts = [i for i, column in enumerate(columns) if not column.beside]
    found: list[list[int]] = [[]]
    for start, end in zip(starts, [*starts[1:], len(columns)], strict=False):
        if found[-1] and sum(widths[found[-1][0] : end]) > room:
            found.append([])
        found[-1] += range(start, end)
    return found


def _with_references(column: Column, metric: str, entries: Sequence[Entry | None]) -> list[Filled]:
    filled: list[Filled] = [(column, [e.sample(metric) if e else None for e in entries])]
    for key in REFERENCES.get(metric, ()):
        if any(values := [entry.detail(metric, key) if entry else None for entry in entries]):
            filled.append((Column(key, "neither", beside=metric), values))
    return filled


def _uneven_concepts(board: Board, metric: str) -> list[str]:
    """A note if the rows' values are not means over the same concepts."""
    had = [set(s.per_concept) for e in board.entries for s in e.scores(metric).values()]
    lacking = [name for name in board.concepts(metric) if any(c and name not in c for c in had)]
    return [f"In some runs, {metric} leaves out {', '.join(lacking)}."] if lacking else []


def _table(
    heading: str, entries: list[Entry], columns: list[Filled], notes: list[str], ranked: bool = True
) -> Table:
    protocol = entries[0].newest.rules
    cells: list[list[Cell | None]] = []
    ranks: dict[int, Rank] = {}
    for column, samples in columns:
        filled = {row: _cell(s, column, protocol) for row, s in enumerate(samples) if s}
        if column.direction != "neither":
            held = contest(samples, protocol, column.direction)
            leaders = held.leaders()
            for row, cell in filled.items():
                behind = frozenset(entries[i].label for i in filled if held.ahead[i, row])
                filled[row] = replace(cell, best=row in leaders, rank=held.rank(row), behind=behind)
            if ranked and not cells:
                ranks = {row: held.rank(row) for row in held.order}
        cells.append(list(map(filled.get, range(len(entries)))))
    unranked = sorted(set(range(len(entries))) - set(ranks), key=lambda i: entries[i].label)
    rows = [
        Row(entries[i], [column[i] for column in cells], ranks.get(i)) for i in [*ranks, *unranked]
    ]
    return Table(heading, protocol, [column for column, _ in columns], rows, notes)


def _cell(sample: Sample, column: Column, protocol: Protocol) -> Cell:
    if column.beside:
        return Cell(Estimate(sample.mean), len(sample.seeds))
    estimate = over_seeds(sample, protocol)
    seeds_only = estimate.low is not None and sample.replicates is None and not sample.stated
    return Cell(estimate, len(sample.seeds), undefined=sample.undefined, seeds_only=seeds_only)
