"""Every request goes to a server that the test runs on the loopback interface."""

import gzip
import hashlib
import http.server
import io
import random
import socket
import tarfile
import threading
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from cwbench.api import Download, MissingData, Task, UserError
from cwbench.cli.data import app
from cwbench.data import downloads, fetching, installing
from cwbench.plugins.registry import Registry
from cwbench_tasks.places_coco import PlacesCoco


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(fetching, "_PAUSES_SECONDS", (0, 0, 0))
    monkeypatch.setattr(fetching, "_CHUNK_BYTES", 100)
    state = SimpleNamespace(files={}, requests=[], sent=0, most=None, ranges=True, statuses=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            if state.statuses and (status := state.statuses.pop(0)) != 200:
                return self.send_error(status)
            if (body := state.files.get(self.path)) is None:
                return self.send_error(404)
            asked = state.ranges and self.headers["Range"]
            start = int(asked.removeprefix("bytes=").rstrip("-")) if asked else 0
            if start >= len(body):
                return self.send_error(416)
            self.send_response(206 if asked else 200)
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
            self.send_header("Content-Length", len(body) - start)
            self.send_header("ETag", f'"{hashlib.md5(body).hexdigest()}"')
            self.end_headers()
            state.sent += len(body[start:][: state.most])
            self.wfile.write(body[start:][: state.most])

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
        path = fetching.fetch(weights.url, weights.known_hash, tmp_path)
    assert (path, len(server.requests)) == (tmp_path / "net.pth.tar", 1)
    path.write_bytes(b"rot")
    assert fetching.fetch(weights.url, weights.known_hash, tmp_path).read_bytes() == b"weights"


def test_a_failed_download_names_its_cause_and_leaves_nothing(server, tmp_path):
    url = server.publish("a.bin", b"x" * 100).url
    with pytest.raises(UserError, match="HTTP 404"):
        fetching.fetch(f"{server.url}/gone.bin", None, tmp_path)
    with pytest.raises(UserError, match="checksum"):
        fetching.fetch(url, "md5:" + "0" * 32, tmp_path)
    assert len(server.requests) == 2
    with socket.socket() as silent:  # Ours, and not listening.
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"no connection.*save it yourself as .*a\.bin"):
            fetching.fetch(f"http://127.0.0.1:{silent.getsockname()[1]}/a.bin", None, tmp_path)
    assert not [path for path in tmp_path.iterdir() if path.suffix != ".lock"]


BODY = random.Random(0).randbytes(2000)


def test_a_download_that_keeps_breaking_off_gets_each_byte_once(server, tmp_path):
    server.most, server.statuses = 200, [503, 200, 429]
    assert fetching.fetch(server.publish("a", BODY).url, None, tmp_path).read_bytes() == BODY
    assert server.sent == len(BODY)


@pytest.mark.parametrize(
    ("ranges", "body", "sent"),
    [(True, BODY, 1500), (False, BODY, 2000), (True, BODY[::-1], None), (True, BODY[:99], 99)],
    ids=["resumed", "no-ranges", "changed", "shrunk"],
)
def test_a_later_run_continues_only_the_same_file(server, tmp_path, ranges, body, sent):
    url = server.publish("a", BODY).url
    server.most, server.statuses = 500, [200, 503, 503, 503]
    with pytest.raises(UserError, match="HTTP 503; the first 500 bytes are kept"):
        fetching.fetch(url, None, tmp_path)
    server.publish("a", body)
    server.most, server.sent, server.ranges = None, 0, ranges
    assert fetching.fetch(url, None, tmp_path).read_bytes() == body
    assert sent in (None, server.sent)


def test_retrying_ends_when_it_gets_no_further(server, tmp_path):
    server.most, server.ranges = 500, False
    with pytest.raises(UserError, match="broke off"):
        fetching.fetch(server.publish("a", BODY).url, None, tmp_path)
    assert len(server.requests) == 4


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
    installing.install([server.publish("a.tar.gz", tarred(contents))], tmp_path)
    assert {name: (tmp_path / name).read_text() for name in visible(tmp_path)} == contents


