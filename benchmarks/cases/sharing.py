"""All post-hoc methods in one command, and a newcomer's plugin on the cache that they leave."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.command import task_flags, timed
from benchmarks.timing import Measurement, Options, Table

POST_HOC = "random,mean-difference,lda,probe,tcav,ibd,best-filter,whiten-rotate"
PLUGIN = """
from cwbench.api import Method, Readout
class Mine(Method):
    name = "mine"
    def fit(self, train):
        return Readout(train.y.T.float() @ (train.x - train.x.mean(0)))
"""


def tables(options: Options) -> Iterator[Table]:
    task = task_flags(options)
    run = ["run", *task]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        together = timed(folder, *run, f"--method={POST_HOC}")
        records = [json.loads(path.read_text()) for path in folder.glob("results/*/*/*.json")]
        (folder / "mine.py").write_text(PLUGIN)
        plugin = timed(folder, *run, "--method=./mine.py:Mine")
    # `random` ran first, so its seconds hold the work that every method needs.
    *others, slowest = sorted(r["seconds"] for r in records if r["method"] != "random")
    rows = {
        "slowest alone": Measurement([together.seconds[0] - sum(others)], 0),
        "all eight": together,
        "new plugin, warm cache": plugin,
    }
    note = f"Slowest alone: the same command, less the other methods' fits. Its own: {slowest} s."
    yield Table(f"Post-hoc methods from a cold cache, {task[0]}", rows, ["slowest alone"], note)
