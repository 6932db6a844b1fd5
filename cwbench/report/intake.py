"""The records that the page shows, and the names of those that it cannot."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from cwbench.leaderboard import sources
from cwbench.records import RECIPE, SCHEMA_VERSION, Record, read_record, record_path
from cwbench.support.console import warn
from cwbench.support.errors import UserError

_NEWER = "it is from a newer cwbench"


def load(results: Path | None, published: bool) -> tuple[list[Record], dict[str, str]]:
    """The second is why each of the other files is left out, by its path within the folder."""
    found = sources.load(results, published)
    left_out = dict(_unreadable((results or Path("results")).expanduser(), found))
    for record in found:
        if record.recipe > RECIPE:
            name = _name(record)
            warn(f"{name} has recipe {record.recipe}: {_NEWER}. Skipped.")
            left_out[name] = _NEWER
    if not (records := [record for record in found if record.recipe <= RECIPE]):
        raise UserError("All of these records are from a newer cwbench. Use that for the report.")
    return records, left_out


def _unreadable(folder: Path, read: Sequence[Record]) -> Iterator[tuple[str, str]]:
    known = set(map(_name, read))
    for path in sorted(folder.glob("*/*/[!.]*.json")):
        if (name := path.relative_to(folder).as_posix()) not in known:
            try:
                read_record(path)  # It may only have been renamed.
            except UserError:
                yield name, _NEWER if _is_newer(path) else "it is damaged"


def _is_newer(path: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return json.loads(path.read_bytes())["schema_version"] > SCHEMA_VERSION
    return False


def _name(record: Record) -> str:
    return record_path(Path(), record.task, record.method, record.run_id).as_posix()
