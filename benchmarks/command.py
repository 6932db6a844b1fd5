"""Timing the `cwbench` command in a process of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.timing import Measurement, Options


def task_flags(options: Options) -> list[str]:
    """`places-coco` if there is data, and otherwise `shapes`."""
    task = ["--task=shapes"]
    if options.data:
        task = ["--task=places-coco", f"--data={Path(options.data).resolve()}"]
    return [*task, f"--device={options.device}"]


def timed(folder: Path, *arguments: str) -> Measurement:
    """Wall time and peak resident memory, with `folder` as the working folder and the cache."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "cwbench", *arguments]
    environment = os.environ | {"CWBENCH_CACHE": str(folder / "cache")}
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if code := os.waitstatus_to_exitcode(status):
        raise subprocess.CalledProcessError(code, command)
    unit = 1 if sys.platform == "darwin" else 1024
    return Measurement([time.perf_counter() - start], usage.ru_maxrss * unit)