def test_the_users_own_files_are_kept(server, tmp_path):
    (tmp_path / "val").mkdir()
    (tmp_path / "val/a.txt").write_text("mine")
    archive = server.publish("a.zip", zipped({"val/a.txt": "theirs", "val/b.txt": "b"}))
    installing.install([archive, server.publish("labels.csv", b"a,b")], tmp_path)
    assert visible(tmp_path) == ["labels.csv", "val/a.txt", "val/b.txt"]
    assert (tmp_path / "val/a.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("up.tar.gz", tarred({"val/a.txt": "a", "../../../outside.txt": "x"})),
        ("cut.tar.gz", tarred({"val/a.txt": "a", "val/b.txt": str(list(range(9999)))})[:-999]),
        ("page.zip", b"<html>"),
        ("cut.zip", zipped({"val/a.txt": "a"})[:-30]),
        (
            "rot.tar.gz",
            gzip.compress(gzip.decompress(tarred({"a": "sound"})), 0).replace(b"sound", b"wrong"),
        ),
    ],
    ids=["leaves-its-folder", "truncated", "not-an-archive", "partial-zip", "wrong-crc"],
)
def test_a_bad_archive_puts_nothing_in_place(server, tmp_path, name, body):
    download = server.publish(name, body)
    with pytest.raises(
        UserError, match=r"discarded. It is (cut short, damaged or unsafe|not a zip)"
    ):
        installing.install([download], tmp_path / "data")
    assert not visible(tmp_path)
    assert installing.pending([download], tmp_path / "data") == [download]


