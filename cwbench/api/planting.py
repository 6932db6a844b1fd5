"""Tasks that plant concepts in another task's photographs, so that their true effect is known."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ConfigDict

from cwbench.api.images import Images
from cwbench.api.task import ClassSplit, Splits, Task


@dataclass(frozen=True)
class Pairs:
    """The same photographs with no concept, and with each concept alone."""

    clean: ClassSplit
    planted: Sequence[Images]
    """One collection for each concept in the bank."""


@dataclass(frozen=True, kw_only=True)
class PlantedSplits(Splits):
    shortcuts: Mapping[str, int]
    """The class that each shortcut goes with in training. Methods are never told."""
    unbiased_train: ClassSplit
    """The training photographs, with every concept independent of the class."""
    train_pairs: Pairs
    test_pairs: Pairs
    validation_pairs: Pairs


class DerivedTask(Task):
    """Made from the splits of the task `base`, which gets every setting that is not a field."""

    model_config = ConfigDict(extra="allow")

    base: str

    @abstractmethod
    def derive(self, base: Splits) -> Splits: ...

    def load(self, root: Path) -> Splits:
        raise TypeError(f"{self.name} has no files of its own: call derive with its base's splits.")
