"""A folder of files that can be made again, with a size limit. Safe to share between processes."""

import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from cwbench.support.console import warn
from cwbench.support.errors import UserError
from cwbench.support.files import PARTIAL, disk_errors, replacing
from cwbench.support.folders import cache_folder

GB = 10**9
DEFAULT_LIMIT_GB = 40
KINDS = ("images", "activations", "networks")
_SPARE_BYTES = 200 * 10**6
_CHUNK_BYTES = 1 << 20


def limit() -> int:
    """The most bytes that the cache may hold."""
    text = os.environ.get("CWBENCH_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    try:
        return int(float(text) * GB)
    except (ValueError, OverflowError):
        raise UserError(f"CWBENCH_CACHE_GB is {text!r}. Set it to a number, such as 40.") from None


def entry(kind: str, name: str) -> Path:
    return cache_folder() / kind / name


def lock(path: Path) -> FileLock:
    return FileLock(cache_folder() / "locks" / f"{path.parent.name}-{path.name}.lock")


def open_or_make(path: Path, size: int, make: Callable[[Path], None]) -> BinaryIO:
    """Open an entry, first calling `make(scratch)` if it is absent or damaged.

    The file comes back open, so that it stays readable if another process evicts it.
    """
    with disk_errors(cache_folder()), lock(path):
        if file := open_checked(path):
            return file
        with writing(path, size) as scratch:
            make(scratch)
        return path.open("rb")


def open_checked(path: Path) -> BinaryIO | None:
    """The entry, if it is there and holds exactly what was written."""
    try:
        recorded = _checksum_path(path).read_bytes()
        file = path.open("rb")
    except FileNotFoundError:
        return None
    if _checksum(file) != recorded:
        file.close()
        warn(f"The cache entry {path} is damaged, so it is made again.")
        return None
    with suppress(OSError):  # It may be another user's, or evicted just now.
        os.utime(path)
    file.seek(0)
    return file


@contextmanager
def writing(path: Path, size: int) -> Iterator[Path]:
    """Make room for about `size` bytes, then write an entry whole. Hold its lock."""
    with disk_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    for abandoned in path.parent.glob(f".{path.name}.*{PARTIAL}"):
        abandoned.unlink()
    shrink(limit() - size)
    free = shutil.disk_usage(path.parent).free
    if free < size + _SPARE_BYTES:
        raise UserError(
            f"The cache needs {(size + _SPARE_BYTES) / GB:.1f} GB in {cache_folder()}, and the "
            f"disk has {free / GB:.1f} GB free.\nRun `cwbench cache --clear`, point "
            "CWBENCH_CACHE at another disk, or lower CWBENCH_CACHE_GB."
        )
    with replacing(path) as scratch:
        yield scratch
        with scratch.open("rb") as file:
            checksum = _checksum(file)
        # No sync: whatever a power cut leaves fails the check.
        with disk_errors(cache_folder()):
            _checksum_path(path).parent.mkdir(exist_ok=True)
            _checksum_path(path).write_bytes(checksum)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    _checksum_path(path).unlink(missing_ok=True)


def _checksum_path(path: Path) -> Path:
    return cache_folder() / "checksums" / f"{path.parent.name}-{path.name}"


def _checksum(file: BinaryIO) -> bytes:
    crc = 0
    while chunk := file.read(_CHUNK_BYTES):
        crc = zlib.crc32(chunk, crc)
    return f"{file.tell()} {crc:08x}".encode()


def contents() -> dict[Path, os.stat_result]:
    found = {}
    for kind in KINDS:
        for path in (cache_folder() / kind).glob("*"):
            with suppress(FileNotFoundError):
                found[path] = path.stat()
    return found


def unpacked_archives() -> dict[Path, int]:
    """The folders that `--data x.zip` made, with their bytes. A run needs all of one, so the
    limit never drops them."""
    folders = filter(Path.is_dir, (cache_folder() / "unpacked").glob("*"))
    return {folder: sum(path.lstat().st_size for path in folder.rglob("*")) for folder in folders}


def clear() -> None:
    shrink(-1)
    for folder in unpacked_archives():
        with suppress(Timeout), FileLock(folder.with_suffix(".lock"), timeout=0):
            # Renamed first, so that a kill leaves nothing that looks whole.
            shutil.rmtree(folder.replace(folder.with_suffix(PARTIAL)))


def shrink(target: int) -> None:
    """Drop what killed runs left, then the least recently used entries down to `target` bytes."""
    files = contents()
    total = sum(stat.st_size for stat in files.values())
    for path in sorted(files, key=lambda path: (path.suffix != PARTIAL, files[path].st_mtime)):
        partial = path.suffix == PARTIAL
        if total <= target and not partial:
            break
        owner = path.with_name(path.name[1:].rsplit(".", 2)[0]) if partial else path
        # An entry whose lock is held is being written.
        with suppress(Timeout, PermissionError), lock(owner).acquire(timeout=0):
            remove(path)
            total -= files[path].st_size
