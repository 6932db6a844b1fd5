"""How concepts are read from the maps at a site."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from cwbench.nn import Activation, activation

View = Literal["pooled", "cells", "flat"]


def viewed(maps: Tensor, view: View) -> Tensor:
    """Maps (n, d, h, w) as `pooled` (n, d), as `cells` (n, d, h, w) or as `flat` (n, d·h·w)."""
    if view == "pooled":
        return maps.mean((2, 3))
    return maps.flatten(1) if view == "flat" else maps


class Readout(nn.Module):
    """Scores k concepts from maps; a higher score means more of the concept.

    Args:
        scorer: (k, d) directions, or any module or function from a batch in the view to (n, k).
        view: what the scorer takes. None: the view that the method declared.
        activation: turns a direction's map into one score, in the `cells` view.
        oracle: the rows are candidates, any number of them, and the harness picks the best for
            each concept on the test set. The leaderboard marks such a result.
    """

    directions: Tensor | None

    def __init__(
        self,
        scorer: Tensor | Callable[[Tensor], Tensor],
        *,
        view: View | None = None,
        activation: Activation = "max-pool-mean",
        oracle: bool = False,
    ) -> None:
        super().__init__()
        self.view, self.activation, self.oracle = view, activation, oracle
        self.scorer = scorer if callable(scorer) else None
        directions = None if callable(scorer) else torch.as_tensor(scorer).detach().float()
        self.register_buffer("directions", directions)

    def forward(self, maps: Tensor) -> Tensor:
        """(n, d, h, w) → (n, k)."""
        x = viewed(maps, self.view or "pooled")
        if self.scorer is not None:
            # A copy, since the other methods score the same batch.
            return self.scorer(x.clone())
        projections = torch.einsum("nd...,kd->nk...", x, self.directions)
        return activation(projections, self.activation) if self.view == "cells" else projections


class SideBySide(nn.Module):
    """Readouts that were fitted one concept at a time, as one."""

    def __init__(self, readouts: Sequence[Readout]) -> None:
        super().__init__()
        self.readouts = nn.ModuleList(readouts)

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([readout(maps) for readout in self.readouts], 1)


def heat_maps(readout: Callable[[Tensor], Tensor], maps: Tensor) -> Tensor:
    """Each cell's evidence for each concept: (n, d, h, w) → (n, k, h, w)."""
    n, d, h, w = maps.shape
    if isinstance(readout, SideBySide):
        return torch.cat([heat_maps(part, maps) for part in readout.readouts], 1)
    if isinstance(readout, Readout) and readout.view == "flat" and readout.directions is not None:
        return torch.einsum("ndhw,kdhw->nkhw", maps, readout.directions.reshape(-1, d, h, w))
    # The score that the image would get if all its cells were like this one.
    cells = [
        readout(cell[..., None, None].expand(n, d, h, w)) for cell in maps.flatten(2).unbind(2)
    ]
    return torch.stack(cells, 2).view(n, -1, h, w)
