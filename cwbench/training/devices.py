"""Devices, seeds, and the processes that `torchrun` starts."""

import os
import platform
import random
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
from torch import distributed

from cwbench.support.errors import UserError

T = TypeVar("T")


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or not (number or "0").isdecimal():
        raise UserError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    index, present = int(number or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= present:
        raise UserError(
            f"There is no device {name}: this machine has {present} CUDA devices. "
            "Use --device cpu or auto."
        )
    return torch.device("cuda", index)


def describe(device: torch.device) -> str:
    text = f"{platform.machine()} with {torch.get_num_threads()} threads"
    if device.type == "cuda":
        text = f"{torch.cuda.get_device_name(device)}, {text}"
    return text if world_size() == 1 else f"{world_size()} × {text}"


def prepare(device: torch.device) -> None:
    """Make the device repeatable, and join the other processes if `torchrun` started this one."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True
    if "TORCHELASTIC_RUN_ID" in os.environ and not distributed.is_initialized():
        # The others may wait for hours while one process fills the cache.
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=timedelta(days=1))


def seed_everything(*parts: int) -> None:
    seed = int(np.random.SeedSequence(parts).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def own_share(rows: np.ndarray) -> np.ndarray:
    """This process's part of a batch."""
    return rows[rank() :: world_size()]


def from_first(value: T) -> T:
    """The first process's value, in every process, so that all take the same branch."""
    box = [value]
    if world_size() > 1:
        distributed.broadcast_object_list(box)
    return box[0]
