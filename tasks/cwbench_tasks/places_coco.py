"""The paper's main experiment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from cwbench.api import Download, Splits, Task
from cwbench_tasks import _coco, _places
from cwbench_tasks._examples import Findings, ImageSize, assemble

_SMALL = (*_places.VALIDATION_DOWNLOADS, *_coco.VALIDATION_DOWNLOADS)


class PlacesCoco(Task):
    """Places365 scenes, with the objects of MS COCO as concepts."""

    name = "places-coco"
    concept_groups: ClassVar[Mapping[str, Sequence[str]]] = {
        "first": ("airplane", "bed", "bench", "boat", "book", "horse", "person"),
        "second": ("bus", "car", "dining table", "potted plant", "sink", "umbrella", "wine glass"),
    }
    downloads: ClassVar[Mapping[str, Sequence[Download]]] = {
        "small": _SMALL,
        "full": (*_SMALL, _places.TRAINING_DOWNLOAD, _coco.TRAINING_DOWNLOAD),
    }

    image_size: ImageSize = None
    """In pixels. By default the scenes' own, up to 224."""
    validation_only: bool = False
    """Split the two validation sets, as the small tier does, and ignore any training set."""

    def load(self, root: Path) -> Splits:
        scenes = _places.list_scenes(root, self.validation_only)
        objects = _coco.list_objects(root, self.validation_only)
        findings = Findings()
        crops, boxes, source = objects.split(findings)
        main = scenes.split(findings)
        readable = sum(map(len, main))
        bank = objects.val.bank
        return assemble(
            main,
            crops,
            findings,
            self.image_size,
            label=f"{scenes.label(readable)}; {source}",
            classes=scenes.classes,
            bank=bank,
            concepts=[name for name in self.concept_groups["first"] if name in bank] or bank,
            boxes=boxes,
            **scenes.defaults(readable),
        )
