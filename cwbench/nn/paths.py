"""Find and exchange the module at a dotted path."""

from difflib import get_close_matches

from torch import nn


def module_at(net: nn.Module, path: str) -> nn.Module:
    paths = {name: module for name, module in net.named_modules(remove_duplicate=False) if name}
    if path not in paths:
        nearest = ", ".join(get_close_matches(path, paths, cutoff=0)) or "none"
        raise ValueError(f"The network has no module {path!r}. Nearest: {nearest}.")
    return paths[path]


def put_at(net: nn.Module, path: str, module: nn.Module) -> None:
    parent, _, name = path.rpartition(".")
    setattr(net.get_submodule(parent), name, module)
