"""Cutting a network in two before a site, so that the frozen prefix need run only once."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from operator import attrgetter

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.conv import _ConvNd

from cwbench.backbones.outputs import adapter_of
from cwbench.nn.capture import evaluating


def split(
    net: nn.Module, path: str, example: Tensor, *, or_inside: bool = True
) -> tuple[nn.Module, nn.Module]:
    """`(prefix, suffix)` with `suffix(prefix(x)) == net(x)`, checked on the images `example`.

    The cut is the last point that only one tensor crosses and that leaves `suffix` a convolution or
    linear layer before the site, `or_inside` it. Both halves hold `net`'s own modules under the
    same paths, in containers of their own. Without a cut, the answer is `(nn.Identity(), net)`.
    """
    net.get_submodule(path)
    halves = None
    # Tracing runs the network's code on stand-ins, where anything may go wrong.
    with evaluating(net), torch.no_grad(), suppress(Exception):
        halves = next(_splits(net, path, example, or_inside), None)
    if halves is None:
        return nn.Identity(), net
    for container in {module for half in halves for module in half.modules()} - set(net.modules()):
        container.training = net.training
    return halves


def _splits(
    net: nn.Module, path: str, example: Tensor, or_inside: bool
) -> Iterator[tuple[nn.Module, nn.Module]]:
    graph, parts = _trace(net, path)
    nodes = list(graph.nodes)
    for cut, crossing in _cuts(nodes, parts, path, or_inside):
        prefix = fx.GraphModule(parts, _prefix(nodes[:cut], crossing), "Prefix")
        suffix = fx.GraphModule(parts, _suffix(nodes[cut:], crossing), "Suffix")
        if _independent(prefix, suffix) and _faithful(net, prefix, suffix, path, example):
            yield prefix, suffix


class _Caller(nn.Module):
    """Calls the network with images alone, so that its optional arguments keep their defaults."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)


class _Tracer(fx.Tracer):
    """Opens only the modules around the site, and plain sequences. The rest keep their own code."""

    proxy_buffer_attributes = True

    def __init__(self, site: str) -> None:
        super().__init__()
        self.site = site

    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        around = self.site.startswith(f"{path}.")
        return path == self.site or not (around or type(module) is nn.Sequential)


def _trace(net: nn.Module, path: str) -> tuple[fx.Graph, dict[str, object]]:
    """The network's graph, and the modules and tensors that it names."""
    graphs = []
    for training in (True, False):
        caller = _Caller(net).train(training)
        with torch.random.fork_rng(devices=[]):
            graphs.append(_Tracer(f"net.{path}").trace(caller))
        if adapter_of(net):
            _drop_unused(graphs[-1])
    in_training, graph = graphs
    if _wiring(in_training) != _wiring(graph):
        raise fx.proxy.TraceError("The graph would fix the training flag.")
    parts = {}
    for node in graph.nodes:
        if node.op in ("call_module", "get_attr"):
            part = attrgetter(node.target)(caller)
            node.target = node.target.removeprefix("net.")
            parts[node.target] = part
    return graph, parts


def _wiring(graph: fx.Graph) -> str:
    """The graph without its nodes' names, which count the nodes that were dropped."""
    index = {node: f"%{position}" for position, node in enumerate(graph.nodes)}
    return str([(n.target, fx.map_arg((n.args, n.kwargs), index.__getitem__)) for n in index])


def _drop_unused(graph: fx.Graph) -> None:
    """Auxiliary heads and other outputs, which would keep tensors alive across every cut."""
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


def _cuts(
    nodes: list[fx.Node], parts: dict[str, object], path: str, or_inside: bool
) -> Iterator[tuple[int, fx.Node]]:
    """Each index at which `suffix` could start, last first, with the one value that crosses it."""
    last_weights = 0
    for index, node in enumerate(nodes):
        module = parts[str(node.target)] if node.op == "call_module" else None
        inside = module.modules() if isinstance(module, nn.Module) else ()
        at_site = node.op == "call_module" and node.target == path
        if (or_inside or not at_site) and any(isinstance(m, _ConvNd | nn.Linear) for m in inside):
            last_weights = index
        if at_site:
            break
    else:
        return
    position = {node: index for index, node in enumerate(nodes)}
    last_use = {node: max((position[user] for user in node.users), default=0) for node in nodes}
    for cut in range(last_weights, 1, -1):
        live = [node for node in nodes[:cut] if last_use[node] >= cut]
        if len(live) == 1:
            yield cut, live[0]


def _prefix(nodes: list[fx.Node], crossing: fx.Node) -> fx.Graph:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[crossing])
    return graph


def _suffix(nodes: list[fx.Node], crossing: fx.Node) -> fx.Graph:
    graph = fx.Graph()
    # The input is a cached tensor, which an in-place layer must not reach.
    copies = {crossing: graph.call_method("clone", (graph.placeholder("x"),))}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return graph


def _independent(prefix: nn.Module, suffix: nn.Module) -> bool:
    """Training `suffix` must not change `prefix` through tied weights or statistics."""
    return {*prefix.parameters(), *prefix.buffers()}.isdisjoint(
        {*suffix.parameters(), *suffix.buffers()}
    )


def _faithful(net: nn.Module, prefix: nn.Module, suffix: nn.Module, path: str, x: Tensor) -> bool:
    """Whether `prefix` gives a row for each image, and `suffix` then computes what `net` does."""
    middle = prefix(x.clone())
    if not isinstance(middle, Tensor) or middle.shape[:1] != x.shape[:1]:
        return False
    if len(x) > 1 and len(prefix(x[:1].clone())) != 1:
        return False
    seen: list[Tensor] = []
    with ExitStack() as hooks:
        # The logits alone prove nothing while the head is zero, so watch what leads to them too.
        for module in suffix.modules():
            if isinstance(module, nn.Linear):
                hook = module.register_forward_pre_hook(lambda _, args: seen.extend(args))
                hooks.enter_context(hook)
        site = net.get_submodule(path)
        hooks.enter_context(site.register_forward_hook(lambda _, __, out: seen.append(out.clone())))
        seen.append(net(x.clone()))
        half = len(seen)
        seen.append(suffix(middle))
    return len(seen) == 2 * half and all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5)
        for a, b in zip(seen[:half], seen[half:], strict=True)
    )
