"""Writing files whole, and naming things by their content."""

import errno
import hashlib
import json
import os
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from cwbench.support.errors import UserError

PARTIAL = ".partial"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_RIGHT = (errno.EACCES, errno.EPERM, errno.EROFS)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path`, synced to the disk, only if the block ends well.

    What killed processes left in the folder is removed first.
    """
    _remove_abandoned(path.parent)
    with replacing(path) as scratch, scratch.open("wb") as held:
        with suppress(OSError):  # Some network file systems have no locks.
            _lock(held)
        yield scratch
        os.fsync(held.fileno())
    with suppress(OSError):  # The new name. Windows cannot open a folder, and does not need to.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """`atomic` without the sync or the tidying, for a file that can be made again."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    with disk_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    """Turn a full or forbidden `folder` into one line."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save meets a failed write with an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        named = Path(str(cause.filename))
        ours = named.is_relative_to(folder) or folder.is_relative_to(named)
        if cause.errno not in NO_ROOM and not (cause.errno in _NO_RIGHT and ours):
            raise
        cure = "Free some space" if cause.errno in NO_ROOM else "Change its permissions"
        raise UserError(
            f"Cannot write in {folder}: {cause.strerror}. {cure}, or use another folder."
        ) from None


def _remove_abandoned(folder: Path) -> None:
    for scratch in folder.glob(f".*.{'[0-9a-f]' * 8}{PARTIAL}"):
        with suppress(OSError):  # Its writer is alive.
            with scratch.open("r+b") as file:
                _lock(file)
            scratch.unlink()


def _lock(file: BinaryIO) -> None:
    """Until it is closed, or its process dies. Windows lets no one delete an open file anyway."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def digest(*parts: object) -> str:
    """A short hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def slug(name: str) -> str:
    """A user's name for something, made safe as one component of a path."""
    return re.sub(r"[^\w-]+", "_", name)[:80] or "_"
