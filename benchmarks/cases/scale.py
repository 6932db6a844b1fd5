"""Time and memory at the sample's size and at ten times that, on generated files."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.command import timed
from benchmarks.timing import Options, Table

SCENES = {"train": 250, "val": 100}
PHOTOGRAPHS = {"train": 1100, "val": 730}
CLASSES, CATEGORIES, BOXES = 40, 80, 6
# A small network on small images, so that what grows with the data is not hidden.
RUN = (
    "run --method=cw,lda --task=places-coco --data=data --backbone=small-cnn --layer=6 "
    "--concepts=c0,c1,c2 --set=train.pretraining=20"
)


def tables(options: Options) -> Iterator[Table]:
    rows = {}
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            generate(Path(folder, "data"), times)
            rows[f"{times}×"] = timed(Path(folder), *RUN.split(), f"--device={options.device}")
    title = "cw and lda from a cold cache; 1× is 14,000 scenes and 10,980 boxes"
    yield Table(title, rows, ["1×"], "Peak MB is the process's resident memory.")


def generate(root: Path, times: int) -> None:
    random = np.random.default_rng(0)

    def save(path: Path, size: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(size, size, 3), dtype=np.uint8)).save(path)

    (root / "coco" / "annotations").mkdir(parents=True)
    for split in SCENES:
        for number in range(CLASSES * SCENES[split] * times):
            save(root / "places" / split / f"s{number % CLASSES}" / f"{number}.jpg", 32)
        photographs = range(PHOTOGRAPHS[split] * times)
        for number in photographs:
            save(root / "coco" / f"{split}2017" / f"{number}.jpg", 64)
        boxes = [
            {
                "id": box,
                "image_id": box // BOXES,
                "category_id": box % CATEGORIES,
                "bbox": [4 * (box % BOXES), 0, 32, 32],
                "iscrowd": 0,
            }
            for box in range(BOXES * len(photographs))
        ]
        content = {
            "images": [
                {"id": n, "file_name": f"{n}.jpg", "width": 64, "height": 64} for n in photographs
            ],
            "annotations": boxes,
            "categories": [{"id": n, "name": f"c{n}"} for n in range(CATEGORIES)],
        }
        (root / "coco" / "annotations" / f"instances_{split}2017.json").write_text(
            json.dumps(content)
        )
