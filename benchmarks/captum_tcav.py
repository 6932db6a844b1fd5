"""Captum's TCAV with a seeded hinge-loss classifier: our oracle, and our rival in speed."""

import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from captum.concept import TCAV, Classifier, Concept
from sklearn.svm import SVC
from torch import Tensor, nn
from torch.utils.data import DataLoader

from cwbench.api import ConceptModel
from cwbench_baselines.tcav import Contrast, tcav_scores


class Hinge(Classifier):
    """scikit-learn's linear SVM, with the regularisation of our TCAV at strength 1."""

    def __init__(self) -> None:
        self.svm = SVC()

    def train_and_eval(self, dataloader: DataLoader, **kwargs: Any) -> dict:
        x, y = (torch.cat(column) for column in zip(*dataloader, strict=True))
        spread = float((x - x.mean(0)).square().sum(1).mean())
        self.svm = SVC(C=1 / spread, kernel="linear").fit(x.detach().numpy(), y.numpy())
        return {}

    def weights(self) -> Tensor:
        row = torch.tensor(self.svm.coef_[0]).float()
        return torch.stack([-row, row])

    def classes(self) -> list[int]:
        return self.svm.classes_.tolist()


def captum_scores(
    net: nn.Module,
    layer: str,
    concepts: Sequence[Tensor],
    randoms: Sequence[Tensor],
    images: Tensor,
    target: int,
) -> tuple[Tensor, Tensor]:
    """TCAV scores (concepts, randoms), and the vectors (concepts, randoms, D) behind them."""
    sets = [
        Concept(number, str(number), DataLoader(examples, batch_size=32))  # type: ignore[arg-type]
        for number, examples in enumerate([*concepts, *randoms])
    ]
    pairs = [
        [concept, other] for concept in sets[: len(concepts)] for other in sets[len(concepts) :]
    ]
    # Captum caches by integer id, whatever the data, so it gets a folder of its own.
    with tempfile.TemporaryDirectory() as folder:
        tcav = TCAV(net, [layer], classifier=Hinge(), save_path=folder)
        found = tcav.interpret(images, pairs, target)
    keys = [f"{concept.id}-{other.id}" for concept, other in pairs]
    scores = torch.stack([found[key][layer]["sign_count"][0] for key in keys])
    cavs = torch.stack([tcav.cavs[key][layer].stats["weights"][0] for key in keys])
    return scores.view(len(concepts), -1), cavs.view(len(concepts), len(randoms), -1)


def our_scores(
    net: nn.Module, layer: str, activations: Sequence[Sequence[Tensor]], images: Tensor, target: int
) -> tuple[Tensor, Tensor]:
    """The same from the concepts' and the random sets' `flat_maps`."""
    concepts, randoms = activations
    model, leaves = ConceptModel(net, layer, nn.Identity()), []

    def leaf(maps: Tensor) -> Tensor:
        leaves.append(maps.detach().requires_grad_())
        return leaves[-1]

    with model.editing(leaf):
        (gradients,) = torch.autograd.grad(model(images)[:, target].sum(), leaves)
    cavs = torch.stack(
        [
            Contrast(torch.cat([own, other]), torch.arange(len(own) + len(other)) < len(own)).cav(1)
            for own in concepts
            for other in randoms
        ]
    )
    shape = len(concepts), len(randoms)
    return tcav_scores(gradients, cavs).view(shape), cavs.view(*shape, -1)


@torch.no_grad()
def flat_maps(net: nn.Module, layer: str, sets: Sequence[Tensor]) -> list[Tensor]:
    model = ConceptModel(net, layer, nn.Identity())
    return [torch.cat([model.maps(b).flatten(1) for b in images.split(32)]) for images in sets]
