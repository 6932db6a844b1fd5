"""Keeps whitening in float32 when the rest of the network runs in less."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor


def precise(tensor: Tensor) -> Tensor:
    """The tensor in float32, or as it is if float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def full_precision(tensor: Tensor) -> AbstractContextManager[object]:
    """A context in which neither autocast nor TF32 rounds the products on this tensor's device."""
    if tensor.is_meta:
        return nullcontext()
    if _matmul_precision() == "highest":
        return torch.autocast(tensor.device.type, enabled=False)
    # The compiler cannot switch TF32, so it leaves this part of a network uncompiled.
    return _without_tf32(tensor.device.type)


@torch.compiler.assume_constant_result
def _matmul_precision() -> str | None:
    """None if it was set for each backend apart, as torch 2.9 and later allow."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        return None


@torch.compiler.disable
@contextmanager
def _without_tf32(device: str) -> Iterator[None]:
    """Uses the interface that the caller used, since torch refuses a mix of the two."""
    with torch.autocast(device, enabled=False), ExitStack() as undo:
        if before := _matmul_precision():
            undo.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        else:
            mkldnn: Any = torch.backends.mkldnn
            for backend in (torch.backends.cuda.matmul, mkldnn.matmul, mkldnn.conv):
                undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield
