"""Another collection's photographs, with artefacts drawn in as they are read."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cwbench.api import Images, UserError
from cwbench_tasks._artefacts import ARTEFACTS, plant

_DRAWING = 1
"""Raise it when an artefact's pixels change, so that no cache or table mixes the two."""


@dataclass(frozen=True, eq=False)
class PlantedImages(Images):
    base: Images
    rows: np.ndarray
    """(n,) of `base`."""
    present: np.ndarray
    """(n, artefacts) booleans."""
    seed: tuple[int, ...]
    """With the row and the artefact, it decides the place and the strength."""

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, index: int, size: int) -> Tensor:
        row = int(self.rows[index])
        image = self.base.read(row, size)
        if image.dtype != torch.uint8:
            raise UserError("Artefacts are drawn on uint8 pixels, and the base task gives floats.")
        pixels = image.permute(1, 2, 0).numpy().astype(np.int32)
        for number, artefact in enumerate(ARTEFACTS):
            if self.present[index, number]:
                pixels = plant(pixels, artefact, np.random.RandomState([*self.seed, row, number]))
        return torch.from_numpy(pixels.astype(np.uint8).transpose(2, 0, 1).copy())

    def cropped(self, ratio: float) -> "PlantedImages":
        return replace(self, base=self.base.cropped(ratio))

    def digest(self) -> str:
        content = hashlib.sha256(f"{self.base.digest()} {self.seed} {_DRAWING}".encode())
        content.update(self.rows.astype("<i8").tobytes() + self.present.tobytes())
        return content.hexdigest()[:16]
