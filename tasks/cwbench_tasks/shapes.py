from pathlib import Path

import numpy as np
import torch
from pydantic import Field

from cwbench.api import Boxes, ClassSplit, ConceptSplit, ImageTensors, Splits, Task

SIZE = 32
CONCEPTS = ("square", "cross", "ring", "bar", "triangle")
DECIDING = CONCEPTS[:3]
WEIGHTS = Path(__file__).with_suffix(".safetensors")
_PRETRAINING = 600
_PRESENT = 0.4
_BAR_FOLLOWS_RING = 0.7
_NOISE = 0.1


class Shapes(Task):
    """Generated images with a known truth; needs no download.

    A square, a cross and a ring decide the class. A bar tends to come with the ring, and a
    triangle is irrelevant.
    """

    name = "shapes"
    backbone = "small-cnn"

    seed: int = Field(0, ge=0, lt=2**31)
    images: int = Field(6000, ge=100, le=1_000_000)
    """For training. The test set is a third as large."""
    pretraining: int = Field(_PRETRAINING, gt=0)
    """Steps of training that the network gets first. The default's outcome ships with the task."""

    def load(self, root: Path) -> Splits:
        random = np.random.RandomState(self.seed)
        (main_train, concept_train, _) = _draw(self.images, random)
        (main_test, concept_test, boxes) = _draw(self.images // 3, random)
        classes = [
            " + ".join(name for bit, name in enumerate(DECIDING) if code >> bit & 1) or "none"
            for code in range(2 ** len(DECIDING))
        ]
        return Splits(
            label=f"{self.images:,} generated images, seed {self.seed}",
            image_size=SIZE,
            classes=classes,
            bank=CONCEPTS,
            concepts=CONCEPTS,
            main_train=main_train,
            main_test=main_test,
            concept_train=concept_train,
            concept_test=concept_test,
            boxes=boxes,
            weights={self.backbone: str(WEIGHTS)} if self.pretraining == _PRETRAINING else {},
            budget={"epochs": 3, "learning_rate": 0.05, "pretraining": self.pretraining},
        )


def _draw(n: int, random: np.random.RandomState) -> tuple[ClassSplit, ConceptSplit, Boxes]:
    present = random.rand(n, len(CONCEPTS)) < _PRESENT
    follows = random.rand(n) < _BAR_FOLLOWS_RING
    present[follows, CONCEPTS.index("bar")] = present[follows, CONCEPTS.index("ring")]
    # Each shape takes its own square of a 3×3 grid, give or take a pixel or two.
    places = random.rand(n, 9).argsort(1)[:, : len(CONCEPTS)]
    centres = (
        6
        + 10 * np.stack([places % 3, places // 3], 2)
        + random.uniform(-1.5, 1.5, (*places.shape, 2))
    )
    radii = random.uniform(3.2, 4.8, places.shape)

    pixels = np.empty((n, 3, SIZE, SIZE), np.uint8)
    for start in range(0, n, 1000):
        rows = slice(start, start + 1000)
        pixels[rows] = _paint(present[rows], centres[rows], radii[rows], random)
    images, labels = ImageTensors(torch.from_numpy(pixels)), torch.from_numpy(present)
    classes = labels[:, : len(DECIDING)].long() @ 2 ** torch.arange(len(DECIDING))
    corners = np.concatenate([centres - radii[..., None], centres + radii[..., None]], 2) / SIZE
    image, concept = labels.nonzero().T
    boxes = Boxes(images, image, concept, torch.from_numpy(corners[present].clip(0, 1)))
    return ClassSplit(images, classes), ConceptSplit(images, labels), boxes


def _paint(
    present: np.ndarray, centres: np.ndarray, radii: np.ndarray, random: np.random.RandomState
) -> np.ndarray:
    n, grid = len(present), np.arange(SIZE) + 0.5
    canvas = random.uniform(0.1, 0.4, (n, 3, 1, 1)) + _NOISE * random.randn(n, 3, SIZE, SIZE)
    for j, name in enumerate(CONCEPTS):
        x = (grid - centres[:, j, 0, None, None]) / radii[:, j, None, None]
        y = (grid[:, None] - centres[:, j, 1, None, None]) / radii[:, j, None, None]
        colour = random.uniform(0.05, 0.6, (n, 3)) * present[:, j, None]
        canvas += colour[..., None, None] * _inside(name, x, y)[:, None]
    return (255 * canvas.clip(0, 1)).astype(np.uint8)


def _inside(shape: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Which points of the square from −1 to 1 the shape covers."""
    far, near = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    return {
        "square": far < 0.8,
        "cross": (far < 1) & (near < 0.28),
        "ring": (x * x + y * y > 0.3) & (x * x + y * y < 1),
        "bar": (far < 1) & (abs(y) < 0.3),
        "triangle": (y < 1) & (2 * abs(x) < y + 1),
    }[shape]
