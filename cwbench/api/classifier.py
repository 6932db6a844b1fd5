"""Any `captum.concept.Classifier` as a method."""

import copy
import inspect
import re
import sys
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from cwbench.api.method import Features, Method
from cwbench.api.readout import Readout


def as_method(classifier: Any) -> Any:
    """A Captum classifier, or its class, as a `Method` subclass. Anything else is left as it is."""
    kind = classifier if inspect.isclass(classifier) else type(classifier)
    # Importing Captum is slow, and whoever defines a classifier has done it already.
    captum = sys.modules.get("captum.concept")
    if captum is None or not issubclass(kind, captum.Classifier):
        return classifier

    class Wrapped(Method):
        __qualname__ = kind.__qualname__
        # An instance has settings that no hash can see, so it is treated as code without a file.
        __module__ = kind.__module__ if classifier is kind else "instance"
        __doc__ = kind.__doc__ or "A Captum classifier on flattened maps."
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "-", kind.__name__).lower()
        view = "flat"

        def fit(self, train: Features) -> Readout:
            directions = []
            for y in train.y.T:
                # As in Captum's TCAV, the concept is class 0 and the rest class 1.
                examples = TensorDataset(train.x, (~y).long())
                fresh = kind() if classifier is kind else copy.deepcopy(classifier)
                fresh.train_and_eval(DataLoader(examples, batch_size=256, shuffle=True))
                directions.append(fresh.weights()[list(fresh.classes()).index(0)])
            return Readout(torch.stack(directions))

    return Wrapped
