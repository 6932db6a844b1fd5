"""Every request goes to a server that the test runs on the loopback interface."""

import hashlib
import http.server
import io
import tarfile
import threading
import zipfile
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from cwbench.api import Download, MissingData, Task, UserError
from cwbench.cli.data import app
from cwbench.data import downloads
from cwbench.plugins.registry import Registry
from cwbench_tasks.places_coco import PlacesCoco


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    state = SimpleNamespace(files={}, requests=[], withheld=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            if (body := state.files.get(self.path)) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[: len(body) - state.withheld])

        def log_message(self, *_):
            pass

    def publish(name, body, into="", checksum=True):
        state.files[f"/{name}"] = body
        known_hash = f"md5:{hashlib.md5(body).hexdigest()}" if checksum else None
        return Download(f"{state.url}/{name}", len(body), "Research only.", into, known_hash)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        state.url, state.publish = f"http://127.0.0.1:{running.server_port}", publish
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield state
        running.shutdown()


def tarred(contents):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, text in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def zipped(contents):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in contents.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def visible(root):
    paths = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if ".downloads" not in path.parts)


@pytest.fixture
def task(server, monkeypatch):
    small = [server.publish("val.tar.gz", tarred({"val/a.txt": "a"}), "scenes")]
    full = [*small, server.publish("train.zip", zipped({"train/b.txt": "b"}), "scenes", False)]
    tiers = {"small": small, "full": full}

    class Toy(Task):
        name = "toy"
        downloads = tiers

        def load(self, root):
            if not (root / "scenes/val").exists():
                raise MissingData("scenes", root, "scenes/val/")
            return visible(root)

    monkeypatch.setattr(Registry, "load", lambda _, name: Toy)
    return Toy()


def test_a_file_is_fetched_once_and_again_if_it_rots(server, tmp_path):
    weights = server.publish("net.pth.tar", b"weights")
    for _ in range(2):
        path = downloads.fetch(weights.url, weights.known_hash, tmp_path)
    assert (path, len(server.requests)) == (tmp_path / "net.pth.tar", 1)
    path.write_bytes(b"rot")
    assert downloads.fetch(weights.url, weights.known_hash, tmp_path).read_bytes() == b"weights"


def test_a_failed_download_names_its_cause_and_leaves_nothing(server, tmp_path):
    url = server.publish("a.bin", b"x" * 100).url
    with pytest.raises(UserError, match="HTTP 404"):
        downloads.fetch(f"{server.url}/gone.bin", None, tmp_path)
    with pytest.raises(UserError, match="checksum"):
        downloads.fetch(url, "md5:" + "0" * 32, tmp_path)
    server.withheld = 10
    with pytest.raises(UserError, match="Cannot download"):
        downloads.fetch(url, None, tmp_path)
    assert not list(tmp_path.iterdir())


def test_without_a_terminal_the_command_is_named(task, server, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    with pytest.raises(UserError, match=rf"(?s)scenes/val/.*data get toy --yes --data {tmp_path}"):
        downloads.load_splits(task, tmp_path)
    assert not server.requests


def test_the_newcomers_message_names_the_small_tier(tmp_path, monkeypatch):
    monkeypatch.setenv("CWBENCH_DATA", str(tmp_path))
    monkeypatch.setattr(downloads, "on_terminal", lambda: False)
    with pytest.raises(UserError, match=r"1\.7 GB.*cwbench data get places-coco --yes$"):
        downloads.load_splits(PlacesCoco(), None)


@pytest.mark.parametrize("answer", ["y\n", "n\n", "\n", ""])
def test_on_a_terminal_size_and_terms_come_before_the_question(
    task, server, tmp_path, monkeypatch, capsys, answer
):
    monkeypatch.setattr(downloads, "on_terminal", lambda: True)
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    if answer == "y\n":
        assert downloads.load_splits(task, tmp_path) == ["scenes/val/a.txt"]
    else:
        with pytest.raises(UserError, match="Nothing was fetched"):
            downloads.load_splits(task, tmp_path)
        assert not server.requests
    out, err = capsys.readouterr()
    assert err.index("bytes to fetch") < err.index("Research only.") < err.index("fetch it?")
    assert not out


def test_get_needs_consent_and_fetches_only_what_is_missing(task, server, tmp_path):
    def get(*options):
        return CliRunner().invoke(app, ["get", "toy", "--data", str(tmp_path), *options])

    assert "--yes" in str(get().exception)
    assert "Did you mean full?" in str(get("--tier", "ful").exception)
    assert not server.requests
    assert [get("--yes").exit_code, get("--yes", "--tier", "full").exit_code] == [0, 0]
    assert get("--tier", "full").exit_code == 0
    assert server.requests == ["/val.tar.gz", "/train.zip"]
    assert visible(tmp_path) == ["scenes/train/b.txt", "scenes/val/a.txt"]
    assert not [*tmp_path.rglob("*.zip"), *tmp_path.rglob("*.gz")]

    (tmp_path / "scenes/val").rename(tmp_path / "moved")
    get("--yes", "--tier", "full")
    assert server.requests[2:] == ["/val.tar.gz"]


def test_a_tar_of_many_files_is_unpacked_to_the_last(server, tmp_path):
    contents = {f"val/{i:03}.txt": hashlib.sha256(bytes(i)).hexdigest() * 9 for i in range(500)}
    downloads.install([server.publish("a.tar.gz", tarred(contents))], tmp_path)
    assert {name: (tmp_path / name).read_text() for name in visible(tmp_path)} == contents


def test_the_users_own_files_are_kept(server, tmp_path):
    (tmp_path / "val").mkdir()
    (tmp_path / "val/a.txt").write_text("mine")
    archive = server.publish("a.zip", zipped({"val/a.txt": "theirs", "val/b.txt": "b"}))
    downloads.install([archive, server.publish("labels.csv", b"a,b")], tmp_path)
    assert visible(tmp_path) == ["labels.csv", "val/a.txt", "val/b.txt"]
    assert (tmp_path / "val/a.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("up.tar.gz", tarred({"val/a.txt": "a", "../../../outside.txt": "x"})),
        ("cut.tar.gz", tarred({"val/a.txt": "a", "val/b.txt": str(list(range(9999)))})[:-999]),
        ("page.zip", b"<html>"),
    ],
    ids=["leaves-its-folder", "truncated", "not-an-archive"],
)
def test_a_bad_archive_puts_nothing_in_place(server, tmp_path, name, body):
    download = server.publish(name, body)
    with pytest.raises(UserError, match="damaged or unsafe"):
        downloads.install([download], tmp_path / "data")
    assert not visible(tmp_path)
    assert downloads.pending([download], tmp_path / "data") == [download]


def test_an_interrupted_unpacking_resumes_without_fetching_again(server, tmp_path, monkeypatch):
    download = server.publish("a.zip", zipped({"val/a.txt": "a", "val/b.txt": "b"}))
    extract = zipfile.ZipFile.extract

    def interrupted(*arguments):
        extract(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(zipfile.ZipFile, "extract", interrupted)
        downloads.install([download], tmp_path)
    assert not visible(tmp_path)
    downloads.install([download], tmp_path)
    assert (visible(tmp_path), len(server.requests)) == (["val/a.txt", "val/b.txt"], 1)


def test_too_little_room_is_found_before_fetching(server, tmp_path):
    with pytest.raises(UserError, match="free, and this needs"):
        downloads.install([Download(f"{server.url}/a.zip", 10**18, "")], tmp_path)
    assert not server.requests
