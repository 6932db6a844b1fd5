"""A network's forward pass as a chain of its modules, for networks that `torch.fx` cannot trace.

transformers' models check and prepare much around their blocks. Without that they can be cut, so
that the layers before a site stay frozen and run once.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cwbench.backbones.trials import run

_LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "all": lambda x: x,
    "flat": lambda x: x.flatten(1),
    "class token": lambda x: x[:, 0],
    "mean token": lambda x: x.mean(1),
    "class and mean patch": lambda x: torch.cat([x[:, 0], x[:, 1:].mean(1)], 1),
}
"""What may happen to one module's output on its way into the next."""


class _Step(NamedTuple):
    link: str
    path: str
    arguments: tuple[None, ...]


@dataclass(eq=False)
class Chain:
    net: nn.Module = field(repr=False)
    steps: list[_Step]

    def __call__(self, x: Tensor) -> Tensor:
        for link, path, arguments in self.steps:
            x = self.net.get_submodule(path)(_LINKS[link](x), *arguments)
        return x


@torch.no_grad()
def as_chain(net: nn.Module, images: Tensor) -> Chain | None:
    """A stand-in for `net.forward` that gives the same on `images`, if there is one."""
    given: dict[str, tuple[Any, ...]] = {}
    returned: dict[str, Any] = {}

    def enter(path: str, _module: nn.Module, inputs: tuple[Any, ...]) -> None:
        given.setdefault(path, inputs)

    def leave(path: str, _module: nn.Module, _inputs: object, output: Any) -> None:
        returned.setdefault(path, output)

    with ExitStack() as hooks:
        for path in _parts(net):
            module = net.get_submodule(path)
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, path)))
            hooks.enter_context(module.register_forward_hook(partial(leave, path)))
        wanted = run(net, images)
    with suppress(Exception):  # Whatever does not fit the pattern.
        chain, x = Chain(net, []), images
        for path, (first, *others) in given.items():
            link = next(name for name in _LINKS if _leads_to(name, x, first))
            chain.steps.append(_Step(link, path, (None,) * len(others)))
            x = returned[path]
        if torch.equal(chain(images), wanted):
            return chain
    return None


def _parts(module: nn.Module, prefix: str = "") -> list[str]:
    """The blocks in the module's lists, and the largest modules that hold no such list."""
    paths = []
    for name, child in module.named_children():
        opened = any(isinstance(inner, nn.ModuleList) for inner in child.modules())
        if opened and not isinstance(module, nn.ModuleList):
            paths += _parts(child, f"{prefix}{name}.")
        else:
            paths.append(prefix + name)
    return paths


def _leads_to(link: str, output: Tensor, following: Tensor) -> bool:
    with suppress(IndexError):
        return torch.equal(_LINKS[link](output), following)
    return False
