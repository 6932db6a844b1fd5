"""The text of cells and legends, common to the formats that people read."""

from cwbench.leaderboard.tables import Cell, Row, Table
from cwbench.records.statistics import Estimate

ARROWS = {"higher": "↑", "lower": "↓", "neither": ""}


def number(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 1000 else f"{value:.2e}"


def value(cell: Cell) -> str:
    return number(cell.estimate.value) + ("*" if cell.best else "=" if cell.shared else "")


def span(estimate: Estimate) -> str:
    """The interval without leading zeros, such as ".921–.958"; empty if there is none."""
    if estimate.low is None or estimate.high is None:
        return ""
    low, high = (number(end).removeprefix("0") for end in (estimate.low, estimate.high))
    return f"{low} to {high}" if estimate.low < 0 else f"{low}–{high}"


def rank(row: Row, table: Table) -> str:
    if row.rank is None:
        return ""
    return f"{row.rank}{'=' * any(r is not row and r.rank == row.rank for r in table.rows)}"


def seeds(row: Row) -> str:
    """The number of seeds, or its range if the cells differ."""
    counts = [cell.seeds for cell in row.cells if cell] or [len(row.entry.seeds)]
    return str(counts[0]) if min(counts) == max(counts) else f"{min(counts)}–{max(counts)}"


def legend(table: Table) -> list[str]:
    """Sentences that explain what the table shows."""
    cells = [cell for row in table.rows for cell in row.cells if cell]
    intervals = any(cell.estimate.low is not None for cell in cells)
    sentences = {
        "Intervals: 95%, over photographs and seeds.": intervals and table.protocol.bootstrap,
        "Intervals: one standard deviation over five parts of the test set.": (
            intervals and not table.protocol.bootstrap
        ),
        "A single seed leaves out the noise of training.": any(c.seeds == 1 for c in cells),
        "Rank: one more than the number of rows ahead.": any(row.rank for row in table.rows),
        "Marked *: best, or tied with the best.": any(cell.best for cell in cells),
        "Marked =: tied with another row.": (
            any(cell.shared and not cell.best for cell in cells)
            or any(rank(row, table).endswith("=") for row in table.rows)
        ),
        "An oracle chose on the test set.": any(row.entry.newest.oracle for row in table.rows),
    }
    return [sentence for sentence, applies in sentences.items() if applies]
