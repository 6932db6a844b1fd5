"""Named, whitened axes inside a trained network, which leave its function as it was."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from cwbench.nn.activations import Activation, activation, check_activation
from cwbench.nn.capture import Run, evaluating, output_at
from cwbench.nn.equivalence import put_checked
from cwbench.nn.layout import as_maps, from_maps
from cwbench.nn.loaders import inputs_from
from cwbench.nn.moments import population_moments
from cwbench.nn.names import NamedAxes, check_concepts
from cwbench.nn.paths import module_at, put_at
from cwbench.nn.precision import full_precision, precise
from cwbench.nn.products import transform


class Axes(nn.Module):
    """a = QᵀW(y − mean) on maps (n, d, h, w), in float32 or better."""

    mean: Tensor
    whitening: Tensor
    rotation: Tensor
    to_axes: Tensor
    from_axes: Tensor

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(num_features))
        for name in ("whitening", "rotation", "to_axes", "from_axes"):
            self.register_buffer(name, torch.eye(num_features))

    def forward(self, maps: Tensor) -> Tensor:
        with full_precision(maps):
            # W is ill conditioned, so folding the mean into a bias would show in the logits.
            centred = precise(maps) - self.mean[:, None, None]
            matrix = self.to_axes.to(centred.dtype)
            return transform(centred, matrix, matrix.new_zeros(len(matrix)))

    def undo(self, a: Tensor) -> Tensor:
        """The maps y that give `a`."""
        with full_precision(a):
            a = precise(a)
            return transform(a, self.from_axes.to(a.dtype), self.mean.to(a.dtype))

    def update(self, whitening: Tensor, rotation: Tensor) -> None:
        """Set W and Q, and with them QᵀW and its inverse, which are worked out in float64."""
        self.whitening.copy_(whitening)
        self.rotation.copy_(rotation)
        self.to_axes.copy_(self.rotation.double().mT @ self.whitening.double())
        self.from_axes.copy_(self.to_axes.double().inverse())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        # The mean of two models' inverses does not invert the mean of their matrices.
        if not self.to_axes.is_meta:
            inverse = self.to_axes.cpu().double().inverse().to(self.from_axes)
            if (inverse - self.from_axes).abs().max() > 1e-4 * inverse.abs().max():
                self.from_axes.copy_(inverse)


class ConceptAxes(NamedAxes):
    """Passes a module's output into whitened, rotated axes and back. Made by `convert`.

    The output of the submodule `axes` is a = QᵀW(y − mean), laid out (n, d, h, w). The network
    goes on from that tensor, so a hook that changes it changes the prediction. With g axes a
    concept, concept j owns axes j·g to (j+1)·g − 1. Training changes neither W nor Q.

    With `split_signs`, y's positive and negative parts are separate channels, so there are 2d axes.
    An axis can then weigh how strongly a filter fires, which a mean over space would cancel out.
    """

    def __init__(
        self,
        inner: nn.Module,
        num_features: int,
        concepts: Sequence[str],
        *,
        axes_per_concept: int = 1,
        activation: Activation = "mean",
        channel_dim: int | None = None,
        shrinkage: float = 1e-3,
        split_signs: bool = False,
    ) -> None:
        super().__init__(num_features, concepts, axes_per_concept)
        if not 0 < shrinkage < torch.inf:
            raise ValueError(f"shrinkage must be positive, got {shrinkage}.")
        self.axes_per_concept = axes_per_concept
        self.activation = check_activation(activation)
        self.channel_dim = channel_dim
        self.shrinkage = shrinkage
        self.inner = inner
        self.split_signs = split_signs
        self.axes = Axes(2 * num_features if split_signs else num_features)
        self.training = self.axes.training = inner.training

    @property
    def mean(self) -> Tensor:
        """(d,)"""
        return self.axes.mean

    @property
    def whitening(self) -> Tensor:
        """W, (d, d). Read only: `calibrate` changes it."""
        return self.axes.whitening

    @property
    def rotation(self) -> Tensor:
        """Q, (d, d): its columns are the axes in whitened space. Read only: see `set_axes`."""
        return self.axes.rotation

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        y = self.inner(*args, **kwargs)
        restored = self.axes.undo(self.axes(self._maps(y)))
        if self.split_signs:
            restored = torch.sub(*restored.chunk(2, dim=1))
        output = from_maps(restored, y, self.channel_dim).to(y.dtype)
        # The next layer may call `view`.
        return output.contiguous() if y.is_contiguous() else output

    def scores(self, a: Tensor) -> Tensor:
        """Each concept's mean activation over its axes, (n, k), from the output of `axes`."""
        k, g = len(self.concepts), self.axes_per_concept
        return activation(a[:, : k * g], self.activation).unflatten(1, (k, g)).mean(2)

    @torch.no_grad()
    def set_axes(self, columns: Tensor) -> None:
        """Make these orthonormal columns (d, k·g), in whitened space, the first columns of Q."""
        shape = (len(self.mean), len(self.concepts) * self.axes_per_concept)
        if columns.shape != shape:
            raise ValueError(f"Expected columns of shape {shape}, got {tuple(columns.shape)}.")
        columns = columns.double()
        if not torch.allclose(columns.mT @ columns, torch.eye(shape[1]).to(columns), atol=1e-3):
            raise ValueError("The columns must be orthonormal.")
        rotation, triangle = torch.linalg.qr(columns, mode="complete")
        rotation[:, : shape[1]] *= triangle.diagonal().sign()
        self.axes.update(self.whitening, rotation)

    def calibrate(self, run: Run, batches: Iterable[Any]) -> None:
        """Estimate the mean and W again from batches of `run`'s inputs, in eval mode. Q is kept."""
        batches = inputs_from(batches, run)
        with evaluating(run):
            outputs = (self._maps(output_at(run, self.inner, batch)) for batch in batches)
            self._whiten(*population_moments(outputs))

    def extra_repr(self) -> str:
        return f"{self.num_features}, {list(self.concepts)}, {self.axes_per_concept} each"

    def _whiten(self, mean: Tensor, covariance: Tensor) -> None:
        values, vectors = torch.linalg.eigh(covariance)
        values = values.clamp(min=0)
        if values.mean() <= 1e-12 * mean.square().mean():
            raise ValueError("The module's output never varies on these batches: give it more.")
        deviations = (values + self.shrinkage * values.mean()).sqrt()
        self.axes.mean.copy_(mean)
        self.axes.update(vectors / deviations @ vectors.mT, self.rotation)

    def _maps(self, y: Tensor) -> Tensor:
        maps = as_maps(y, self.channel_dim)
        if maps.shape[1] != self.num_features:
            raise ValueError(
                f"Expected {self.num_features} channels, but the module gave {tuple(y.shape)}: "
                "check num_features and channel_dim."
            )
        if not self.split_signs:
            return maps
        positive = maps.relu()
        return torch.cat([positive, positive - maps], 1)


