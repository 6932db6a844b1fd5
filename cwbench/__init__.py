"""Post-hoc concept probes against Concept Whitening, on equal terms."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cwbench.runner.checkpoint import load
    from cwbench.runner.in_python import benchmark

__all__ = ["benchmark", "load"]

_HOMES = {"benchmark": "cwbench.runner.in_python", "load": "cwbench.runner.checkpoint"}


def __getattr__(name: str) -> Any:
    # On demand, so that `--help` and `leaderboard` never load torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'cwbench' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
