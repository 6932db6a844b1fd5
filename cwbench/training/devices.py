"""Devices, seeds, and the processes that `torchrun` starts."""

import os
import platform
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
from torch import distributed

from cwbench.nn import full_precision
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
        # Post-hoc methods fit on the CPU, and NCCL takes no tensors from there.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        # The others may wait for hours while one process fills the cache.
        distributed.init_process_group(backend, timeout=timedelta(days=1))


@contextmanager
def in_float32() -> Iterator[None]:
    """No TF32 and no autocast, whatever the caller or an earlier plugin has switched on.

    cuDNN's convolutions use TF32 by default. Its error is as large as the tolerance by which a
    network counts as unchanged. Training switches autocast on for itself.
    """
    with full_precision(torch.empty(0)), ExitStack() as undo:
        # Autocast keeps its copies of the weights until the outermost of its blocks ends, even one
        # that is switched off. This one must not count, or a training step would see old weights.
        torch.autocast_decrement_nesting()
        undo.callback(torch.autocast_increment_nesting)
        undo.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
        torch.set_autocast_enabled("cuda", False)
        cudnn: Any = torch.backends.cudnn
        try:
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        except RuntimeError:  # It was set for each operator apart, as torch 2.9 and later allow.
            undo.callback(setattr, cudnn.conv, "fp32_precision", cudnn.conv.fp32_precision)
            cudnn.conv.fp32_precision = "ieee"
        yield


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