def convert(
    net: nn.Module,
    path: str,
    concepts: Sequence[str],
    batches: Iterable[Any] | None = None,
    *,
    num_features: int | None = None,
    axes_per_concept: int = 1,
    activation: Activation = "mean",
    channel_dim: int | None = None,
    shrinkage: float = 1e-3,
    split_signs: bool = False,
) -> ConceptAxes:
    """Wrap the module at `path` in `ConceptAxes`, and return those. The logits stay the same.

    Args:
        net: changed in place, unless there is an error.
        path: of a module that returns maps (n, d, h, w), tokens (n, t, d) or vectors (n, d).
        concepts: the names of the first axes.
        batches: inputs of `net`, or a `DataLoader`, from which the mean and W are estimated. The
            output on the first is checked against the original's. Without them, W = I until the
            site is loaded or calibrated.
        num_features: d. Needed only without batches.
        axes_per_concept: how many axes each concept owns.
        activation: how a map becomes one score.
        channel_dim: where d is, if elsewhere: -1 for maps (n, h, w, d).
        shrinkage: the share of the mean eigenvalue that is added to the covariance's diagonal.
        split_signs: whiten the output's positive and negative parts as 2d separate channels.
    """
    path = _through_sites(net, path)
    inner = module_at(net, path)
    if any(inner in (site, site.inner, site.axes) for site in _sites(net).values()):
        raise ValueError(f"{path!r} is already converted: revert() the network first.")
    concepts = check_concepts(concepts)
    first: list[Tensor] = []
    inputs: list[Any] = []
    if batches is not None:
        batches = inputs_from(batches, net)
        inputs = list(islice(batches, 1))
        if not inputs:
            raise ValueError("There are no batches to calibrate on.")
        with evaluating(net), torch.no_grad():
            first = [as_maps(output_at(net, inner, inputs[0]), channel_dim)]
        batches = chain(inputs, batches)
        num_features = num_features or first[0].shape[1]
    if num_features is None:
        raise ValueError("Pass batches to calibrate on, or else num_features.")
    site = ConceptAxes(
        inner,
        num_features,
        concepts,
        axes_per_concept=axes_per_concept,
        activation=activation,
        channel_dim=channel_dim,
        shrinkage=shrinkage,
        split_signs=split_signs,
    )
    for like in (*first, *inner.parameters(), *net.parameters())[:1]:
        site.axes.to(like.device, precise(like).dtype)
        site.axis_names = site.axis_names.to(like.device)
    if batches is None:
        put_at(net, path, site)
    else:
        site.calibrate(net, batches)
        put_checked(net, path, site, inputs[0])
    return site


def revert(net: nn.Module) -> None:
    """Undo every `convert` in place, which restores the original keys of the state dict."""
    # Deepest first, so that the paths of the rest stay valid.
    for path, site in reversed(_sites(net).items()):
        put_at(net, path, site.inner)


def _sites(net: nn.Module) -> dict[str, ConceptAxes]:
    modules = net.named_modules(remove_duplicate=False)
    return {path: module for path, module in modules if path and isinstance(module, ConceptAxes)}


def _through_sites(net: nn.Module, path: str) -> str:
    """Where a path of the original network leads now that some of its modules are wrapped."""
    for site in _sites(net):
        rest = path.removeprefix(f"{site}.")
        if rest != path and rest.partition(".")[0] not in ("inner", "axes"):
            path = f"{site}.inner.{rest}"
    return path
