"""Trained and half-trained networks in the cache. Only the first process touches them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from cwbench.support import cache
from cwbench.training.devices import from_first, rank


class Slot:
    def __init__(self, path: Path) -> None:
        self.path = path

    def load(self) -> dict[str, Any] | None:
        state = None
        if rank() == 0 and (file := cache.open_checked(self.path)):
            with file:
                state = torch.load(file, map_location="cpu", weights_only=True)
        return from_first(state)

    def save(self, weights: dict[str, Any], **rest: Any) -> None:
        if rank() == 0:
            # Twice, for the optimiser's momentum.
            size = 2 * sum(tensor.nbytes for tensor in weights.values())
            with cache.writing(self.path, size) as scratch, scratch.open("wb") as file:
                torch.save({"weights": weights, **rest}, file)

    def clear(self) -> None:
        if rank() == 0:
            cache.remove(self.path)


def peek(key: str) -> dict[str, Any] | None:
    """What is there now, without waiting for a run that is training it."""
    return Slot(_path(key)).load()


@contextmanager
def claim(key: str) -> Iterator[Slot]:
    """Another run that wants the same network waits here, and then finds it trained."""
    path = _path(key)
    with cache.lock(path) if rank() == 0 else nullcontext():
        yield Slot(path)


def _path(key: str) -> Path:
    return cache.entry("networks", f"{key}.pt")
