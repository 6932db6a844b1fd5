"""The rules of a comparison. Runs under different protocols are never ranked together."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

ProtocolName = Literal["fair", "paper"]


@dataclass(frozen=True)
class Protocol:
    name: ProtocolName
    trains_control: bool = True
    """Whether post-hoc methods read a network that got the same training as the intrinsic ones."""
    main_negatives: bool = False
    """Whether a concept's negatives are main images, and not the other concepts' examples."""
    paper_settings: bool = False
    """Whether methods start from their `paper_settings`."""
    bootstrap: bool = True
    """Whether uncertainty is a 95% bootstrap interval, or the deviation over five test parts."""
    crop_ratio: float | None = None
    """The share of a photograph's shorter side that is kept. None: the backbone's own."""
    budget: Mapping[str, object] = field(default_factory=dict, hash=False)
    """Defaults for the `train.` settings, which win over a task's."""


FAIR = Protocol("fair")
PAPER = Protocol(
    "paper",
    trains_control=False,
    main_negatives=True,
    paper_settings=True,
    bootstrap=False,
    crop_ratio=224 / 256,
    # The authors pass 0.05, and their schedule divides it by 10 or more.
    budget={"learning_rate": 0.005},
)
PROTOCOLS: Mapping[str, Protocol] = {protocol.name: protocol for protocol in (FAIR, PAPER)}
