"""How a method reads its concepts from the feature maps at a site, and how it edits them."""

import copy
from collections.abc import Callable, Sequence
from typing import Literal, cast

import torch
from torch import Tensor, nn

from cwbench.nn import Activation, activation

View = Literal["pooled", "cells", "flat"]

_MOST_EDIT_STEPS = 12
_EDIT_TOLERANCE = 1e-3


def viewed(maps: Tensor, view: View) -> Tensor:
    """Maps (n, d, h, w) as `pooled` (n, d), as `cells` (n, d, h, w) or as `flat` (n, d·h·w)."""
    if view == "pooled":
        return maps.mean((2, 3))
    return maps.flatten(1) if view == "flat" else maps


def applied(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A method's `function` of `x`. It gets a copy, since the other methods score the same batch.

    A module has been moved to `x`'s device. The tensors that a plain function holds cannot be, so
    one that fails there is given the batch on the CPU.
    """
    try:
        result = function(x.clone())
    except Exception as error:
        if x.is_cpu or isinstance(function, nn.Module) or isinstance(error, torch.OutOfMemoryError):
            raise
        result = function(x.cpu())
    # The harness has its own words for a result that is no tensor.
    return result.to(x.device) if isinstance(result, Tensor) else result


class Readout(nn.Module):
    """Reads k concepts from feature maps, and writes them. A higher score is more of the concept.

    To edit in a way of your own, subclass it and override `cell_scores` and `edit`.

    Args:
        scorer: (k, d) read vectors; (k, g, d) if a concept has g axes, whose mean is its score; or
            any module or function from a batch in the view to (n, k).
        view: what the scorer takes. None: the view that the method declared.
        activation: turns a read vector's map into one score, in the `cells` view.
        oracle: the rows are candidates, any number of them, and the harness picks the best for
            each concept on the test set. The leaderboard marks such a result.
        write: the vectors along which an edit moves each cell, (k, d) or (k, g, d), of any length.
            None: along the read vectors, or the gradient of a scorer that is not linear.
            False: the concepts cannot be edited.
        space: the representation in which similarity and axis correlation are measured, as an
            (e, d) matrix or a function from maps to (n, e, h, w). None: the site's output.
    """

    directions: Tensor | None
    write: Tensor | None
    space_matrix: Tensor | None

    def __init__(
        self,
        scorer: Tensor | Callable[[Tensor], Tensor],
        *,
        view: View | None = None,
        activation: Activation = "max-pool-mean",
        oracle: bool = False,
        write: Tensor | Literal[False] | None = None,
        space: Tensor | Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.view, self.activation, self.oracle = view, activation, oracle
        self.read_only = write is False
        self.scorer = scorer if callable(scorer) else None
        self.space = space if callable(space) else None
        for name, given in (("directions", scorer), ("write", write), ("space_matrix", space)):
            absent = given is None or given is False or callable(given)
            self.register_buffer(name, None if absent else torch.as_tensor(given).detach().float())

    @staticmethod
    def of_channels(
        concepts: int, activation: Activation = "mean", axes_per_concept: int = 1
    ) -> "Readout":
        """For a site whose first channels are the concepts' own axes, one concept after another."""
        return _Channels(concepts, activation, axes_per_concept)

    @property
    def has_own_space(self) -> bool:
        return self.space is not None or self.space_matrix is not None

    def forward(self, maps: Tensor) -> Tensor:
        """(n, d, h, w) → (n, k)."""
        x = viewed(maps, self.view or "pooled")
        if self.scorer is not None:
            return applied(self.scorer, x)
        axes = self._axes
        scores = torch.einsum("nd...,kd->nk...", x, axes.flatten(0, 1))
        if self.view == "cells":
            scores = activation(scores, self.activation)
        return scores.unflatten(1, axes.shape[:2]).mean(2)

    def cell_scores(self, maps: Tensor) -> Tensor:
        """Each concept's g axes at each cell: (n, d, h, w) → (n, k, g, h, w)."""
        n, d, h, w = maps.shape
        if self.scorer is None and self.view == "flat":
            return torch.einsum("ndhw,kgdhw->nkghw", maps, self._axes.unflatten(2, (d, h, w)))
        if self.scorer is None:
            return torch.einsum("ndhw,kgd->nkghw", maps, self._axes)
        # The score that the image would get if all its cells were like this one.
        cells = maps.movedim(1, -1).reshape(-1, d, 1, 1)
        if self._ignores_size(cells[:2], h, w):
            scores = self(cells)
        else:
            scores = torch.cat([self(part.expand(-1, d, h, w)) for part in cells.split(n)])
        return scores.view(n, h, w, -1).movedim(-1, 1)[:, :, None]

    def edit(self, maps: Tensor, concepts: Sequence[int], scores: Tensor) -> Tensor:
        """New maps, in which these m concepts have these cell scores, (n, m, g, h, w).

        `scores` may have length 1 in any dimension, to give all images or all cells one value.
        """
        concepts, start = list(concepts), None
        for _ in range(1 if self.scorer is None else _MOST_EDIT_STEPS):
            gaps = scores - self.cell_scores(maps)[:, concepts]
            start = gaps.norm() if start is None else start
            if gaps.norm() <= _EDIT_TOLERANCE * start:
                break
            maps = self._step(maps, concepts, gaps)
        return maps

    def in_space(self, maps: Tensor) -> Tensor:
        """(n, d, h, w) → (n, e, h, w), the method's own representation."""
        if self.space_matrix is not None:
            return torch.einsum("ndhw,ed->nehw", maps, self.space_matrix)
        return maps if self.space is None else applied(self.space, maps)

    def selected(self, rows: list[int]) -> "Readout":
        """A linear readout with only these rows of its read and write vectors."""
        assert self.directions is not None
        chosen = copy.deepcopy(self)
        chosen.directions, chosen.oracle = self.directions[rows], False
        chosen.write = None if self.write is None else self.write[rows]
        return chosen

    @property
    def _axes(self) -> Tensor:
        """The read vectors, (k, g, d)."""
        assert self.directions is not None
        return self.directions if self.directions.ndim == 3 else self.directions[:, None]

    def _step(self, maps: Tensor, concepts: list[int], gaps: Tensor) -> Tensor:
        """A Newton step along the write vectors, for all the concepts at once. Exact if linear."""
        read = self._gradients(maps, concepts)
        write = read if self.write is None else _per_cell(self.write[concepts], maps)
        # Rows of unit length keep a concept with small weights from passing for a singular one.
        lengths = read.norm(dim=-1, keepdim=True).clamp(min=1e-30)
        write = nn.functional.normalize(write, dim=-1)
        duals = torch.linalg.pinv(write @ (read / lengths).mT, atol=1e-6) @ write / lengths
        change = gaps.flatten(1, 2).movedim(1, -1)[..., None, :] @ duals
        return maps + change.squeeze(-2).movedim(-1, 1)

    def _gradients(self, maps: Tensor, concepts: list[int]) -> Tensor:
        """Of the cell scores by their own cells: (..., m·g, d), broadcastable over (n, h, w)."""
        if self.scorer is None:
            return _per_cell(self._axes[concepts], maps)
        with torch.enable_grad():
            leaf = maps.detach().requires_grad_()
            totals = self.cell_scores(leaf)[:, concepts].sum((0, 3, 4)).flatten()
            found = [torch.autograd.grad(total, leaf, retain_graph=True)[0] for total in totals]
        return torch.stack(found, 1).permute(0, 3, 4, 1, 2).nan_to_num()

    @torch.no_grad()
    def _ignores_size(self, cells: Tensor, h: int, w: int) -> bool:
        """Whether a 1×1 map scores as a whole map of such cells does, for h·w times less work."""
        if self.view != "cells":
            return self.view != "flat"
        try:
            return torch.allclose(self(cells), self(cells.expand(-1, -1, h, w)), 1e-3, 1e-4)
        except Exception:  # A plugin's scorer may refuse that size in any way.
            return False


class _Channels(Readout):
    def __init__(self, concepts: int, kind: Activation, axes_per_concept: int) -> None:
        super().__init__(self._mean_activation, view="cells", activation=kind)
        self.shape = concepts, axes_per_concept

    def cell_scores(self, maps: Tensor) -> Tensor:
        return maps[:, : self.shape[0] * self.shape[1]].unflatten(1, self.shape)

    def edit(self, maps: Tensor, concepts: Sequence[int], scores: Tensor) -> Tensor:
        edited = maps.clone()
        self.cell_scores(edited)[:, list(concepts)] = scores.to(maps)
        return edited

    def _mean_activation(self, maps: Tensor) -> Tensor:
        axes = self.cell_scores(maps).flatten(1, 2)
        return activation(axes, self.activation).unflatten(1, self.shape).mean(2)


class SideBySide(Readout):
    """Readouts that were fitted one concept at a time, as one. They must share their space."""

    def __init__(self, readouts: Sequence[Readout]) -> None:
        space = readouts[0].in_space if readouts[0].has_own_space else None
        super().__init__(self._each, view="cells", space=space)
        self.readouts = nn.ModuleList(readouts)
        self.read_only = any(part.read_only for part in readouts)

    @property
    def parts(self) -> list[Readout]:
        return cast(list[Readout], list(self.readouts))

    def cell_scores(self, maps: Tensor) -> Tensor:
        return torch.cat([part.cell_scores(maps) for part in self.parts], 1)

    def _step(self, maps: Tensor, concepts: list[int], gaps: Tensor) -> Tensor:
        """Each edit disturbs the earlier ones a little, which the next round mends."""
        targets = self.cell_scores(maps)[:, concepts] + gaps
        for concept, target in zip(concepts, targets.split(1, 1), strict=True):
            maps = self.parts[concept].edit(maps, [0], target)
        return maps

    def _each(self, maps: Tensor) -> Tensor:
        return torch.cat([part(maps) for part in self.parts], 1)


def as_readout(scorer: Callable[[Tensor], Tensor]) -> Readout:
    """A `ConceptModel`'s readout, which may be a bare function of the maps."""
    return scorer if isinstance(scorer, Readout) else Readout(scorer, view="cells")


def _per_cell(vectors: Tensor, maps: Tensor) -> Tensor:
    """Vectors (m, ..., d) as (m·g, d); vectors over flattened maps as (h, w, m·g, d)."""
    vectors = vectors.flatten(0, -2)
    if vectors.shape[1] == maps.shape[1]:
        return vectors
    return vectors.unflatten(1, maps.shape[1:]).permute(2, 3, 0, 1)
