"""What the runs show of how a method works, where that bears on a comparison."""

from statistics import median

from cwbench.leaderboard.grouping import Board, Entry

BUILT_IN = ("trained", "intrinsic")


def side(entry: Entry) -> str:
    """Frozen or trained. Release 1 did not observe that, and gives post-hoc or intrinsic."""
    return facts.network if (facts := entry.facts) else entry.newest.family


def kind(entry: Entry) -> str:
    """Its side, and what it learnt from unless that was labels."""
    supervision = facts.supervision if (facts := entry.facts) else "labels"
    return side(entry) + {"pairs": ", pairs", "none": ", no labels", "labels": ""}[supervision]


def lacks_edit(entry: Entry) -> bool:
    return bool((facts := entry.facts) and not facts.axes_per_concept)


def reference(board: Board, key: str) -> float | None:
    """`repair`'s "ceiling", or the "untouched" worst group of the network that is left frozen."""
    entries = [e for e in board.entries if key == "ceiling" or side(e) == "frozen"]
    samples = [sample for entry in entries if (sample := entry.detail("repair", key))]
    most = max((len(sample.seeds) for sample in samples), default=0)
    return median(s.mean for s in samples if len(s.seeds) == most) if samples else None
