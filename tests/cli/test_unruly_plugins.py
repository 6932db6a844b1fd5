import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cwbench.support.exits import exits_as_errors

PLUGINS = """
import atexit, ctypes, os, subprocess, sys, torch
from cwbench.api import ConceptModel, IntrinsicMethod, Method, Readout

print("at import")
atexit.register(print, "at exit")

class Loud(Method):
    name = "loud"
    def fit(self, train):
        print("print")
        sys.__stdout__.write("the original stream")
        os.write(1, b"descriptor")
        subprocess.run([sys.executable, "-S", "-c", "print('child')"])
        if sys.platform != "win32":
            ctypes.CDLL(None).puts(b"C")
        return Readout(torch.eye(len(train.concepts), train.x.shape[1]))

class Exits(Method):
    name = "exits"
    def fit(self, train):
        os.chdir("..")
        torch.set_default_dtype(torch.float64)
        os._exit(0)

class Diverges(IntrinsicMethod):
    name = "diverges"
    def build(self, net, layer, layout):
        return ConceptModel(net, layer, lambda maps: maps[:, : len(layout.concepts)].mean((2, 3)))
    def adapt(self, net, layer, data, trainer):
        trainer.train(net, lambda step: next(net.parameters()).sum() * torch.nan)

class Unbuilt(Diverges):
    name = "unbuilt"
    def build(self, net, layer, layout):
        exit()
    def adapt(self, net, layer, data, trainer):
        return self.build(net, layer, data.layout)
"""


def test_each_is_named_the_others_finish_and_the_json_is_clean(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    methods = ",".join(f"./mine.py:{name}" for name in ("Exits", "Diverges", "Unbuilt", "Loud"))
    command = ["run", "--task=shapes", f"--method={methods}", "--json"]
    command += [f"--set={key}={value}" for key, value in tiny.items()]
    done = subprocess.run(
        [sys.executable, "-m", "cwbench", *command], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert json.loads(done.stdout)["method"] == "loud"
    assert list(tmp_path.glob("results/shapes/loud/*.json"))
    for said in (
        "Error: exits: ",
        "Error: diverges: ",
        "Error: unbuilt: ",
        "descriptor",
        "at exit",
    ):
        assert said in done.stderr


def test_a_task_that_exits_does_not_pass_for_success(cli, tmp_path):
    (tmp_path / "task.py").write_text(
        "from cwbench.api import Task\n"
        "class Mine(Task):\n    name = 'mine'\n    def load(self, root): raise SystemExit(0)"
    )
    for command in ("run --method lda --task ./task.py:Mine", "data check ./task.py:Mine"):
        done = cli(command)
        assert done.code == 2
        assert "task.py:4 tried to end the program" in done.err


def test_a_signal_still_ends_the_program():
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with pytest.raises(SystemExit, match="143"), exits_as_errors():
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("result", ["Readout(train.x[:5])", "train.z"])
def test_check_closes_its_files_before_it_removes_them(result, cli, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from cwbench.api import Method, Readout\n"
        f"class Mine(Method):\n    name = 'mine'\n    def fit(self, train): return {result}"
    )
    rmtree, still_open = shutil.rmtree, []

    def remove(folder, **options):
        held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        held += Path("/proc/self/maps").read_text().splitlines()
        still_open.append([name for name in held if str(folder) in name])
        rmtree(folder, **options)

    monkeypatch.setattr(shutil, "rmtree", remove)
    cli("check ./mine.py:Mine")
    assert still_open
    assert not any(still_open)
