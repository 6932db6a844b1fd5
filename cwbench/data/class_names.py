"""The names that a user's dataset gives its classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def class_names(data: Any) -> dict[object, str]:
    """By index, as torchvision's datasets declare them. Empty if it declares none."""
    if isinstance(indices := getattr(data, "class_to_idx", None), Mapping):
        return {indices[name]: str(name) for name in sorted(indices, key=indices.__getitem__)}
    if isinstance(names := getattr(data, "classes", None), list | tuple | np.ndarray):
        return dict(enumerate(map(str, names)))
    return class_names(data.dataset) if hasattr(data, "dataset") else {}
