"""Where data and caches live."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("CWBENCH_CACHE") or platformdirs.user_cache_dir("cwbench"))


def data_folder(task: str, given: Path | None = None) -> Path:
    """`--data`; else the task's folder in `CWBENCH_DATA`, or that itself; else the user's own."""
    if given is not None:
        return given.expanduser()
    if named := os.environ.get("CWBENCH_DATA"):
        root = Path(named).expanduser()
        return root / task if (root / task).is_dir() else root
    return platformdirs.user_data_path("cwbench") / task
