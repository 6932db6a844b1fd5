"""A user's network, given as `./net.py:build`."""

import copy
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cwbench.support.errors import UserError


def is_spec(name: str) -> bool:
    return ".py:" in name or name.endswith(".py")


def find(spec: str) -> tuple[Callable[[], nn.Module], str]:
    """The user's function, with its failures explained, and the digest of its source."""
    from cwbench.plugins.code import load_object, source_digest

    function = load_object(spec)
    if isinstance(function, nn.Module) or not callable(function):
        raise UserError(f"{spec} must be a function that returns the network.")

    def build() -> nn.Module:
        try:
            net = function()
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise UserError(
                f"{spec}, called without arguments, raised {type(error).__name__}: {cause}"
            ) from error
        if not isinstance(net, nn.Module):
            raise UserError(f"{spec} must return a torch.nn.Module, not {type(net).__name__}.")
        return copy.deepcopy(unwrap(net))  # It may hand out one object every time.

    return build, source_digest(function)


def unwrap(net: nn.Module) -> nn.Module:
    """The network inside DataParallel or torch.compile, whose module paths the user knows."""
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(net.module)
    return unwrap(inner) if (inner := getattr(net, "_orig_mod", None)) is not None else net


def loaded_parts(net: nn.Module, twin: nn.Module, head: str | None) -> tuple[bool, bool]:
    """Whether the body and the head were loaded, given a second build from other random numbers."""
    others = dict(twin.named_parameters())
    same = {
        key: torch.equal(weight, others[key].to(weight))
        for key, weight in net.named_parameters()
        if weight.dim() > 1 and weight.std() > 0  # Constant initial values would be the same too.
    }
    head_loaded = head is None or same.pop(f"{head}.weight", False)
    means = [m.running_mean for m in net.modules() if isinstance(m, _BatchNorm)]
    # A function that seeds itself repeats its random weights, but its BatchNorms saw no data.
    unused = bool(means) and all(mean is not None and not mean.any() for mean in means)
    return 2 * sum(same.values()) >= len(same) > 0 and not unused, head_loaded


def reset(net: nn.Module) -> None:
    """Draw new weights in every module that knows how."""
    for module in net.modules():
        for name in ("reset_parameters", "_reset_parameters"):
            if callable(method := getattr(module, name, None)):
                method()
