"""Fetching data sets and weights from their publishers."""

import json
import os
import shlex
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import BinaryIO
from urllib.parse import urlsplit

import pooch
import requests
from filelock import FileLock
from rich.filesize import decimal
from rich.prompt import Confirm

from cwbench.api import Download, MissingData, Splits, Task
from cwbench.support import console, files
from cwbench.support.errors import UserError, unknown
from cwbench.support.folders import data_folder

_WORK = ".downloads"
_CHUNK_BYTES = 1 << 20
_TIMEOUT_SECONDS = 60


def load_splits(task: Task, given: Path | None) -> Splits:
    """Load the task's data. If it is missing, offer to fetch the first tier."""
    root = data_folder(task.name, given)
    try:
        return _load(task, root)
    except MissingData as missing:
        tier = next(iter(task.downloads), None)
        wanted = pending(task.downloads[tier], root) if tier else []
        if not wanted:
            raise
        command = _get_command(type(task), given)
        if not on_terminal():
            raise UserError(
                f"{missing}\nPoint --data at your copy, or fetch the {tier} tier "
                f"({_size(wanted)}) with: {command}"
            ) from None
        console.say(str(missing))
        describe(f"The {tier} tier of {task.name}", wanted, root)
        if not agreed():
            raise UserError(
                f"Nothing was fetched. Point --data at your copy, or run: {command}"
            ) from None
    install(wanted, root)
    return _load(task, root)


def _load(task: Task, root: Path) -> Splits:
    try:
        return task.load(root)
    except PermissionError as error:
        raise UserError(f"No permission to use {error.filename}.") from None


def _get_command(task: type[Task], given: Path | None) -> str:
    name = task.name
    if task.__module__.startswith("_cwbench_file_"):
        name = f"{sys.modules[task.__module__].__file__}:{task.__name__}"
    where = ["--data", str(given)] if given else []
    return shlex.join(["cwbench", "data", "get", name, "--yes", *where])


def tier_of(task: type[Task], tier: str | None) -> str:
    if not task.downloads:
        raise UserError(f"{task.name} has nothing to download. Point --data at your own copy.")
    if tier is not None and tier not in task.downloads:
        raise unknown("tier", tier, task.downloads)
    return tier or next(iter(task.downloads))


def pending(downloads: Sequence[Download], root: Path) -> list[Download]:
    """Those not yet in place under `root`."""
    return [download for download in downloads if not _in_place(download, root)]


def describe(title: str, downloads: Sequence[Download], root: Path) -> None:
    console.say(f"{title}: about {_size(downloads)} to fetch into {root}")
    for download in downloads:
        console.say(f"  {decimal(download.size):>9}  {download.url}")
    for terms in dict.fromkeys(download.terms for download in downloads):
        console.say(terms)


def on_terminal() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()


def agreed() -> bool:
    try:
        return Confirm.ask("Accept the terms and fetch it?", console=console.stderr, default=False)
    except EOFError:
        return False


def install(downloads: Sequence[Download], root: Path) -> None:
    """Fetch and unpack. Each file or folder appears under `root` whole, or not at all."""
    work = root / _WORK
    try:
        work.mkdir(parents=True, exist_ok=True)
        with FileLock(work / "lock"):
            for leftover in work.glob("tmp*"):  # pooch's, from a download that was killed.
                leftover.unlink()
            wanted = pending(downloads, root)
            _check_space(wanted, work)
            for download in wanted:
                _install(download, root)
    except OSError as error:
        raise UserError(f"Cannot write to {root}: {error}. Choose another --data.") from None


