"""What the page says of each name. The plugins' own docstrings cannot be read without torch."""

import tomllib
from importlib import resources

from cwbench.records import Record

_FILE = resources.files("cwbench.report") / "page" / "glossary.toml"
_TERMS = tomllib.loads(_FILE.read_text("utf-8"))
COSTLY_METRICS: dict[str, str] = _TERMS["costly-metrics"]
"""Those that a run measures only when asked."""
METRICS: dict[str, str] = _TERMS["metrics"] | COSTLY_METRICS
METHODS: dict[str, str] = _TERMS["methods"]
TASKS: dict[str, str] = _TERMS["tasks"]
PROTOCOLS: dict[str, str] = _TERMS["protocols"]
COLUMNS: dict[str, str] = _TERMS["columns"]
_UNKNOWN = "This is not one of cwbench's own {}s, so its records are all that is known of it here."


def method(record: Record) -> str:
    if record.origin:
        return f"A plugin, from {record.origin}."
    return METHODS.get(record.method, _UNKNOWN.format("method"))


def metric(name: str) -> str:
    return METRICS.get(name, _UNKNOWN.format("metric"))


def task(name: str) -> str:
    return TASKS.get(name, _UNKNOWN.format("task"))
