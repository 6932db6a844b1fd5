"""What the main tables say, in sentences. Every lead and tie is the table's own.

Text that is added to `Markup` is escaped, so names stay text.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from markupsafe import Markup

from cwbench.leaderboard import wording
from cwbench.leaderboard.entries import Entry
from cwbench.leaderboard.overall import mean_places
from cwbench.leaderboard.tables import Cell
from cwbench.report import kinds
from cwbench.report.few_labels import Study
from cwbench.report.overview import Overview
from cwbench.report.views import Sheet

ADVICE = "Which method should I use?"
READING, CONTROL = ("purity_auc",), ("repair",)
_TOPICS = {"repair": "Removing a shortcut"}
_TALLIED = {"tie": "they tie"}
_MOST_NAMED = 6
_WELL_ABOVE_CHANCE = 0.6

Scored = tuple[Entry, Cell]
Harm = Mapping[str, Sequence[str]]
"""By `Entry.key`, the tasks on which a row is harmful."""


@dataclass(frozen=True)
class Answer:
    sheet: Sheet
    metric: str
    topic: str
    verdict: str
    clear: bool
    sentence: Markup


@dataclass(frozen=True)
class Finding:
    question: str
    metrics: Sequence[str]
    """Those that it explains beside the question."""
    answers: list[Answer]
    summary: str = ""


def findings(overall: Overview, studies: Sequence[Study] = ()) -> list[Finding]:
    harm = {row.entry.key: row.harmful_on for row in overall.rows}

    def answers(answer: Callable, metrics: Sequence[str]) -> list[Answer]:
        return [one for m in metrics for sheet in overall.sheets for one in answer(sheet, m, harm)]

    sides = answers(_sides, READING + CONTROL)
    advice = [one for repair in (False, True) for one in _advice(overall, studies, repair)]
    found = [
        Finding(ADVICE, (), advice),
        Finding("Probe afterwards, or build it in?", (), sides, _tally(sides)),
        Finding("What reads best?", READING, answers(_leader, READING)),
        Finding("What repairs best?", CONTROL, answers(_leader, CONTROL)),
    ]
    return [finding for finding in found if finding.answers]


def _advice(overall: Overview, studies: Sequence[Study], repair: bool) -> Iterator[Answer]:
    """For one job, the best mean places that harm nowhere. A repair must also clearly help."""
    columns = [c for c in overall.columns if c.metric in (CONTROL if repair else READING)]
    columns = [column for column in columns if column.counts] or columns
    boards = [column.sheet.board for column in columns]
    if not (rows := mean_places(boards, [sheet.board for sheet in overall.sheets])):
        return
    topic = "To repair a shortcut" if repair else "To read a concept"
    sheet, metric = columns[0].sheet, columns[0].metric
    advised: dict[str, Markup] = {}
    best = inf
    for row in rows:
        if row.mean_place > best:
            break
        scored = [
            pair
            for c in columns
            for pair in c.sheet.table.cells(metric)
            if pair[0].key == row.entry.key
        ]
        if row.harmful or (repair and not all(_helps(entry) for entry, _ in scored)):
            continue
        values = ", ".join(
            f"{cell.estimate.value:.3f} on {board.example.task}"
            + (f" (plain network {entry.plain.mean:.3f})" if entry.plain else "")
            for board, (entry, cell) in zip(boards, scored, strict=True)
        )
        sentence = _name(row.entry) + f" has {metric} {values}."
        sentence += _one_seed(*(cell for _, cell in scored))
        sentence += _harm_with_few(row.entry, studies) * repair
        advised[row.entry.label], best = sentence, row.mean_place
    none = Markup("No method clearly beats doing nothing." if repair else "Each does harm.")
    sentence = Markup(" ").join(advised.values()) or none
    yield Answer(sheet, metric, topic, " or ".join(advised) or "none", False, sentence)


def _harm_with_few(advised: Entry, studies: Sequence[Study]) -> str:
    """The advice is for a reader who has all the labels, and must not mislead one who has few."""
    cases = " and ".join(
        f"with {study.labels(tick)} labels on {study.task}"
        for study in studies
        for _, tick, entry in study.points()
        if entry.key == advised.key and entry.harmful
    )
    return cases and f" But it is harmful {cases}."


def _helps(entry: Entry) -> bool:
    return entry.gain is not None and entry.gain.verdict == "ahead"


def _leader(sheet: Sheet, metric: str, harm: Harm) -> Iterator[Answer]:
    """The rows that the table marks as the best.

    A far lower row may be too noisy to be clearly behind. To call that a tie would mislead.
    """
    if len(scored := _ranked(sheet, metric)) < 2:
        return
    (first, top), *rest = scored
    level = [entry for entry, cell in rest if cell.best]
    beaten = sum(first.label in cell.behind for _, cell in rest)
    unplaced = len(rest) - len(level) - beaten > 0
    sentence = _scored(first, top, harm)
    if not top.best:
        verdict, sentence = "no interval", sentence + " has the best value."
    elif level:
        verdict, sentence = (
            f"tie of {len(level) + 1}",
            sentence + " ties with " + _listed(level, harm),
        )
    else:
        verdict = "ahead of the next" if unplaced else "clear lead"
        sentence += ", then " + _scored(*rest[0], harm) + "."
    if top.best and unplaced:
        sentence += f" It is clearly ahead of {beaten} of the {len(rest)} other ranked rows."
    sentence += _context(sheet, metric) + _one_seed(top, rest[0][1])
    task = sheet.example.task
    topic = f"{_TOPICS[metric]}, on {task}" if metric in _TOPICS else task
    yield Answer(sheet, metric, topic, verdict, top.best and not level, sentence)


def _sides(sheet: Sheet, metric: str, harm: Harm) -> Iterator[Answer]:
    """The best method that trains the network, against the best that does not."""
    best: dict[bool, Scored] = {}
    for entry, cell in _ranked(sheet, metric):
        best.setdefault(kinds.side(entry) in kinds.BUILT_IN, (entry, cell))
    if len(best) < 2:
        return
    (first, top), (_, below) = best.values()
    clear, known = first.label in below.behind, None not in (top.estimate.low, below.estimate.low)
    verdict = f"{kinds.side(first)} leads" if clear else "tie" if known else "no interval"
    both = best[False], best[True]
    parts: list[str] = [_scored(entry, cell, harm, f"{kinds.side(entry)} ") for entry, cell in both]
    sentence = Markup(" · ").join(parts + ["one seed only"] * bool(_one_seed(top, below)))
    topic = f"{_TOPICS.get(metric, 'Reading')}, on {sheet.example.task}"
    yield Answer(sheet, metric, topic, verdict, clear, sentence)


def _tally(answers: Sequence[Answer]) -> str:
    counts = Counter(answer.verdict for answer in answers)
    verdicts = ", ".join(f"{_TALLIED.get(v, v)} in {n}" for v, n in counts.most_common())
    return f"The best of each kind, compared: {verdicts}."


def _ranked(sheet: Sheet, metric: str) -> list[Scored]:
    return [(entry, cell) for entry, cell in sheet.table.cells(metric) if cell.rank]


def _context(sheet: Sheet, metric: str) -> str:
    """What the leading value cannot be read without."""
    if metric == "repair":
        harmful = ", ".join(row.entry.label for row in sheet.table.rows if row.harmful)
        plain, ceiling = sheet.table.plain, kinds.ceiling(sheet.board)
        return "".join(
            [
                "" if plain is None else f" The plain network has {plain:.3f}.",
                "" if ceiling is None else f" The ceiling is {ceiling:.3f}.",
                harmful and f" Harmful: {harmful}.",
            ]
        )
    for entry, cell in sheet.table.cells(metric):
        if entry.label == "class-only" and (cell.estimate.low or 0) > _WELL_ABOVE_CHANCE:
            return f" Knowing only the class gives {cell.estimate.value:.3f}."
    return ""


def _one_seed(*cells: Cell) -> str:
    return " One seed only." * any(cell.one_run for cell in cells)


def _scored(entry: Entry, cell: Cell, harm: Harm, before: str = "") -> Markup:
    value = wording.numbers(cell.estimate)[0]
    return Markup("<span>{}{} {}</span>").format(before, _name(entry, harm[entry.key]), value)


def _name(entry: Entry, harmful_on: Sequence[str] = ()) -> Markup:
    pairs = " (needs pairs)" * kinds.kind(entry).endswith("pairs")
    harm = f" (harmful on {', '.join(harmful_on)})" * bool(harmful_on)
    return Markup("<b>{}</b>{}{}").format(entry.label, pairs, harm)


def _listed(entries: Sequence[Entry], harm: Harm) -> Markup:
    names: list[str] = [_name(entry, harm[entry.key]) for entry in entries]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more"]
    return Markup(" and ").join(filter(None, [Markup(", ").join(names[:-1]), names[-1]])) + "."
