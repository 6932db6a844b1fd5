"""Boards laid out as rows and columns, with ranks and ties. No format is chosen here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile

from cwbench.leaderboard.grouping import HEADLINE, Board, Entry, across, mixed_sources
from cwbench.leaderboard.headings import labels, layer_name
from cwbench.leaderboard.verdicts import difference, identical
from cwbench.records import Direction, Protocol
from cwbench.records.statistics import Estimate, Sample, over_seeds


@dataclass(frozen=True)
class Cell:
    estimate: Estimate
    seeds: int
    best: bool
    """The best of its column, or tied with it as every better value is."""
    shared: bool
    """Identical to another row's, as in a space that both methods read."""


@dataclass(frozen=True)
class Column:
    name: str
    direction: Direction


@dataclass(frozen=True)
class Row:
    entry: Entry
    cells: list[Cell | None]
    """One for each column."""
    rank: int | None
    """On the first column: one more than the number of rows that are clearly ahead."""


@dataclass(frozen=True)
class Table:
    heading: str
    protocol: Protocol
    columns: list[Column]
    rows: list[Row]
    notes: list[str]


Samples = list[Sample | None]
"""One column's data, row by row."""


def overview(board: Board, metrics: Sequence[str] | None = None) -> Table:
    """A column for each of `metrics` that the board has, ranked by the first."""
    present = board.metrics
    if metrics is None:
        metrics = [name for name in present if name in HEADLINE] or present
        if "top1" in metrics and "balanced_accuracy" in metrics:
            metrics = [name for name in metrics if name != "balanced_accuracy"]
    columns = [
        (Column(name, board.direction(name)), [entry.sample(name) for entry in board.entries])
        for name in metrics
        if name in present
    ]
    return _table(board.heading, board.entries, columns, board.notes)


def by_concept(board: Board, metric: str) -> Table:
    """One metric: a column for its overall value, then one for each concept."""
    direction = board.direction(metric)
    columns = [
        (Column(name or "overall", direction), [e.sample(metric, name) for e in board.entries])
        for name in [None, *board.concepts(metric)]
    ]
    return _table(f"{metric} by concept: {board.heading}", board.entries, columns, board.notes)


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
            name = f"layer {layer_name(board.example)}".strip()
            samples = {entry.key: entry.sample(metric) for entry in board.entries}
            columns.append((Column(name, board.direction(metric)), list(map(samples.get, keys))))
            notes += [f"At {name}: {note}" for note in board.notes]
        tables.append(_table(f"{metric} by layer: {heading}", entries, columns, notes, False))
    return tables


def without_empty_rows(table: Table) -> Table:
    return replace(table, rows=[row for row in table.rows if any(row.cells)])


def _table(
    heading: str,
    entries: list[Entry],
    columns: list[tuple[Column, Samples]],
    notes: list[str],
    ranked: bool = True,
) -> Table:
    protocol = entries[0].newest.rules
    cells = [_cells(samples, protocol, column.direction) for column, samples in columns]
    order = sorted(range(len(entries)), key=lambda i: entries[i].label)
    ranks: dict[int, int] = {}
    if ranked and columns and columns[0][0].direction != "neither":
        ranks = _ranks(columns[0][1], protocol, columns[0][0].direction)
        order = [*ranks, *(i for i in order if i not in ranks)]
    rows = [Row(entries[i], [column[i] for column in cells], ranks.get(i)) for i in order]
    return Table(heading, protocol, [column for column, _ in columns], rows, notes)


def _best_first(samples: Samples, direction: Direction) -> dict[int, Sample]:
    present = [(i, sample) for i, sample in enumerate(samples) if sample]
    return dict(sorted(present, key=lambda item: item[1].mean, reverse=direction == "higher"))


def _tied(a: Sample, b: Sample, protocol: Protocol) -> bool:
    return identical(a, b) or difference([(a, b)], protocol, "neither").verdict == "tied"


def _ranks(samples: Samples, protocol: Protocol, direction: Direction) -> dict[int, int]:
    """Ranks by row number, best value first."""
    ordered = _best_first(samples, direction)
    values = list(ordered.values())
    ranks = (
        1 + sum(not _tied(better, sample, protocol) for better in values[:place])
        for place, sample in enumerate(values)
    )
    # A noisy row ties with everything, which must not lift it over a better value.
    return dict(zip(ordered, accumulate(ranks, max), strict=True))


def _cells(samples: Samples, protocol: Protocol, direction: Direction) -> list[Cell | None]:
    present = list(_best_first(samples, direction).values())
    contest = direction != "neither" and len(present) > 1
    leaders = list(takewhile(lambda sample: _tied(sample, present[0], protocol), present))
    return [
        Cell(
            estimate=over_seeds(sample, protocol),
            seeds=len(sample.seeds),
            best=contest and any(sample is leader for leader in leaders),
            shared=any(other is not sample and identical(sample, other) for other in present),
        )
        if sample
        else None
        for sample in samples
    ]
