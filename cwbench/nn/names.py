"""Concept names that travel with the weights."""

import json
import warnings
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
        self._axis_names = names
        self.register_buffer("axis_names", _encode(names))

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Made anew, since moving averages of a model write into its buffers and its state dict.
        if not keep_vars:
            destination[prefix + "axis_names"] = _encode(self._axis_names).to(
                self.axis_names.device
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if (key := prefix + "axis_names") in state_dict:
            saved = _decode(state_dict[key])
            if saved is None:
                warnings.warn(
                    f"{key} is garbled, as by averaging, so the concepts cannot be checked.",
                    stacklevel=2,
                )
            elif saved != self._axis_names:
                raise ValueError(
                    f"The saved axes are {saved}, but this layer's are {self._axis_names}: "
                    "build it with the same concepts in the same order."
                )
            state_dict[key] = _encode(self._axis_names).to(state_dict[key].device)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def check_concepts(concepts: Sequence[str]) -> tuple[str, ...]:
    names = tuple(concepts)
    # A set has no order that a reloaded network could rely on.
    if isinstance(concepts, str | set) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"concepts must be a list of names, got {concepts!r}.")
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"Each concept needs its own name. Repeated: {', '.join(repeated)}.")
    return names


def _encode(names: list[str]) -> Tensor:
    """Bytes in a tensor, as safetensors stores nothing else. In int64, so that sums are exact."""
    return torch.tensor(list(json.dumps(names).encode()))


def _decode(names: Tensor) -> list[str] | None:
    try:
        return json.loads(bytes(round(code) for code in names.tolist()))
    except ValueError:
        return None
