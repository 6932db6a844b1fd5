"""Where data and caches live."""

import os
from pathlib import Path

import platformdirs

from cwbench.support.errors import UserError


def cache_folder() -> Path:
    return Path(os.environ.get("CWBENCH_CACHE") or platformdirs.user_cache_dir("cwbench"))


def require_writable(folder: Path, option: str) -> None:
    """Refuse, before the long work, a folder that can be neither written nor made."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UserError(f"Cannot write to the folder {folder}. Choose another with {option}.")


def data_folder(task: str, given: Path | None = None) -> Path:
    """`--data`; else the task's folder in `CWBENCH_DATA`, or that itself; else the user's own."""
    if given is not None:
        return given.expanduser()
    if named := os.environ.get("CWBENCH_DATA"):
        root = Path(named).expanduser()
        return root / task if (root / task).is_dir() else root
    return platformdirs.user_data_path("cwbench") / task
