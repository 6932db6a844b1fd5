"""A network together with the site and the readout of its concepts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cwbench.nn import as_maps, from_maps, output_at
from cwbench.nn.capture import evaluating
from cwbench.nn.exporting import Scored
from cwbench.nn.layout import channel_dim_at


@dataclass(frozen=True)
class Layout:
    """All that a method needs in order to build its modules."""

    concepts: tuple[str, ...]
    classes: int
    input_shape: tuple[int, ...]
    """Of one input of `net`."""

    @torch.no_grad()
    def at(self, net: nn.Module, layer: str) -> tuple[int, int | None]:
        """The number of channels that a module puts out, and their `channel_dim` for `as_maps`."""
        if layer not in dict(net.named_modules()):
            raise ValueError(f"{layer!r} is not in the part of the network that is trained.")
        example = next(net.parameters()).new_zeros(2, *self.input_shape)
        with evaluating(net):
            output = output_at(net, net.get_submodule(layer), example)
        dim = channel_dim_at(net, layer, output)
        return as_maps(output, dim).shape[1], dim


class ConceptModel(nn.Module):
    """`readout` maps the output of `net`'s module `layer`, as (n, d, h, w), to (n, k) scores.

    A `Readout` also says how to edit the concepts. A bare function is edited along its gradient.
    """

    def __init__(self, net: nn.Module, layer: str, readout: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.net, self.layer, self.readout = net, layer, readout

    def forward(self, inputs: Tensor) -> Tensor:
        """The class logits."""
        return self.net(inputs)

    def maps(self, inputs: Tensor) -> Tensor:
        """The site's output, (n, d, h, w). The layers after it are not run."""
        return self._as_maps(output_at(self.net, self.net.get_submodule(self.layer), inputs))

    def scores(self, inputs: Tensor) -> Tensor:
        """The concept scores, (n, k). Captum's attributions take this as their forward function."""
        return self.readout(self.maps(inputs))

    def with_scores(self) -> nn.Module:
        """A module that gives the logits and the scores in one pass, and exports."""
        scored = Scored(self.net, self.layer, self._score_output)
        scored.readout = self.readout  # type: ignore[assignment]
        return scored

    @contextmanager
    def editing(self, edit: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Within the block, the network goes on from `edit(maps)` in place of the site's maps."""

        def hook(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
            dim = channel_dim_at(self.net, self.layer, output)
            # The clone keeps the next in-place ReLU away from what `edit` holds on to.
            return from_maps(edit(as_maps(output, dim)), output, dim).clone()

        with self.net.get_submodule(self.layer).register_forward_hook(hook):
            yield

    def frozen_statistics(self) -> AbstractContextManager[None]:
        """Evaluation mode for a while, so that concept examples leave no trace in the averages."""
        return evaluating(self)

    def _as_maps(self, output: Tensor) -> Tensor:
        return as_maps(output, channel_dim_at(self.net, self.layer, output))

    def _score_output(self, output: Tensor) -> Tensor:
        return self.readout(self._as_maps(output))
