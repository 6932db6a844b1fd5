"""Methods that find atoms without labels. The harness then gives each concept an atom."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, model_validator
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from cwbench.api.method import Features, Method
from cwbench.api.readout import Readout, applied
from cwbench.nn import activation
from cwbench.support.errors import UserError

_CODES_AT_ONCE = 2**23


class Dictionary(Readout):
    """m atoms. A cell's code says how much of each it holds, and an edit adds or removes an atom.

    What the dictionary cannot reconstruct is left in the cell.

    Args:
        encoder: a module or function from cells (n, d) to codes (n, m).
        atoms: (m, d), the decoder's rows.
    """

    atoms: Tensor
    chosen: Tensor
    signs: Tensor

    def __init__(self, encoder: Callable[[Tensor], Tensor], atoms: Tensor) -> None:
        super().__init__(self._pooled, view="cells", activation="mean")
        self.encoder = encoder
        self.register_buffer("atoms", torch.as_tensor(atoms).detach().float())
        self.choose(torch.arange(len(atoms)), torch.ones(len(atoms)))

    def choose(self, atoms: Tensor, signs: Tensor) -> None:
        """Read only these atoms, (k,) indices, each code multiplied by its sign."""
        self.register_buffer("chosen", atoms.to(self.atoms.device))
        self.register_buffer("signs", signs.to(self.atoms))

    def cell_scores(self, maps: Tensor) -> Tensor:
        n, d, h, w = maps.shape
        parts = maps.movedim(1, -1).reshape(-1, d).split(max(1, _CODES_AT_ONCE // len(self.atoms)))
        codes = torch.cat([applied(self.encoder, part)[:, self.chosen] for part in parts])
        return (self.signs * codes).view(n, h, w, -1).movedim(-1, 1)[:, :, None]

    def edit(self, maps: Tensor, concepts: Sequence[int], scores: Tensor) -> Tensor:
        concepts = list(concepts)
        gaps = (scores - self.cell_scores(maps)[:, concepts])[:, :, 0]
        atoms = self.signs[concepts, None] * self.atoms[self.chosen[concepts]]
        return maps + torch.einsum("nkhw,kd->ndhw", gaps, atoms)

    def _pooled(self, maps: Tensor) -> Tensor:
        return activation(self.cell_scores(maps)[:, :, 0], self.activation)


class DictionaryMethod(Method):
    """Learns a dictionary from the cells of the training images, and sees no label."""

    view = "cells"
    joint = True

    cells: int = Field(30_000, ge=100)
    """The most cells to learn from, drawn evenly from the concept examples and main images."""

    @abstractmethod
    def learn(self, cells: Tensor) -> Dictionary:
        """From (n, d) cells, on the CPU."""

    def fit(self, train: Features) -> Readout:
        each = train.x.shape[2:].numel()
        ours, total = len(train.x) * each, (len(train.x) + len(train.background)) * each
        drawn = torch.randperm(total)[: self.cells].sort().values
        sides = (train.x, drawn[drawn < ours]), (train.background, drawn[drawn >= ours] - ours)
        return self.learn(torch.cat([x.flatten(2)[i // each, :, i % each] for x, i in sides]))


class SparseEncoder(nn.Module):
    """relu((cell − centre) @ weight + bias), with all but the `top_k` largest set to zero."""

    def __init__(self, weight: Tensor, bias: Tensor, centre: Tensor, top_k: int | None) -> None:
        super().__init__()
        self.weight, self.bias, self.centre = (
            nn.Parameter(tensor.float()) for tensor in (weight, bias, centre)
        )
        self.top_k = top_k

    def dense(self, cells: Tensor) -> Tensor:
        return torch.addmm(self.bias, cells - self.centre, self.weight).relu()

    def forward(self, cells: Tensor) -> Tensor:
        codes = self.dense(cells)
        if self.top_k is None or self.top_k >= codes.shape[1]:
            return codes
        values, atoms = codes.topk(self.top_k, sorted=False)
        return torch.zeros_like(codes).scatter(1, atoms, values)


class TrainedDictionary(Method):
    """A sparse autoencoder that was trained elsewhere, on this network at this site."""

    name = "trained-dictionary"
    joint = True

    file: Path
    """A safetensors file with W_enc (d, m), b_enc (m,), W_dec (m, d) and b_dec (d,)."""
    top_k: int | None = Field(None, gt=0)
    """The atoms that a cell keeps. None: all that pass the ReLU."""
    centred: bool = True
    """Whether the encoder first subtracts b_dec."""
    sha256: str = ""
    """Of the file. It is filled in, so that a changed file makes a new run."""

    @model_validator(mode="before")
    @classmethod
    def _with_hash(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "file" not in values:
            return values
        try:
            with Path(values["file"]).expanduser().open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise ValueError(f"cannot read {values['file']}: {error.strerror}") from None
        if values.get("sha256", found) != found:
            raise ValueError(f"{values['file']} has changed since the run")
        return values | {"sha256": found}

    def fit(self, train: Features) -> Readout:
        return self.load(self.file.expanduser(), train.x.shape[1])

    def load(self, path: Path, channels: int) -> Dictionary:
        """Override it for another format or another encoder."""
        try:
            state = load_file(path)
        except SafetensorError as error:
            raise UserError(f"{path} is not a safetensors file ({error}).") from None
        m = state["b_enc"].numel() if "b_enc" in state else "m"
        wanted = {
            "W_enc": (channels, m),
            "b_enc": (m,),
            "W_dec": (m, channels),
            "b_dec": (channels,),
        }
        found = {key: tuple(tensor.shape) for key, tensor in state.items()}
        if found != wanted:
            raise UserError(
                f"{path} holds {found!s:.200}, but this site needs just {wanted}. For another kind "
                "of dictionary, subclass TrainedDictionary and override load."
            )
        centre = state["b_dec"] * self.centred
        encoder = SparseEncoder(state["W_enc"], state["b_enc"], centre, self.top_k)
        return Dictionary(encoder.requires_grad_(False), state["W_dec"])