def fetch(url: str, known_hash: str | None, folder: Path) -> Path:
    """The file at `url`, kept in `folder`. `known_hash` is "md5:…" or "sha256:…", if published."""
    name = _file_name(url)
    pooch.get_logger().setLevel("WARNING")
    try:
        return Path(pooch.retrieve(url, known_hash, name, folder, downloader=_stream))
    except requests.RequestException as error:
        cause = type(error).__name__
        if isinstance(error, requests.HTTPError) and error.response is not None:
            cause = f"HTTP {error.response.status_code}"
        raise UserError(
            f"Cannot download {url} ({cause}). Try again, or save it yourself as {folder / name}."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot save {name} in {folder}: {error.strerror}.") from None
    except ValueError:
        raise UserError(
            f"{url} does not match its checksum, and was discarded. Try again."
        ) from None


def _stream(url: str, output_file: str, _: object) -> None:
    """pooch's downloader, with our progress bar. requests raises if the body ends early."""
    with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        chunks = response.iter_content(_CHUNK_BYTES)
        if length := int(response.headers.get("content-length", 0)):
            chunks = console.track(
                chunks, f"Fetching {_file_name(url)}", -(-length // _CHUNK_BYTES)
            )
        with Path(output_file).open("wb") as file:
            file.writelines(chunks)


def _file_name(url: str) -> str:
    return PurePosixPath(urlsplit(url).path).name


def _size(downloads: Sequence[Download]) -> str:
    return decimal(sum(download.size for download in downloads))


def _receipt(download: Download, root: Path) -> Path:
    """Lists what a download put in place. It is written last."""
    return root / _WORK / f"{files.digest(download.url, download.into)}.json"


def _in_place(download: Download, root: Path) -> bool:
    receipt = _receipt(download, root)
    return receipt.exists() and all(
        (root / download.into / name).exists() for name in json.loads(receipt.read_bytes())
    )


def _check_space(downloads: Sequence[Download], work: Path) -> None:
    """An archive and its content are on disk together, one archive at a time."""
    sizes = [download.size for download in downloads]
    saved = sum(d.size for d in downloads if (work / _file_name(d.url)).exists())
    needed, free = sum(sizes) + max(sizes, default=0) - saved, shutil.disk_usage(work).free
    if needed > free:
        raise UserError(
            f"{work.parent} has {decimal(free)} free, and this needs {decimal(needed)}. "
            "Choose another --data."
        )


def _install(download: Download, root: Path) -> None:
    archive = fetch(download.url, download.known_hash, root / _WORK)
    staging = root / _WORK / "unpacking"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        _unpack(archive, staging)
        names = _move(staging, root / download.into)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    with files.atomic(_receipt(download, root)) as scratch:
        scratch.write_text(json.dumps(names))
    archive.unlink(missing_ok=True)


def _unpack(archive: Path, folder: Path) -> None:
    label = f"Unpacking {archive.name}"
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                for entry in console.track(zipped.infolist(), label, len(zipped.infolist())):
                    zipped.extract(entry, folder)  # It keeps every path inside, and makes no links.
        elif archive.name.endswith((".tar", ".tar.gz", ".tgz")):
            with archive.open("rb") as file, tarfile.open(fileobj=file) as tar:
                tar.extractall(folder, _tracked(tar, file, label), filter="data")
        else:
            archive.replace(folder / archive.name)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        archive.unlink()
        raise UserError(
            f"{archive.name} is damaged or unsafe, and was discarded: {error}."
        ) from None


def _tracked(tar: tarfile.TarFile, file: BinaryIO, label: str) -> Iterator[tarfile.TarInfo]:
    """The members, under a bar that follows the file: a tar has no index to count them by."""
    size = os.fstat(file.fileno()).st_size
    members = iter(tar)
    for percent in console.track(range(1, 101), label, 100):
        for member in members:
            yield member
            if file.tell() > size * percent / 100:
                break


def _move(source: Path, target: Path) -> list[str]:
    """Rename what `target` lacks into it, and return the names. The user's own files stay."""
    target.mkdir(parents=True, exist_ok=True)
    entries = sorted(source.iterdir())
    for entry in entries:
        if not (target / entry.name).exists():
            shutil.move(entry, target / entry.name)
        elif entry.is_dir():
            _move(entry, target / entry.name)
    return [entry.name for entry in entries]
