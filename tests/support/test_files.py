import errno
import os
import subprocess
import sys

import pytest

from cwbench.support import console, files
from cwbench.support.errors import UserError

KILLED = """
import os, pathlib, sys
from cwbench.support.files import atomic
with atomic(pathlib.Path(sys.argv[1])) as scratch:
    scratch.write_text("half")
    os._exit(9)
"""


def write(path):
    with files.atomic(path) as scratch:
        scratch.write_text("whole")


def test_the_next_write_removes_what_a_killed_one_left_but_no_live_one(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path / "dead"])
    (dead,) = tmp_path.iterdir()
    (tmp_path / ".mine.partial").touch()
    with files.atomic(tmp_path / "live") as scratch:
        scratch.write_text("whole")
        write(tmp_path / "other")
        assert scratch.exists() and not dead.exists()
    assert {path.name for path in tmp_path.iterdir()} == {"live", "other", ".mine.partial"}


def test_the_content_is_synced_before_it_gets_its_name(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), path.exists())))
    write(path)
    status, named = synced[0]
    assert (status.st_ino, status.st_size, named) == (path.stat().st_ino, 5, False)


def test_a_full_disk_gets_one_line_and_keeps_the_old_file(tmp_path):
    write(tmp_path / "file")
    line = r"^Cannot write in .*: No space\. Free some space, or use another folder\.$"
    with pytest.raises(UserError, match=line), files.atomic(tmp_path / "file"):
        raise OSError(errno.ENOSPC, "No space")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]


def test_another_files_error_is_not_blamed_on_the_folder(tmp_path):
    with pytest.raises(PermissionError), files.atomic(tmp_path / "file"):
        raise PermissionError(errno.EACCES, "Denied", "/elsewhere/image.png")


def test_users_text_cannot_steer_the_terminal(capsys):
    console.warn("[red]a\x1b[2J\rb\x9b\u202e\udcff é\nnext")
    assert capsys.readouterr().err == "Warning: [red]a\\x1b[2J\\rb\\x9b\\u202e\\udcff é\nnext\n"
