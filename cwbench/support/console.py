"""Progress and warnings. They go to stderr, so that stdout holds only results."""

import re
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)
_LOG_SECONDS = 30
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """With terminal codes, and marks that reorder text, spelled out. Lines and tabs stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def say(message: str, style: str | None = None) -> None:
    stderr.print(inert(message), style=style, soft_wrap=True)


def warn(message: str) -> None:
    say(f"Warning: {message}", style="yellow")


def track(items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    """Yield `items` under a bar with the time left; in a log file, a line now and then."""
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        disable=not stderr.is_terminal,
    )
    started = logged = time.monotonic()
    with bar:
        task = bar.add_task(inert(label), total=total)
        for done, item in enumerate(items, 1):
            yield item
            bar.advance(task)
            if bar.disable and (now := time.monotonic()) - logged > _LOG_SECONDS:
                logged = now
                left = (now - started) * ((total or 0) - done) / done
                say(
                    f"{label}: "
                    + (f"{done / total:.0%}, {left:.0f} s left" if total else f"{done:,}")
                )
