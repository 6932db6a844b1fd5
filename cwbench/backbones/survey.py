"""What one forward pass shows of a network."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from cwbench.nn.capture import evaluating
from cwbench.support.errors import UserError

USUAL_SIZE = 224
_COMMON_SIZES = (USUAL_SIZE, 32, 64, 96, 128, 256, 299, 384, 448, 512, 28)

Shape = tuple[int, ...]


@dataclass
class Survey:
    outputs: dict[str, list[Shape | None]]
    """For each module that ran, in order, the shape of each call's output; None for no tensor."""
    head: str | None
    """The Linear whose output is the network's."""
    classes: int

    def is_site(self, path: str) -> bool:
        shapes = self.outputs.get(path, [])
        return len(shapes) == 1 and shapes[0] is not None


def survey(net: nn.Module, size: int) -> Survey:
    outputs: dict[str, list[Shape | None]] = {}
    last_linear: list[tuple[str, Tensor]] = []

    def note(path: str, module: nn.Module, inputs: object, output: object) -> None:
        shape = tuple(output.shape) if isinstance(output, Tensor) else None
        outputs.setdefault(path, []).append(shape)
        if isinstance(module, nn.Linear) and isinstance(output, Tensor):
            last_linear[:] = [(path, output.clone())]

    with ExitStack() as hooks:
        for path, module in net.named_modules():
            if path:
                hooks.enter_context(module.register_forward_hook(partial(note, path)))
        logits = _run(net, size)
    head = next((path for path, output in last_linear if torch.equal(output, logits)), None)
    return Survey(outputs, head, logits.shape[1])


def demanded_size(net: nn.Module) -> int | None:
    """The input size that a user's network is tied to, found by trial; None if it takes others."""
    failures = []
    for size in _COMMON_SIZES:
        try:
            _run(net, size)
        except UserError as error:
            failures.append(error)
            continue
        try:
            _run(net, size + 32)
        except UserError:
            return size
        return size if failures else None
    raise UserError(f"{failures[0]} If it needs a certain size, set its attribute `input_size`.")


def _run(net: nn.Module, size: int) -> Tensor:
    # Two images, since `squeeze()` treats a single one differently.
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    device = next(net.parameters(), images).device
    try:
        with evaluating(net), torch.no_grad(), torch.random.fork_rng(devices=[]):
            logits = net(images.to(device))
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"The network fails on RGB images of {size} px: {cause}.") from error
    # At the wrong size, `view(-1, features)` makes more rows and raises nothing.
    if not isinstance(logits, Tensor) or logits.dim() != 2 or len(logits) != 2:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UserError(
            f"The network must return logits of shape (images, classes), "
            f"but for 2 images of {size} px it returns {found}."
        )
    return logits
