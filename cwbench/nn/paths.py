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
    """A module with weights is exchanged under all its names, since `forward` may use any."""
    old = net.get_submodule(path)
    # One activation at two places of a Sequential is two layers.
    for name in paths_of(net, old) if old.state_dict() else [path]:
        parent, _, child = name.rpartition(".")
        setattr(net.get_submodule(parent), child, module)


def paths_of(net: nn.Module, module: nn.Module) -> list[str]:
    """Each path to `module`, but only one through any parent's attribute."""
    found: dict[tuple[nn.Module, str], str] = {}
    for path, other in net.named_modules(remove_duplicate=False):
        if other is module and path:
            parent, _, child = path.rpartition(".")
            found.setdefault((net.get_submodule(parent), child), path)
    return list(found.values())
