"""Run a network only as far as one of its modules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

Run = Callable[[Any], Any]


class _Reached(Exception):
    """Unwinds the forward pass, whose remaining layers are not needed."""


def output_at(run: Run, module: nn.Module, inputs: Any) -> Tensor:
    """A clone of `module`'s first output during `run(inputs)`, which stops there.

    Modes are left as they are, and the autograd graph is kept when gradients are enabled.
    """
    output = _stop_at(run, inputs, module.register_forward_hook)
    if not isinstance(output, Tensor):
        raise ValueError(
            f"{type(module).__name__} returns a {type(output).__name__}: "
            "choose a module that returns one tensor."
        )
    return output.clone()


def input_at(run: Run, module: nn.Module, inputs: Any) -> Tensor:
    """What `module` is first given during `run(inputs)`, which stops before running it."""
    return _stop_at(run, inputs, module.register_forward_pre_hook)[0]


@contextmanager
def evaluating(run: Run) -> Iterator[None]:
    """Hold a module in eval mode, then give each submodule its own mode back."""
    modes = {}
    if isinstance(run, nn.Module):
        modes = {module: module.training for module in run.modules()}
        run.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _stop_at(run: Run, inputs: Any, register_hook: Callable[..., Any]) -> Any:
    seen = []

    def stop(*hook_arguments: Any) -> NoReturn:
        seen.append(hook_arguments[-1])
        raise _Reached

    # A compiled network would not see a hook that was added after its compilation.
    with register_hook(stop), torch.compiler.set_stance("force_eager"):
        try:
            run(inputs)
        except _Reached:
            if not seen:
                raise  # An enclosing call has reached its own module.
    if not seen:
        raise ValueError("The forward pass never reached the layer: is it part of this network?")
    return seen[0]
