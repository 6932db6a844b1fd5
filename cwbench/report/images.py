"""The part of the report that shows images. Torch is imported only if a run may be reopened."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cwbench.leaderboard.grouping import Board
from cwbench.records import Record
from cwbench.report import choosing
from cwbench.report.palette import Palette
from cwbench.report.site import Part, Section
from cwbench.support import cache
from cwbench.support.errors import UserError

TITLE = "What the axes see"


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


def part(boards: Sequence[Board], palette: Palette, wanted: Wanted) -> Part:
    if not _worth_trying(boards, wanted):
        return Part(
            TITLE,
            [],
            "The image panels need the task's data and the trained networks, which records do not "
            "hold. Add --data DIR, and --train unless the runs were made on this machine.",
        )
    from cwbench.plugins.registry import METHODS, TASKS
    from cwbench.report.panels import Panels
    from cwbench.runner.fitted import Fitted
    from cwbench.runner.reopen import Given, reopen
    from cwbench.training.devices import resolve_device

    resolve_device(wanted.device)
    task = wanted.task and TASKS.load(wanted.task).name
    method = wanted.method and METHODS.load(wanted.method).name
    if wanted.runs:
        choices, note = choosing.by_id(boards, wanted.runs), ""
    else:
        choices = choosing.by_default([b for b in boards if task in (None, b.example.task)], method)
        note = (
            "To bound the cost, each task shows one table, the one with the most methods, and from "
            f"it {'the method asked for' if method else 'the purest method of each family'}, at "
            "its lowest seed. Choose others with --run ID or --method NAME."
        )
    if not choices:
        raise UserError("No record has that --task and --method. `cwbench leaderboard` shows them.")
    pair = _pair(wanted.pair, [name for c in choices for name in c.record.setup.concepts])

    def open_run(record: Record) -> Fitted:
        given = Given(
            task=wanted.task if record.task == task else None,
            method=wanted.method if record.method == method else None,
            backbone=wanted.backbone,
            weights=wanted.weights,
            device=wanted.device,
            train=wanted.train,
        )
        return reopen(record, wanted.data, choosing.checkpoint(wanted.results, record), given)

    sections = [
        Section(
            f"{choice.entry.label}, seed {choice.record.seed}: {choice.board.heading}",
            choice.record,
            [Panels(choice, palette[choice.entry], open_run, pair).draw()],
            note=f"Run {choice.record.run_id}.",
        )
        for choice in choices
    ]
    return Part(TITLE, sections, note)


def _worth_trying(boards: Sequence[Board], wanted: Wanted) -> bool:
    if any((wanted.data, wanted.runs, wanted.pair, wanted.task, wanted.method, wanted.train)):
        return True
    records = (record for board in boards for record in board.records)
    kept = any(choosing.checkpoint(wanted.results, record).is_file() for record in records)
    return kept or bool(cache.contents())


def _pair(asked: Sequence[str], concepts: Sequence[str]) -> list[str]:
    if len(asked) not in (0, 2):
        raise UserError("--pair takes two different concepts, such as --pair bed,person.")
    return [choosing.concept_named(name, concepts) for name in asked]
