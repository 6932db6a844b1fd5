"""Naming a network by its content, so that no cache serves a changed one."""

import hashlib
import inspect
import marshal
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import torch
from torch import nn

from cwbench.support import files


def tensors_digest(state: Mapping[str, Any], without: str | None = None) -> str:
    """Of the parameters and statistics, apart from those of the module `without`."""
    content = hashlib.sha256()
    for key, tensor in sorted(state.items()):
        # Old checkpoints lack the counters, which do not change what the network computes.
        skipped = key.endswith("num_batches_tracked") or key.rpartition(".")[0] == without
        if isinstance(tensor, torch.Tensor) and not skipped:
            content.update(f"{key}{tuple(tensor.shape)}".encode())
            content.update(tensor.cpu().contiguous().numpy().data)
    return content.hexdigest()


def structure_digest(net: nn.Module, without: str | None) -> str:
    """Of what else decides the network's function: its modules' types, settings and methods."""
    modules = {path: module for path, module in net.named_modules() if path != without}
    kinds = dict.fromkeys(base for module in modules.values() for base in type(module).__mro__)
    code = [
        _code(method)
        for kind in kinds
        if not kind.__module__.startswith("torch.")
        for method in vars(kind).values()
        if isinstance(method, FunctionType)
    ]
    settings = [
        (
            path,
            type(module).__name__,
            {k: _setting(v) for k, v in vars(module).items() if k[0] != "_"},
        )
        for path, module in modules.items()
    ]
    return files.digest(code, settings)


def _code(function: FunctionType) -> str:
    try:
        return inspect.getsource(function)
    except OSError:  # It was typed at a prompt.
        return marshal.dumps(function.__code__).hex()


def _setting(value: object) -> object:
    """An attribute, free of memory addresses."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _setting(item) for key, item in value.items()}
    if isinstance(value, FunctionType) and not str(value.__module__).startswith("torch."):
        return _code(value)
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "__name__", type(value).__name__)
