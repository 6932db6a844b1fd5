"""What the main tables say, in sentences. Every lead and tie is the table's own.

Text that is added to `Markup` is escaped, so names stay text.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from cwbench.leaderboard import wording
from cwbench.leaderboard.grouping import Entry
from cwbench.leaderboard.tables import Cell
from cwbench.report import kinds
from cwbench.report.views import Sheet

READING, CONTROL = ("purity_auc",), ("cause", "repair")
_TOPICS = {"cause": "Carrying a concept's effect", "repair": "Removing a shortcut"}
_TALLIED = {"tie": "they tie"}
_MOST_NAMED = 6
_WELL_ABOVE_CHANCE = 0.6

Scored = tuple[Entry, Cell]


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


def findings(sheets: Sequence[Sheet]) -> list[Finding]:
    def answers(answer: Callable, metrics: Sequence[str]) -> list[Answer]:
        return [one for metric in metrics for sheet in sheets for one in answer(sheet, metric)]

    sides = answers(_sides, READING + CONTROL)
    found = [
        Finding("Probe afterwards, or build it in?", (), sides, _tally(sides)),
        Finding("What reads best?", READING, answers(_leader, READING)),
        Finding("What controls best?", CONTROL, answers(_leader, CONTROL)),
    ]
    return [finding for finding in found if finding.answers]


def _leader(sheet: Sheet, metric: str) -> Iterator[Answer]:
    """The rows that the table marks as the best.

    A far lower row may be too noisy to be clearly behind. To call that a tie would mislead.
    """
    if len(scored := _ranked(sheet, metric)) < 2:
        return
    (first, top), *rest = scored
    level = [entry for entry, cell in rest if cell.best]
    unplaced = sum(first.label not in cell.behind and not cell.best for _, cell in rest)
    sentence = _scored(first, top)
    if not top.best:
        verdict, sentence = "no interval", sentence + " has the best value."
    elif level:
        verdict, sentence = f"tie of {len(level) + 1}", sentence + " ties with " + _listed(level)
    else:
        verdict = "ahead of the next" if unplaced else "clear lead"
        sentence += ", then " + _scored(*rest[0]) + "."
    if top.best and unplaced:
        rows = "1 lower row is" if unplaced == 1 else f"{unplaced} lower rows are"
        sentence += f" {rows} too noisy to rule out."
    sentence += _context(sheet, metric, first) + _one_seed(top, rest[0][1])
    task = sheet.example.task
    topic = f"{_TOPICS[metric]}, on {task}" if metric in _TOPICS else task
    yield Answer(sheet, metric, topic, verdict, top.best and not level, sentence)


def _sides(sheet: Sheet, metric: str) -> Iterator[Answer]:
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
    parts: list[str] = [_scored(entry, cell, f"{kinds.side(entry)} ") for entry, cell in both]
    repairs = [f"{found.mean:.3f}" for entry, _ in both if (found := entry.sample("repair"))]
    if metric == "cause" and len(repairs) == 2:
        parts.append(Markup("<span>their repair: {} and {}</span>").format(*repairs))
    sentence = Markup(" · ").join(parts + ["one seed only"] * bool(_one_seed(top, below)))
    topic = f"{_TOPICS.get(metric, 'Reading')}, on {sheet.example.task}"
    yield Answer(sheet, metric, topic, verdict, clear, sentence)


def _tally(answers: Sequence[Answer]) -> str:
    counts = Counter(answer.verdict for answer in answers)
    verdicts = ", ".join(f"{_TALLIED.get(v, v)} in {n}" for v, n in counts.most_common())
    return f"The best of each kind, compared: {verdicts}."


def _ranked(sheet: Sheet, metric: str) -> list[Scored]:
    return [(entry, cell) for entry, cell in sheet.table.cells(metric) if cell.rank]


def _context(sheet: Sheet, metric: str, leader: Entry) -> str:
    """What the leading value cannot be read without."""
    plain, ceiling = (kinds.reference(sheet.board, key) for key in ("untouched", "ceiling"))
    if metric == "repair" and plain is not None and ceiling is not None:
        return f" The frozen network starts from {plain:.3f}, and the ceiling is {ceiling:.3f}."
    before, after = leader.detail("repair", "untouched"), leader.sample("repair")
    if metric == "cause" and before and after:
        return (
            f" Read it beside repair: removing the shortcuts takes the worst group of "
            f"{leader.label} from {before.mean:.3f} to {after.mean:.3f}."
        )
    for entry, cell in sheet.table.cells(metric) if metric in READING else ():
        if entry.label == "class-only" and (cell.estimate.low or 0) > _WELL_ABOVE_CHANCE:
            return f" Knowing only the class gives {cell.estimate.value:.3f}."
    return ""


def _one_seed(*cells: Cell) -> str:
    return " One seed only." * any(cell.seeds == 1 for cell in cells)


def _scored(entry: Entry, cell: Cell, before: str = "") -> Markup:
    value = wording.numbers(cell.estimate)[0]
    return Markup("<span>{}{} {}</span>").format(before, _name(entry), value)


def _name(entry: Entry) -> Markup:
    pairs = " (needs pairs)" * kinds.kind(entry).endswith("pairs")
    return Markup("<b>{}</b>{}").format(entry.label, pairs)


def _listed(entries: Sequence[Entry]) -> Markup:
    names: list[str] = list(map(_name, entries))
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more"]
    return Markup(" and ").join(filter(None, [Markup(", ").join(names[:-1]), names[-1]])) + "."
