import json
import zlib

import numpy as np
import pytest
from PIL import Image


class Disk:
    """Writes small data sets. Every image differs, and follows from its name alone."""

    def __init__(self, root):
        self.root = root

    def text(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="")
        return path

    def image(self, name, size=(8, 8)):
        path = self.text(name, "")
        pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (8, 8, 3))
        Image.fromarray(pixels.astype(np.uint8)).resize(size).save(path)
        return path

    def folders(self, *names, count=10, size=(8, 8)):
        for name in names:
            for index in range(count):
                self.image(f"{name}/{index}.png", size)

    def scenes(self):
        names = (f"places/{split}/{name}" for split in ("train", "val") for name in ("bar", "yard"))
        self.folders(*names, count=5)

    def coco(self, split, count=10, home="coco"):
        """Each photograph has a person and a bed, and a crowd and a speck that do not count."""
        boxes = [
            {"category_id": 65, "bbox": [40.2, 10.0, 60.0, 35.5], "iscrowd": 0},
            {"category_id": 1, "bbox": [0, 0, 30, 30], "iscrowd": 0, "segmentation": [[0, 1]]},
            {"category_id": 1, "bbox": [0, 0, 60, 60], "iscrowd": 1},
            {"category_id": 1, "bbox": [60, 0, 45, 45], "iscrowd": 0},
        ]
        for index in range(count):
            self.image(f"{home}/{split}/{index}.png", (80, 60))
        document = {
            "categories": [{"id": 65, "name": "bed"}, {"id": 1, "name": "person"}],
            "images": [
                {"id": index, "file_name": f"{index}.png", "width": 80, "height": 60}
                for index in range(count)
            ],
            "annotations": [{**box, "image_id": index} for box in boxes for index in range(count)],
        }
        return self.text(f"{home}/annotations/instances_{split}.json", json.dumps(document))


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path / "data")
