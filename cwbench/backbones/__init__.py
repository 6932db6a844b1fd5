"""The networks that methods are tried on: their weights, their sites, and cutting them in two."""

from cwbench.backbones.backbone import Backbone
from cwbench.backbones.layers import Site, describe_sites, resolve_layer
from cwbench.backbones.loading import count_classes, from_module, load_backbone
from cwbench.backbones.splitting import split

__all__ = [
    "Backbone",
    "Site",
    "count_classes",
    "describe_sites",
    "from_module",
    "load_backbone",
    "resolve_layer",
    "split",
]