def test_an_interrupted_unpacking_resumes_without_fetching_again(server, tmp_path, monkeypatch):
    download = server.publish("a.zip", zipped({"val/a.txt": "a", "val/b.txt": "b"}))
    extract = zipfile.ZipFile.extract

    def interrupted(*arguments):
        extract(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(zipfile.ZipFile, "extract", interrupted)
        installing.install([download], tmp_path)
    assert not visible(tmp_path)
    installing.install([download], tmp_path)
    assert (visible(tmp_path), len(server.requests)) == (["val/a.txt", "val/b.txt"], 1)


def test_too_little_room_is_found_before_fetching(server, tmp_path):
    with pytest.raises(UserError, match="free, and this needs"):
        installing.install([Download(f"{server.url}/a.zip", 10**18, "")], tmp_path)
    assert not server.requests


CELLS = {"cells/red/1.jpg": "one", "cells/red/2.jpg": "two"}


@pytest.fixture
def mirrored(server, monkeypatch):
    """A task like `wbc`: a table, and an archive that has a copy in another layout."""
    listing = "".join(
        f"{hashlib.sha256(text.encode()).hexdigest()}  {name}\n" for name, text in CELLS.items()
    )
    litter = {"__MACOSX/cells/red/._1.jpg": "x", "cells/red/.DS_1.jpg": "x", "cells/no/3.jpg": "x"}
    published = replace(
        server.publish("file_downloaded", zipped(CELLS | litter), checksum=False),
        name="cells.zip",
        folders={"cells/red": "cells/red"},
        content_hash=hashlib.sha256(listing.encode()).hexdigest(),
    )
    moved = {name.replace("cells", "repo-1/wbc"): text for name, text in CELLS.items()}
    url = server.publish("copy.zip", zipped(moved)).url
    copy = replace(published, url=url, name=None, folders={"wbc/red": "cells/red"})
    tiers = {"full": [server.publish("labels.csv", b"a,b"), replace(published, copies=[copy])]}

    class Cells(Task):
        name = "cells"
        downloads = tiers

        def load(self, root):
            for name in ("labels.csv", *CELLS):
                if not (root / name).exists():
                    raise MissingData(name, root, "cells.zip")
            return {name: (root / name).read_text() for name in CELLS}

    monkeypatch.setattr(Registry, "load", lambda _, name: Cells)
    monkeypatch.setattr(downloads, "on_terminal", lambda: False)
    return Cells()


def get(data):
    return CliRunner().invoke(app, ["get", "cells", "--yes", "--data", str(data)])


@pytest.mark.parametrize(
    "published",
    [
        ...,
        None,
        b"<html>",
        zipped(CELLS)[:-9],
        zipped({"a": "b"}),
        zipped(CELLS | {"cells/red/2.jpg": "2"}),
    ],
    ids=["sound", "gone", "a-page", "partial", "another", "altered"],
)
def test_a_copy_serves_only_if_the_publisher_fails(mirrored, server, tmp_path, published):
    if published is not ...:
        server.files["/file_downloaded"] = published
    assert "Research only." in get(tmp_path).stderr
    assert server.requests == [
        "/labels.csv",
        "/file_downloaded",
        *["/copy.zip"][published is ... :],
    ]
    assert downloads.load_splits(mirrored, tmp_path) == CELLS
    assert [name for name in visible(tmp_path) if "/." not in name] == [*CELLS, "labels.csv"]
    assert not list(tmp_path.rglob("*.zip"))


def test_when_every_source_fails_each_is_named_and_the_way_out_works(mirrored, server, tmp_path):
    sound = server.files.pop("/file_downloaded")
    server.files["/copy.zip"] = zipped({"wbc/red/1.jpg": "one"})
    message = str(get(tmp_path).exception)
    assert "file_downloaded (HTTP 404)" in message
    assert "copy.zip was discarded. It does not hold the published files" in message
    assert visible(tmp_path) == ["labels.csv"]
    assert str(tmp_path / ".downloads/cells.zip") in message
    (tmp_path / ".downloads/cells.zip").write_bytes(sound)
    assert (get(tmp_path).exit_code, len(server.requests)) == (0, 3)


def test_get_completes_a_partial_copy_and_never_passes_an_altered_one(mirrored, server, tmp_path):
    get(tmp_path)
    again = get(tmp_path)
    assert ("Research only." in again.stderr, len(server.requests)) == (True, 2)
    (tmp_path / "cells/red/1.jpg").unlink()
    assert get(tmp_path).exit_code == 0
    assert downloads.load_splits(mirrored, tmp_path) == CELLS
    (tmp_path / "cells/red/1.jpg").write_text("mine")
    assert "differ from the published" in str(get(tmp_path).exception)
    assert (tmp_path / "cells/red/1.jpg").read_text() == "mine"


@pytest.mark.parametrize("given", ["", "cells.zip", "renamed", "wrapped.zip"])
def test_data_takes_the_archive_as_published(mirrored, server, tmp_path, given):
    body = server.files["/file_downloaded"]
    body = zipped({"all/cells.zip": body}) if given == "wrapped.zip" else body
    (tmp_path / (given or "cells.zip")).write_bytes(body)
    (tmp_path / "labels.csv").write_text("a,b")
    before = visible(tmp_path)
    assert downloads.load_splits(mirrored, tmp_path / given) == CELLS
    assert (visible(tmp_path), server.requests) == (before, [])


def test_beside_an_archive_only_the_labels_are_fetched(mirrored, server, tmp_path):
    (tmp_path / "cells.zip").write_bytes(server.files["/file_downloaded"])
    with pytest.raises(UserError, match=r"\(3 bytes\) with: .* --data \S*cells.zip$"):
        downloads.load_splits(mirrored, tmp_path)
    get(tmp_path / "cells.zip")
    assert (downloads.load_splits(mirrored, tmp_path), server.requests) == (CELLS, ["/labels.csv"])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (zipped(CELLS)[:-9], r"cells\.zip is cut short"),
        (b"<html>", r"cells\.zip is not a zip or tar archive"),
        (zipped({"cat.jpg": "x"}), r"No cells/red/1\.jpg in \S*cells\.zip"),
    ],
    ids=["partial", "a-page", "another"],
)
def test_a_users_bad_archive_is_named_and_kept(mirrored, tmp_path, body, cause):
    (tmp_path / "cells.zip").write_bytes(body)
    (tmp_path / "labels.csv").write_text("a,b")
    with pytest.raises(UserError, match=cause):
        downloads.load_splits(mirrored, tmp_path)
    assert (tmp_path / "cells.zip").read_bytes() == body


def test_any_task_reads_an_archive_of_its_folder(tmp_path):
    class Mine(Task):
        name = "mine"

        def load(self, root):
            return visible(root)

    (tmp_path / "export.tgz").write_bytes(tarred({"export/a.txt": "a", "export/b/c.txt": "c"}))
    assert downloads.load_splits(Mine(), tmp_path / "export.tgz") == ["a.txt", "b/c.txt"]
