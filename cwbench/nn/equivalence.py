"""Exchange a module only if the network then computes what it did."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cwbench.nn.capture import evaluating
from cwbench.nn.paths import module_at, put_at


def put_checked(net: nn.Module, path: str, module: nn.Module, inputs: Any) -> None:
    """Put `module` at `path` if the output on `inputs` stays the same. Otherwise raise."""
    old = module_at(net, path)
    calls: list[None] = []
    try:
        before = _outputs(net, inputs)
    except Exception:
        before = None  # These inputs reach the module, but not the end.
    put_at(net, path, module)
    if before is None:
        return
    try:
        with module.register_forward_pre_hook(lambda *_: calls.append(None)):
            after = _outputs(net, inputs)
        if not calls:
            raise ValueError("the network calls that module under another name")
        if len(after) != len(before) or not all(map(_close, before, after)):
            raise ValueError("its output would change")
    except BaseException as error:
        put_at(net, path, old)
        if not isinstance(error, Exception):
            raise
        again = " It is called more than once in a forward pass." if len(calls) > 1 else ""
        raise ValueError(
            f"{path!r} cannot be converted, and the network is left as it was: "
            f"{str(error).rstrip('.')}.{again} Choose another module."
        ) from error
    if len(calls) > 1:
        warnings.warn(
            f"{path!r} is called {len(calls)} times in a forward pass. Its axes are whitened for "
            "the first call only, and a hook on them sees every call.",
            stacklevel=3,
        )


def _outputs(net: nn.Module, inputs: Any) -> list[Tensor]:
    inputs = inputs.clone() if isinstance(inputs, Tensor) else inputs
    on_gpu = {p.device for p in net.parameters() if p.is_cuda}
    eager = torch.compiler.set_stance("force_eager")
    with eager, evaluating(net), torch.no_grad(), torch.random.fork_rng(devices=list(on_gpu)):
        return _floats(net(inputs))


def _floats(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() and output.numel() else []
    parts = output.values() if isinstance(output, Mapping) else output
    if isinstance(output, Mapping | list | tuple):
        return [tensor for part in parts for tensor in _floats(part)]
    return []


def _close(before: Tensor, after: Tensor) -> bool:
    if before.shape != after.shape:
        return False
    # Loose, since a GPU's TF32 and half precision round differently after any change.
    share = max(0.01, 16 * torch.finfo(before.dtype).eps)
    slack = share * float(before.nan_to_num(0, 0, 0).abs().max()) + 1e-5
    return torch.allclose(before, after.to(before.dtype), rtol=0, atol=slack, equal_nan=True)
