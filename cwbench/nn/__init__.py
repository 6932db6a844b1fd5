"""Concept Whitening for any PyTorch network. Imports only torch."""

from cwbench.nn.activations import Activation, activation
from cwbench.nn.axes import ConceptAxes, convert, revert
from cwbench.nn.capture import output_at
from cwbench.nn.contrastive import fit_axes
from cwbench.nn.folding import fold
from cwbench.nn.layer import ConceptWhitening, replace
from cwbench.nn.layout import as_maps, from_maps

__all__ = [
    "Activation",
    "ConceptAxes",
    "ConceptWhitening",
    "activation",
    "as_maps",
    "convert",
    "fit_axes",
    "fold",
    "from_maps",
    "output_at",
    "replace",
    "revert",
]
