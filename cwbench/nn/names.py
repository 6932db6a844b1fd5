"""Concept names that travel with the weights."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class NamedAxes(nn.Module):
    """A module whose first axes belong to concepts, and which loads no other concepts' weights."""

    axis_names: Tensor

    def __init__(self, num_features: int, concepts: Sequence[str], axes_per_concept: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.concepts = check_concepts(concepts)
        if num_features < 1 or axes_per_concept < 1:
            raise ValueError("num_features and axes_per_concept must be at least 1.")
        names = [name for name in self.concepts for _ in range(axes_per_concept)]
        if len(names) > num_features:
            raise ValueError(
                f"{len(self.concepts)} concepts need {len(names)} axes, but there are only "
                f"{num_features} channels: use fewer concepts or a wider layer."
            )
        # Bytes in a tensor, because safetensors stores nothing but tensors.
        encoded = torch.tensor(list(json.dumps(names).encode()), dtype=torch.uint8)
        self.register_buffer("axis_names", encoded)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        own = _decode(self.axis_names)
        saved = _decode(state_dict.get(prefix + "axis_names", self.axis_names))
        if saved != own:
            raise ValueError(
                f"The saved axes are {saved}, but this layer's are {own}: "
                "build it with the same concepts in the same order."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def check_concepts(concepts: Sequence[str]) -> tuple[str, ...]:
    names = tuple(concepts)
    # A set has no order that a reloaded network could rely on.
    if isinstance(concepts, str | set) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"concepts must be a list of names, got {concepts!r}.")
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"Each concept needs its own name. Repeated: {', '.join(repeated)}.")
    return names


def _decode(names: Tensor) -> list[str]:
    return json.loads(bytes(names.tolist()))
