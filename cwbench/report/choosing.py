"""Which runs and concepts are shown with images, and where the runs' files are."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

from cwbench.leaderboard.entries import Entry
from cwbench.leaderboard.grouping import Board, across, partition
from cwbench.records import Record, read_record, record_path
from cwbench.support.errors import UserError, plain, unknown


@dataclass(frozen=True)
class Choice:
    board: Board
    entry: Entry
    record: Record
    layers: list[Record]
    """The same method and seed at each layer that it was run at, in order."""
    asked: bool
    """By the user, and not by default."""


def find_run(records: Sequence[Record], run_id: str) -> Record:
    """By its id, or the start of it."""
    wanted = run_id.strip().lower()
    found = {r.run_id: r for r in records if wanted and r.run_id.lower().startswith(wanted)}
    if not found:
        ids = [record.run_id for record in records]
        raise unknown("run", run_id, ids, "A run's id is the name of its record's file.")
    if len(found) > 1:
        raise UserError(f"{len(found)} runs begin with {run_id!r}. Give more of the id.")
    return found.popitem()[1]


def record_file(run: str) -> tuple[Record, Path] | None:
    """The record and the place of its checkpoint, if `run` is a file and not an id."""
    path = Path(run).expanduser()
    if re.fullmatch(r"\s*\w*\s*", run) and not path.is_file():
        return None
    path = path.with_suffix(".json") if path.suffix == ".safetensors" else path
    return read_record(path), path.with_suffix(".safetensors")


def checkpoint(results: Path | None, record: Record) -> Path:
    folder = (results or Path("results")).expanduser()
    path = record_path(folder, record.task, record.method, record.run_id)
    return path.with_name(f"{path.stem}.safetensors")


def concept_named(name: str, concepts: Sequence[str]) -> str:
    """The runs' own spelling of a concept."""
    alike = [concept for concept in concepts if plain(concept) == plain(name)]
    if not alike:
        raise unknown("concept", name, concepts)
    return name if name in alike else alike[0]


def by_id(boards: Sequence[Board], run_ids: Sequence[str]) -> list[Choice]:
    places = {r.run_id: (b, e) for b in boards for e in b.entries for r in e.records}
    records = [record for board in boards for record in board.records]
    chosen = {(record := find_run(records, run_id)).run_id: record for run_id in run_ids}
    return [_choice(boards, *places[key], record, True) for key, record in chosen.items()]


def by_default(
    boards: Sequence[Board], method: str | None = None, skipped: Container[str] = ()
) -> list[Choice]:
    """For each task, from one table: the purest method of each family, or else `method`.

    `skipped`: the ids of runs that are never chosen.
    """

    def runs(entry: Entry) -> list[Record]:
        return [r for r in entry.records if method in (None, r.method) and r.run_id not in skipped]

    def entries(board: Board) -> list[Entry]:
        return sorted(filter(runs, board.entries), key=_purity, reverse=True)

    choices = []
    for of_task in partition(filter(entries, boards), lambda board: board.example.task):
        board = max(of_task, key=prominence)
        for entry, *_ in partition(entries(board), lambda entry: entry.newest.family):
            record = min(reversed(runs(entry)), key=lambda run: run.seed)
            choices.append(_choice(boards, board, entry, record, method is not None))
    return choices


def _choice(
    boards: Sequence[Board], board: Board, entry: Entry, record: Record, asked: bool
) -> Choice:
    (family,) = (f for _, f in across(boards, "layer") if any(other is board for other in f))
    same = (e for other in family for e in other.entries if e.key == entry.key)
    layers = [_with_seed(e, record.seed) for e in same if record.seed in e.seeds]
    layers = [run for run in layers if run.same_method(record)]
    return Choice(board, entry, record, layers, asked)


def _with_seed(entry: Entry, seed: int) -> Record:
    return next(record for record in reversed(entry.records) if record.seed == seed)


def _purity(entry: Entry) -> float:
    sample = entry.sample("purity_auc")
    return sample.mean if sample else 0


def prominence(board: Board) -> tuple:
    """Greatest for the table that a reader should see first."""
    record = board.example
    return (
        record.setup.split == "test",
        record.recipe,
        record.protocol == "fair",
        record.setup.labels is None,
        len(board.entries) * max(len(board.draws), 1),
        len(board.records),
        record.setup.layer_number or 0,
        len(record.setup.concepts),
    )
