"""Interleaved timing, peak memory, and the table that shows them."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from math import comb
from statistics import median

import torch

Work = Callable[[], object]


@dataclass(frozen=True)
class Options:
    """The command line's settings."""

    device: str = "cpu"
    batch: int | None = None
    rounds: int | None = None
    channels_last: bool = False
    autocast: bool = False
    compile: bool = False
    cpu_time: bool = False
    data: str | None = None


@dataclass(frozen=True)
class Measurement:
    """The seconds of each round, and the most bytes that torch held beyond those at the start."""

    seconds: list[float]
    peak_bytes: int

    def plus(self, occasional: "Measurement", share: float) -> "Measurement":
        """This work with a share of other work that was timed in the same rounds."""
        rounds = zip(self.seconds, occasional.seconds, strict=True)
        peak = max(self.peak_bytes, occasional.peak_bytes)
        return Measurement([seconds + share * more for seconds, more in rounds], peak)

    def over(self, baseline: "Measurement") -> str:
        """The median of the rounds' ratios, and its 95% interval if there are enough rounds."""
        if len(self.seconds) != len(baseline.seconds):
            return f"{median(self.seconds) / median(baseline.seconds):.3f}"
        ratios = sorted(a / b for a, b in zip(self.seconds, baseline.seconds, strict=True))
        n = len(ratios)
        # The sign test: how many ratios may lie beyond each end.
        beyond = sum(40 * tail <= 2**n for tail in accumulate(comb(n, k) for k in range(n))) - 1
        if beyond < 0 or self is baseline:
            return f"{median(ratios):.3f}"
        return f"{median(ratios):.3f} ({ratios[beyond]:.3f} to {ratios[-1 - beyond]:.3f})"


@dataclass(frozen=True)
class Table:
    """Rows of measurements, with the ratio of each to every baseline row."""

    title: str
    rows: Mapping[str, Measurement]
    baselines: list[str]
    note: str = ""

    def __str__(self) -> str:
        ratios = [f"Time / {name}" for name in self.baselines]
        header = ["", "Median ms", "Range ms", *ratios, "Peak MB"]
        lines = [header, ["---"] * len(header), *map(self._cells, self.rows)]
        body = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        return f"### {self.title}\n\n{body}\n\n{self.note}".rstrip()

    def _cells(self, name: str) -> list[str]:
        seconds, peak = self.rows[name].seconds, self.rows[name].peak_bytes
        return [
            name,
            f"{median(seconds) * 1e3:.1f}",
            f"{min(seconds) * 1e3:.1f} to {max(seconds) * 1e3:.1f}",
            *(self.rows[name].over(self.rows[baseline]) for baseline in self.baselines),
            f"{peak / 1e6:.0f}" if peak else "-",
        ]


def measure(works: Mapping[str, Work], options: Options, rounds: int) -> dict[str, Measurement]:
    """Time each work once a round, so that a slow spell of the machine falls on all alike.

    A first, untimed run of each warms it up and finds its peak memory. A GPU's rounds are short,
    so it gets ten times as many.
    """
    peaks = {name: peak_bytes(work, options.device) for name, work in works.items()}
    names = list(works)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(options.rounds or rounds * (10 if options.device == "cuda" else 1)):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            start = _now(options)
            works[name]()
            seconds[name].append(_now(options) - start)
    return {name: Measurement(seconds[name], peaks[name]) for name in names}


def peak_bytes(work: Work, device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate((e.nbytes() for e in events if e.name() == "[memory]"), initial=0))


def _now(options: Options) -> float:
    if options.device == "cuda":
        torch.cuda.synchronize()
    return time.process_time() if options.cpu_time else time.perf_counter()
