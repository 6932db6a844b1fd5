import sys
from types import SimpleNamespace

import pytest

from cwbench.cli import main


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path, tiny):
    """The command line, in an empty folder. `run` is on a tiny `shapes` unless a task is named."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def call(line):
        words = line.split()
        if words[0] == "run" and "--task" not in words:
            words[1:1] = ["--task=shapes", *(f"--set={key}={value}" for key, value in tiny.items())]
        monkeypatch.setattr(sys, "argv", ["cwbench", *words])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=exit.value.code, out=out, err=err)

    return call
