"""The commands that must answer at once."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.command import timed
from benchmarks.timing import Options, Table, measure

COMMANDS = ("--help", "leaderboard --layer 16 --protocol fair", "leaderboard")


def tables(options: Options) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        works = {line: partial(timed, Path(folder), *line.split()) for line in COMMANDS}
        rows = measure(works, options, rounds=7)
    yield Table("Start to finish, on the published records", rows, ["--help"])
