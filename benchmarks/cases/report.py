"""The report against the leaderboard of the same records, and how both grow with the records."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.command import timed
from benchmarks.timing import Options, Table, measure
from cwbench.leaderboard.sources import published_records
from cwbench.records import write_record
from cwbench.support.files import digest

COPIES = (1, 3)
COMMANDS = ("leaderboard", "report --no-images --out site")


def tables(options: Options) -> Iterator[Table]:
    records, works = published_records(), {}
    with tempfile.TemporaryDirectory() as name:
        for copies in COPIES:
            folder = Path(name, str(copies))
            for copy in range(copies):
                for record in records:
                    own = {"task": record.task + "+" * copy, "run_id": digest(record.run_id, copy)}
                    write_record(record.model_copy(update=own), folder / "results")
            for line in COMMANDS:
                words = line.split()
                works[f"{words[0]}, {copies * len(records)}"] = partial(timed, folder, *words)
        rows = measure(works, options, rounds=3)
    note = "The larger set holds each published record three times, under other tasks' names."
    yield Table("Start to finish, by the number of records", rows, list(rows)[:2], note)
