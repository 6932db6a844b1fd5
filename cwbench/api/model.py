"""A network together with the site and the readout of its concepts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from cwbench.nn import as_maps, from_maps, output_at


def channel_dim(output: Tensor) -> int | None:
    """-1 for maps laid out (n, h, w, d). The harness's images are square, so the shape tells."""
    shape = output.shape
    return -1 if len(shape) == 4 and shape[1] == shape[2] != shape[3] > 1 else None


@dataclass(frozen=True)
class Layout:
    """All that a method needs in order to build its modules."""

    concepts: tuple[str, ...]
    classes: int
    channels: int
    channel_dim: int | None = None


class ConceptModel(nn.Module):
    """`readout` maps the output of `net`'s module `layer`, as (n, d, h, w), to (n, k) scores."""

    def __init__(self, net: nn.Module, layer: str, readout: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.net, self.layer, self.readout = net, layer, readout

    def forward(self, inputs: Tensor) -> Tensor:
        """The class logits."""
        return self.net(inputs)

    def maps(self, inputs: Tensor) -> Tensor:
        """The site's output, (n, d, h, w). The layers after it are not run."""
        output = output_at(self.net, self.net.get_submodule(self.layer), inputs)
        return as_maps(output, channel_dim(output))

    def scores(self, inputs: Tensor) -> Tensor:
        """The concept scores, (n, k). Captum's attributions take this as their forward function."""
        return self.readout(self.maps(inputs))

    @contextmanager
    def editing(self, edit: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Within the block, the network goes on from `edit(maps)` in place of the site's maps."""

        def hook(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
            dim = channel_dim(output)
            # The clone keeps the next in-place ReLU away from what `edit` holds on to.
            return from_maps(edit(as_maps(output, dim)), output, dim).clone()

        with self.net.get_submodule(self.layer).register_forward_hook(hook):
            yield

    @contextmanager
    def frozen_statistics(self) -> Iterator[None]:
        """Evaluation mode for a while, so that concept examples leave no trace in the averages."""
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode
