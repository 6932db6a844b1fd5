"""Remove the cost of Concept Whitening from inference."""

import copy
import inspect
from collections import Counter

import torch
from torch import Tensor, fx, nn

from cwbench.nn.axes import revert
from cwbench.nn.layer import ConceptWhitening
from cwbench.nn.layout import as_maps, from_maps
from cwbench.nn.paths import put_at


class Pointwise(nn.Conv2d):
    """A 1×1 convolution that, like the layer it replaces, also takes vectors (n, d)."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            return super().forward(x)
        return from_maps(super().forward(as_maps(x)), x)


@torch.no_grad()
def fold(net: nn.Module) -> nn.Module:
    """A copy in eval mode with the same logits and no `ConceptWhitening` or `ConceptAxes`.

    A layer is merged into the convolution before it if nothing else reads that convolution, and
    otherwise becomes a 1×1 convolution. `ConceptAxes` change nothing, so they are dropped.
    """
    net = copy.deepcopy(net).eval()
    if isinstance(net, ConceptWhitening):
        return _pointwise(net)
    revert(net)
    sources = _private_convolutions(net)
    for path, layer in list(net.named_modules(remove_duplicate=False)):
        if isinstance(layer, ConceptWhitening):
            if layer in sources:
                _merge(sources[layer], layer)
            put_at(net, path, nn.Identity() if layer in sources else _pointwise(layer))
    return net.eval()


def _merge(conv: nn.Conv2d, layer: ConceptWhitening) -> None:
    matrix, bias = layer._affine(torch.float64)
    if conv.bias is not None:
        bias = bias + matrix @ conv.bias.double()
    weight = (matrix @ conv.weight.double().flatten(1)).view(conv.weight.shape)
    # New parameters, since the old ones may be shared with another convolution.
    conv.weight = nn.Parameter(torch.empty_like(conv.weight).copy_(weight))
    conv.bias = nn.Parameter(bias.to(conv.weight.dtype))


def _pointwise(layer: ConceptWhitening) -> nn.Module:
    matrix, bias = layer._affine(torch.float64)
    conv = Pointwise(layer.num_features, layer.num_features, 1, device="meta")
    conv.weight = nn.Parameter(matrix[:, :, None, None].to(layer.rotation.dtype))
    conv.bias = nn.Parameter(bias.to(layer.rotation.dtype))
    return conv.eval()


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        return isinstance(module, ConceptWhitening) or super().is_leaf_module(module, path)


def _private_convolutions(net: nn.Module) -> dict[nn.Module, nn.Conv2d]:
    """For each layer that has one, the plain convolution that feeds it and nothing else."""
    parameters = inspect.signature(net.forward).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    try:
        # Optional arguments may change the wiring, so trace with them and without.
        given, omitted = (_Tracer().trace(net, fixed) for fixed in ({}, defaults))
    except Exception:
        # Tracing runs the user's code, which can fail in any way. No merge is then provably safe.
        return {}
    return dict(_sources(net, given).items() & _sources(net, omitted).items())


def _sources(net: nn.Module, graph: fx.Graph) -> dict[nn.Module, nn.Conv2d]:
    nodes = graph.nodes
    called = {node: net.get_submodule(node.target) for node in nodes if node.op == "call_module"}
    uses = Counter(called.values())
    uses.update(net.get_submodule(n.target.rpartition(".")[0]) for n in nodes if n.op == "get_attr")
    sources: dict[nn.Module, nn.Conv2d] = {}
    for node, layer in called.items():
        if not isinstance(layer, ConceptWhitening):
            continue
        (source,) = node.all_input_nodes
        conv = called.get(source)
        if (
            type(conv) is nn.Conv2d
            and conv.groups == 1
            and len(source.users) == uses[conv] == uses[layer] == 1
            and not (conv._forward_hooks or conv._forward_pre_hooks)
        ):
            sources[layer] = conv
    return sources
