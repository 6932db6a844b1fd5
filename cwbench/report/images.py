"""The part of the report that shows images. Torch is imported only if a run may be reopened."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cwbench.leaderboard import sources, wording
from cwbench.leaderboard.grouping import Board
from cwbench.leaderboard.headings import layer_name
from cwbench.records import Record
from cwbench.report import choosing
from cwbench.report.exhibit import Absent
from cwbench.report.palette import Palette
from cwbench.report.views import Group, View, name_for
from cwbench.support import cache
from cwbench.support.console import say
from cwbench.support.errors import UserError

_TITLE = "What the axes see"


@dataclass(frozen=True)
class Wanted:
    """The options of `cwbench report` that concern the image panels."""

    results: Path | None
    data: Path | None
    runs: Sequence[str]
    pair: Sequence[str]
    task: str | None
    method: str | None
    backbone: str | None
    weights: str | None
    device: str
    train: bool


def leave_out(views: Sequence[View]) -> None:
    reason = "This page was made from the records alone, without the tasks' images."
    for view in views:
        view.sheets[0].groups[0].sources.append(iter([Absent(_TITLE, reason)]))


def add(
    views: Sequence[View],
    boards: Sequence[Board],
    records: Sequence[Record],
    palette: Palette,
    wanted: Wanted,
) -> None:
    """Put the panels under their runs' tables. `records` still have their folders."""
    sheets = {sheet.heading: sheet for view in views for sheet in view.sheets if not sheet.across}
    asked = any((wanted.data, wanted.runs, wanted.pair, wanted.task, wanted.method, wanted.train))
    skipped = set() if asked else _out_of_reach(records, wanted.results)
    if all(record.run_id in skipped for board in boards for record in board.records):
        say("For the image panels, add --data DIR, and --train unless the runs were made here.")
        return leave_out(views)
    from cwbench.engine.evaluation import Evaluation
    from cwbench.plugins.registry import METHODS, TASKS
    from cwbench.report.panels import Panels
    from cwbench.runner.rebuild import Given, reopen
    from cwbench.training.devices import resolve_device

    resolve_device(wanted.device)
    task = wanted.task and TASKS.load(wanted.task).name
    method = wanted.method and METHODS.load(wanted.method).name
    if wanted.runs:
        choices = choosing.by_id(boards, wanted.runs)
    else:
        of_task = [board for board in boards if task in (None, board.example.task)]
        choices = choosing.by_default(of_task, method, skipped)
    if not choices:
        raise UserError("No record has that --task and --method. `cwbench leaderboard` shows them.")
    pair = _pair(wanted.pair, [name for c in choices for name in c.record.setup.concepts])

    whole = {record.run_id: record for record in records}

    def open_run(shown: Record) -> Evaluation:
        record = whole[shown.run_id]
        given = Given(
            task=wanted.task if record.task == task else None,
            method=wanted.method if record.method == method else None,
            backbone=wanted.backbone,
            weights=wanted.weights,
            device=wanted.device,
            train=wanted.train,
        )
        return reopen(record, wanted.data, choosing.checkpoint(wanted.results, record), given)

    for choice in choices:
        run = choice.record
        who = f"{choice.entry.label}, seed {run.seed}"
        name = name_for(run, f"{who}: {choice.board.heading}", False, layer_name(run))
        panels = Panels(choice, palette[choice.entry].colour, open_run, pair).draw()
        group = Group(
            f"{_TITLE}: {wording.named(choice.entry)}, seed {run.seed}", f"figures/{name}", [panels]
        )
        sheets[choice.board.heading].groups.append(group)


def _out_of_reach(records: Sequence[Record], results: Path | None) -> set[str]:
    """The ids of the runs whose networks are surely not on this machine."""
    ids = {record.run_id for record in records}
    if not (cache.contents() or any(choosing.checkpoint(results, r).is_file() for r in records)):
        return ids
    published = {record.run_id: record for record in sources.published_records()}
    return ids - {record.run_id for record in records if record != published.get(record.run_id)}


def _pair(asked: Sequence[str], concepts: Sequence[str]) -> list[str]:
    if len(asked) not in (0, 2):
        raise UserError("--pair takes two different concepts, such as --pair bed,person.")
    return [choosing.concept_named(name, concepts) for name in asked]
