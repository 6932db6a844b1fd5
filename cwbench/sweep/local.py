"""Running a sweep on this machine."""

import multiprocessing
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool

import torch

from cwbench.runner.request import Request
from cwbench.sweep.work import Result, failed, work
from cwbench.training.devices import resolve_device


def devices(names: str) -> list[str]:
    """The devices in a list with commas. `auto` and `cuda` mean every GPU if there are several."""
    listed = [name.strip() for name in names.lower().split(",") if name.strip()] or ["auto"]
    if listed in (["auto"], ["cuda"]) and torch.cuda.device_count() > 1:
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    for name in listed:
        resolve_device(name)
    return listed


def run(
    requests: Sequence[Request], devices: Sequence[str]
) -> Iterator[tuple[Request, list[Result]]]:
    """Each request with its results, as they end: one job at a time on each device."""
    if len(devices) == 1:
        for request in requests:
            yield request, work(_on(request, devices[0]))
        return
    waiting, free = deque(requests), deque(devices)
    running: dict[Future[list[Result]], tuple[Request, str, ProcessPoolExecutor]] = {}
    while waiting or running:
        while waiting and free:
            request, device = waiting.popleft(), free.popleft()
            # A process for each job: a crash costs that job alone, and its GPU memory comes back.
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _without_bars)
            running[pool.submit(work, _on(request, device))] = request, device, pool
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            request, device, pool = running.pop(future)
            pool.shutdown()
            free.append(device)
            try:
                yield request, future.result()
            except BrokenProcessPool:
                died = ChildProcessError("the job's process died, perhaps short of memory")
                yield request, failed(request.methods, died)


def _on(request: Request, device: str) -> Request:
    return request.model_copy(update={"device": device})


def _without_bars() -> None:
    """Bars from several processes would overwrite each other."""
    os.environ["TERM"] = "dumb"
