"""A network trained so that a concept reaches the prediction through its own axis."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from cwbench.nn.axes import ConceptAxes, convert
from cwbench.nn.capture import evaluating, output_at
from cwbench.nn.contrastive import fit_axes
from cwbench.nn.footprints import ClassAdjustment, decided_by_class, with_footprints
from cwbench.nn.layout import as_maps
from cwbench.nn.moments import population_moments
from cwbench.nn.precision import full_precision

_MOST_BLANKED = 14
_CHUNK = 128
_ROUTE_RIDGE = 0.1
_MARGIN_WEIGHT = 0.04
_SHARPNESS = 2
_CONCEPT_WEIGHT, _WHITENESS = 4, 1


class RoutedNetwork(nn.Module):
    """logits = `net` with the concepts blanked at a site + a linear route from their presence.

    The site's output is whitened and rotated, and concept j is read from axis j. The layers after
    the site get zeros on those axes, and on the further ones where the concepts leave a footprint.
    Call `fit_axes` and `fit_route`, then train with `loss` on batches drawn by the route's weights.

    Args:
        net: maps inputs to logits. Its module at `path` is wrapped in `ConceptAxes`, in place.
        path: a site that no skip connection goes round, such as a block's output.
        concepts: the names of the first axes.
        classes: the number of logits.
        num_features: d, the site's channels.
        margin: the lead that `net` is trained to give the true class, with a concept or without.
        balance: how far sampling evens out the classes within each set of concepts, from 0 to 1.
            A shift of the logits in the loss makes up the rest.
        channel_dim: as for `convert`.
    """

    route: Tensor
    class_prior: Tensor
    concept_prior: Tensor
    concept_odds: Tensor
    neutral: Tensor
    scale: Tensor

    def __init__(
        self,
        net: nn.Module,
        path: str,
        concepts: Sequence[str],
        classes: int,
        num_features: int,
        *,
        margin: float = 8,
        balance: float = 0.5,
        channel_dim: int | None = None,
    ) -> None:
        super().__init__()
        if not (margin > 0 and 0 <= balance <= 1):
            raise ValueError(f"Need margin > 0 and balance in [0, 1], got {margin} and {balance}.")
        site = convert(net, path, concepts, num_features=num_features, channel_dim=channel_dim)
        self.net, self.path, self.margin, self.balance = net, path, margin, balance
        self.concepts, k, like = site.concepts, len(site.concepts), site.mean
        # At most a third of the site is given up.
        self.footprint = max(0, min(_MOST_BLANKED, num_features // 3 // k - 1))
        self.gain, self.bias = nn.Parameter(like.new_ones(k)), nn.Parameter(like.new_zeros(k))
        self.register_buffer("scale", like.new_ones(k))
        self.register_buffer("neutral", like.new_zeros(k))
        self.register_buffer("route", like.new_zeros(k, classes))
        self.register_buffer("class_prior", like.new_zeros(classes))
        self.register_buffer("concept_prior", like.new_zeros(k))
        self.register_buffer("concept_odds", like.new_zeros(classes, k))

    @property
    def site(self) -> ConceptAxes:
        site = self.net.get_submodule(self.path)
        assert isinstance(site, ConceptAxes)
        return site

    def forward(self, inputs: Tensor) -> Tensor:
        rest, axes = self._paths(inputs)
        evidence = self._evidence(axes)
        # Sharpened, so that the doubts about k absent concepts do not add up to an effect.
        presence = (_SHARPNESS * (evidence + self.concept_prior)).sigmoid()
        with full_precision(presence):
            return rest + (presence - self.neutral) @ self.route

    def scores(self, inputs: Tensor) -> Tensor:
        """(n, k) log-likelihood ratios of the concepts. The layers after the site are not run."""
        return self._evidence(output_at(self.net, self.site.axes, inputs))

    @torch.no_grad()
    def maps(self, inputs: Tensor) -> Tensor:
        """The site's output before whitening, (n, d, h, w), in eval mode, for `fit_axes`."""
        with evaluating(self):
            return as_maps(output_at(self.net, self.site.inner, inputs), self.site.channel_dim)

    def remove(self, *concepts: str) -> None:
        """Cut these concepts' routes, for good."""
        if unknown := set(concepts) - set(self.concepts):
            raise ValueError(f"Unknown concepts {sorted(unknown)}: use {list(self.concepts)}.")
        self.route[[self.concepts.index(name) for name in concepts]] = 0

    @torch.no_grad()
    def fit_axes(
        self,
        maps: Tensor,
        labels: Tensor,
        classes: Tensor | None = None,
        known: Tensor | None = None,
    ) -> None:
        """Whiten, and place the axes, from examples' `maps`, (n, k) labels and (n,) classes.

        `known` (n, k) is False where an example is neither positive nor negative.
        """
        site, k, device = self.site, len(self.concepts), self.route.device
        labels = labels.bool().to(device)
        known = torch.ones_like(labels) if known is None else known.to(labels)

        def batches() -> Iterator[Tensor]:
            return (batch.to(device) for batch in maps.split(_CHUNK))

        def whitened() -> Iterator[Tensor]:
            return map(site.axes, batches())

        site._whiten(*population_moments(batches(), alone=True))
        site.axes.update(site.whitening, torch.eye(len(site.mean)))
        vectors = torch.cat([batch.mean((2, 3)) for batch in whitened()])
        adjustment = ClassAdjustment(labels, known, None if classes is None else classes.to(device))
        fit_axes(site, adjustment.without_classes(vectors), labels, known)
        axes = site.rotation[:, :k].clone()
        site.axes.update(site.whitening, torch.eye(len(site.mean)))
        rotation = with_footprints(axes, whitened(), adjustment.concept_weights, self.footprint)
        site.axes.update(site.whitening, rotation)
        with full_precision(vectors):
            self._start_evidence(vectors @ axes, labels & known, ~labels & known)

    @torch.no_grad()
    def fit_route(self, labels: Tensor, classes: Tensor) -> Tensor:
        """Set the route to what the (m, k) concepts alone say of the (m,) training classes.

        Returns the (m,) weights by which to draw the training images. Labels may be probabilities.
        """
        labels, classes = labels.to(self.route), classes.to(self.route.device)
        coefficients = _softmax_regression(labels, classes, len(self.class_prior))
        self.route.copy_(coefficients[:-1])
        self.class_prior.copy_(coefficients[-1])
        self.concept_prior.copy_(labels.mean(0).logit(1e-4))
        members = functional.one_hot(classes, len(self.class_prior)).to(labels)
        weights = (-self.balance * (members * self._class_guess(labels)).sum(1)).exp()
        members = members * weights[:, None]
        with full_precision(labels):
            odds = ((members.mT @ labels + 0.5) / (members.sum(0)[:, None] + 1)).logit()
        decided = decided_by_class(labels, classes)
        self.concept_odds.copy_(self.concept_prior.where(decided, odds))
        # A missing concept counts against no class, unless the class cannot be told without it.
        self.neutral.copy_(decided / 2)
        return weights.cpu()

    def loss(
        self, inputs: Tensor, classes: Tensor, labels: Tensor, known: Tensor | None = None
    ) -> Tensor:
        """For a batch drawn by `fit_route`'s weights. `known` (n, k) is False for guessed labels.

        Each path is told what the other knows, so neither gains by learning it: the class loss is
        given the concepts' guess at the class, and the concept loss the class's guess at them.
        """
        rest, axes = self._paths(inputs)
        evidence, labels = self._evidence(axes), labels.to(axes)
        guess = (1 - self.balance) * self._class_guess(labels)
        # One lead for every image leaves a concept nothing to add or take away through `net`.
        errors = rest - self.margin * functional.one_hot(classes, rest.shape[1])
        errors = errors - errors.mean(1, keepdim=True)
        level = functional.huber_loss(errors, 0 * errors.detach(), "sum", self.margin) / len(rest)
        concepts = functional.binary_cross_entropy_with_logits(
            evidence + self.concept_odds[classes],
            labels,
            None if known is None else known.to(labels),
        )
        main = functional.cross_entropy(rest + guess, classes) + _MARGIN_WEIGHT * level
        return main + _CONCEPT_WEIGHT * concepts + _WHITENESS * _correlation(axes)

    def _paths(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """`net`'s logits with the concepts blanked, (n, classes), and the axes, (n, d, h, w)."""
        blanked, seen = len(self.concepts) * (1 + self.footprint), []

        def blank(_module: nn.Module, _inputs: object, axes: Tensor) -> Tensor:
            seen.append(axes)
            return torch.cat([torch.zeros_like(axes[:, :blanked]), axes[:, blanked:]], 1)

        # Registered last, so that it sees what any other hook on the axes has written.
        with self.site.axes.register_forward_hook(blank):
            rest = self.net(inputs)
        return rest.to(seen[0]), seen[0]

    def _evidence(self, axes: Tensor) -> Tensor:
        return self.site.scores(axes) * self.scale * self.gain + self.bias

    def _class_guess(self, labels: Tensor) -> Tensor:
        with full_precision(labels):
            return (labels @ self.route + self.class_prior).log_softmax(1)

    def _start_evidence(self, scores: Tensor, positive: Tensor, negative: Tensor) -> None:
        """The log-likelihood ratio of two normal distributions with one variance."""
        means, variance = [], 0 * scores[0]
        for side in (positive, negative):
            means.append((side * scores).sum(0) / side.sum(0))
            variance += (side * (scores - means[-1]).square()).sum(0) / side.sum(0) / 2
        self.scale.copy_((means[0] - means[1]) / variance.clamp(min=1e-12))
        self.gain.fill_(1)
        self.bias.copy_(-self.scale * (means[0] + means[1]) / 2)


def _correlation(axes: Tensor) -> Tensor:
    """The squared correlation of an axis with all the others. It keeps the trained site white."""
    cells = axes.transpose(0, 1).flatten(1)
    units = functional.normalize(cells - cells.mean(1, keepdim=True))
    with full_precision(units):
        return 2 * (units @ units.mT).triu(1).square().sum() / len(units)


@torch.enable_grad()
def _softmax_regression(x: Tensor, classes: Tensor, count: int) -> Tensor:
    """(k + 1, count) coefficients, the intercepts last."""
    x = functional.pad(x.double(), (0, 1), value=1)
    coefficients = x.new_zeros(x.shape[1], count, requires_grad=True)
    search = torch.optim.LBFGS([coefficients], max_iter=300, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        search.zero_grad()
        ridge = _ROUTE_RIDGE * coefficients[:-1].square().sum() / 2
        total = functional.cross_entropy(x @ coefficients, classes) + ridge / len(x)
        total.backward()
        return total

    search.step(loss)
    return coefficients.detach()
