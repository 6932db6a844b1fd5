"""What a method may spend. Runs with different budgets are not ranked together."""

import math
from typing import ClassVar, Literal

from pydantic import Field
from torch import nn

from cwbench.api import Plugin

_FEWEST_STEPS = 100


class Budget(Plugin):
    """Set with `--set train.key=value`."""

    name: ClassVar[str] = "train"

    epochs: float = Field(1, gt=0)
    """Passes over the main training images, though never fewer than 100 steps."""
    steps: int | None = Field(None, gt=0)
    """Overrides `epochs`."""
    batch_size: int = Field(64, ge=2)
    learning_rate: float = Field(0.02, gt=0)
    """The peak of SGD's schedule."""
    schedule: Literal["cosine", "step"] = "cosine"
    """`cosine` warms up first. `step` does not, and divides the rate by 10 every 30 epochs."""
    scale_rates: bool = True
    """Whether a convolution's rate follows its filters' length and the number of convolutions."""
    clip: float | None = Field(None, ge=0)
    """The greatest norm of a step's gradient. 0 sets no limit."""
    augment: bool = False
    """Whether training batches are cropped and flipped at random."""
    layers: Literal["from-site", "all"] = "from-site"
    """`from-site` trains the site's block and all after it. The rest is run once and cached."""
    prefix_dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision of the frozen layers before the site. Some processors run bfloat16 faster."""
    examples: int = Field(500, ge=5)
    """The most training examples kept for each concept in the bank."""
    pretraining: int = Field(600, gt=0)
    """Steps that a network without pretrained weights gets first."""

    def for_images(self, images: int) -> "Budget":
        """The budget in steps alone, so that two spellings of it are equal."""
        steps = max(_FEWEST_STEPS, math.ceil(self.epochs * images / self.batch_size))
        return self.model_copy(update={"steps": self.steps or steps, "epochs": 1})


def defaults_for(net: nn.Module) -> dict[str, float]:
    """Unclipped SGD ruins a trained transformer: DINOv2 even at a hundredth of the usual rate."""
    modules = list(net.modules())
    layer_norm, batch_norm = (
        any(isinstance(module, kind) for module in modules)
        for kind in (nn.LayerNorm, nn.BatchNorm2d)
    )
    return {"learning_rate": 0.002, "clip": 1} if layer_norm and not batch_norm else {}
