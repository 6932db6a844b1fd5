"""One file over HTTP, resumed where it broke off."""

import hashlib
import re
import time
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import requests
from filelock import FileLock

from cwbench.support import console, files
from cwbench.support.errors import UserError

_CHUNK_BYTES = 1 << 16
_TIMEOUT_SECONDS = 30
_PAUSES_SECONDS = (1, 2, 4)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class Unavailable(UserError):
    """This address does not give the file. Another might."""

    def __init__(self, url: str, cause: str, target: Path) -> None:
        super().__init__(url, cause, target)
        self.cause = cause

    def __str__(self) -> str:
        url, cause, target = self.args
        return f"Cannot download {url} ({cause}). Try again, or save it yourself as {target}."


def file_name(url: str) -> str:
    return PurePosixPath(urlsplit(url).path).name


def fetch(url: str, known_hash: str | None, folder: Path, name: str | None = None) -> Path:
    """The file at `url`, kept in `folder`. `known_hash` is "md5:…" or "sha256:…", if published."""
    target = folder / (name or file_name(url))
    try:
        if target.is_file() and _matches(target, known_hash):
            return target
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".fetching.lock"):
            if not (target.is_file() and _matches(target, known_hash)):
                _fetch(url, known_hash, target)
    except OSError as error:
        raise UserError(f"Cannot save {target.name} in {folder}: {error.strerror}.") from None
    return target


def received(url: str, folder: Path) -> int:
    """How many bytes of an unfinished download `folder` holds."""
    part = _part(url, folder)
    return part.stat().st_size if part.exists() else 0


def discard(url: str, folder: Path) -> None:
    """Forget an unfinished download."""
    _part(url, folder).unlink(missing_ok=True)
    _part(url, folder).with_suffix(".version").unlink(missing_ok=True)


def _part(url: str, folder: Path) -> Path:
    return folder / f".{files.digest(url)}.part"


def _matches(path: Path, known_hash: str | None) -> bool:
    if known_hash is None:
        return True
    algorithm, _, expected = known_hash.lower().rpartition(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm or "sha256").hexdigest() == expected


def _fetch(url: str, known_hash: str | None, target: Path) -> None:
    """Try until several attempts in a row get no further."""
    folder = target.parent
    pauses, furthest = list(_PAUSES_SECONDS), received(url, folder)
    while True:
        try:
            _continue(url, target)
            break
        except requests.RequestException as error:
            if (reached := received(url, folder)) > furthest:
                pauses, furthest = list(_PAUSES_SECONDS), reached
            status = error.response.status_code if error.response is not None else None
            cause = f"HTTP {status}" if status else _cause(error)
            if not pauses or (status and status not in _PASSING_STATUSES):
                kept = f"; the first {reached:,} bytes are kept" if reached else ""
                raise Unavailable(url, cause + kept, target) from None
            console.say(f"Fetching {target.name}: {cause}. Trying again.")
            time.sleep(pauses.pop(0))
    sound = _matches(_part(url, folder), known_hash)
    if sound:
        _part(url, folder).replace(target)
    discard(url, folder)
    if not sound:
        raise Unavailable(url, "it does not match its checksum, and was discarded", target)


def _cause(error: requests.RequestException) -> str:
    causes = {
        requests.Timeout: "the server does not answer",
        requests.exceptions.SSLError: "the server's certificate is not trusted",
        requests.exceptions.ProxyError: "the proxy cannot be reached, or refuses",
        requests.exceptions.ChunkedEncodingError: "the connection broke off",
        requests.ConnectionError: "no connection to the server",
    }
    return next((text for kind, text in causes.items() if isinstance(error, kind)), repr(error))


def _continue(url: str, target: Path) -> None:
    """Add the rest to the part on disk. requests raises if the body ends early."""
    part, start = _part(url, target.parent), received(url, target.parent)
    noted = part.with_suffix(".version")
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        resumed = response.status_code == 206
        version = _version(response, start if resumed else 0)
        same = version and noted.exists() and noted.read_bytes() == version
        if start and (response.status_code == 416 or (resumed and not same)):
            discard(url, target.parent)
            return _continue(url, target)
        response.raise_for_status()
        noted.write_bytes(version)
        chunks = response.iter_content(_CHUNK_BYTES)
        if (length := response.headers.get("Content-Length", "")).isdecimal():
            chunks = console.track(
                chunks, f"Fetching {target.name}", -(-int(length) // _CHUNK_BYTES)
            )
        with part.open("ab" if resumed else "wb") as file:
            file.writelines(chunks)


def _version(response: requests.Response, start: int) -> bytes:
    """What tells this file from a later one. Empty unless the body is its bytes from `start` on."""
    headers = response.headers
    size = headers.get("Content-Length")
    if response.status_code == 206:
        span = re.fullmatch(rf"bytes {start}-(\d+)/(\d+)", headers.get("Content-Range", ""))
        size = span[2] if span and int(span[1]) + 1 == int(span[2]) else None
    if headers.get("Content-Encoding", "identity") != "identity":
        return b""
    marks = size, headers.get("ETag"), headers.get("Last-Modified")
    return repr(marks).encode() if size else b""
