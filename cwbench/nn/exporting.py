"""Concept scores as a second output of a network."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from cwbench.nn.axes import ConceptAxes
from cwbench.nn.layer import ConceptWhitening


class Scored(nn.Module):
    """Gives `net`'s output and `score` of the output of its module at `path`, in one pass."""

    def __init__(self, net: nn.Module, path: str, score: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.net, self.path, self.score, self.training = net, path, score, net.training

    def forward(self, inputs: Any) -> tuple[Any, Tensor]:
        scores: list[Tensor] = []

        def hook(_module: nn.Module, _inputs: object, output: Tensor) -> None:
            # At once, before an in-place ReLU reaches the output.
            scores.append(self.score(output))

        with self.net.get_submodule(self.path).register_forward_hook(hook):
            output = self.net(inputs)
        return output, scores[0]


def with_scores(net: nn.Module, path: str | None = None) -> nn.Module:
    """A module on `net`'s own weights that returns its logits and its (n, k) concept scores.

    It exports with `torch.export`. `net` comes from `convert`, `replace`, `insert` or
    `cwbench.load`. `path` chooses among several sites.
    """
    if path is None and callable(own := getattr(net, "with_scores", None)):
        return own()
    kinds = ConceptAxes | ConceptWhitening
    sites = {name: site for name, site in net.named_modules() if isinstance(site, kinds)}
    if path is None and len(sites) == 1:
        (path,) = sites
    if path is None or path not in sites:
        raise ValueError(
            f"Name a site with concepts. The network has: {', '.join(sites) or 'none'}."
        )
    site = sites[path]
    return Scored(net, f"{path}.axes" if isinstance(site, ConceptAxes) else path, site.scores)
