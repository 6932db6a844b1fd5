"""Takes the folders of the author's machine out of a record."""

import re
from typing import Any

from cwbench.records import Record
from cwbench.support.files import digest

STAND_IN = "FOLDER-"
_FOLDER = re.compile(
    r"""(?<![\w./\\-]) (?<!http:) (?<!https:)
    (?: (?:~\w*|\.\.|[A-Za-z]:) [/\\]+ | [/\\]+ (?=[^\s/\\][^/\\\n,;]*[/\\]) )
    (?: [^/\\\n,;]+ [/\\]+ )*""",
    re.VERBOSE,
)
_NAMES = ("concepts", "classes")
"""Places365 calls a class /a/airfield, which is no path."""


def without_folders(record: Record) -> Record:
    """Each folder gets a stand-in of its own, so that runs that differed in one still differ."""
    metrics = {
        name: score.model_copy(update={"details": _cleaned(score.details)})
        for name, score in record.metrics.items()
    }
    setup = record.setup.model_copy(update=_cleaned(dict(record.setup)))
    free = _cleaned({key: getattr(record, key) for key in ("origin", "settings", "notes")})
    return record.model_copy(update=free | {"metrics": metrics, "setup": setup})


def _cleaned(value: Any) -> Any:
    if isinstance(value, str):
        return _FOLDER.sub(lambda folder: f"{STAND_IN}{digest(folder[0])[:6]}/", value)
    if isinstance(value, dict):
        return {key: each if key in _NAMES else _cleaned(each) for key, each in value.items()}
    if isinstance(value, list) and not all(type(each) is float for each in value):
        return list(map(_cleaned, value))
    return value
