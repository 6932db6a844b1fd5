"""The paper's concepts that describe a whole scene."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from cwbench.api import Download, ImageFiles, MissingData, Splits, Task, UserError
from cwbench_tasks import _places
from cwbench_tasks._examples import (
    RARE_TEST_SHARE,
    Findings,
    ImageSize,
    assemble,
    held_out,
    nearly_all,
    rarest,
)
from cwbench_tasks._folders import find, homes

_OFFICIAL_IMAGES = 14_340
_MAX_MAT_BYTES = 10**8
_LAYOUT = (
    "sun/images/, and attributes.mat, images.mat and attributeLabels_continuous.mat "
    "in sun/ or sun/SUNAttributeDB/"
)
_SMALL = (
    *_places.VALIDATION_DOWNLOADS,
    *(
        Download(
            f"https://cs.brown.edu/people/gmpatter/Attributes/{name}.tar.gz",
            size,
            "SUN Attribute Database (Patterson and Hays): for research; "
            "each photograph keeps its owner's copyright.",
            "sun",
        )
        for name, size in (("SUNAttributeDB", 500_000), ("SUNAttributeDB_Images", 1_800_000_000))
    ),
)


class PlacesSun(Task):
    """Places365 scenes, with the attributes of the SUN database as concepts."""

    name = "places-sun"
    concept_groups: ClassVar[Mapping[str, Sequence[str]]] = {
        "weather": ("cold", "moist/ damp", "warm"),
        "material": ("metal", "rubber/ plastic", "wood (not part of a tree)"),
    }
    downloads: ClassVar[Mapping[str, Sequence[Download]]] = {
        "small": _SMALL,
        "full": (*_SMALL, _places.TRAINING_DOWNLOAD),
    }

    image_size: ImageSize = None
    """In pixels. By default the scenes' own, up to 224."""
    validation_only: bool = False
    """Split the validation scenes, as the small tier does, and ignore any training set."""

    def load(self, root: Path) -> Splits:
        scenes = _places.list_scenes(root, self.validation_only)
        bank, paths, votes = read_votes(root)
        present = votes > 0.99
        # One or two votes of three make an image neither an example nor a counter-example.
        known = present | (votes == 0)
        rows = np.flatnonzero(present.any(axis=1))
        findings = Findings()
        images = findings.readable(
            ImageFiles(paths[row] for row in rows), present[rows], known[rows]
        )
        test = held_out(images.groups, rarest(images.labels), RARE_TEST_SHARE)
        whole = len(paths) == _OFFICIAL_IMAGES and nearly_all(len(images), len(rows))
        source = "SUN attributes" if whole else f"sample of {len(images):,} SUN images"
        main = scenes.split(findings)
        readable = sum(map(len, main))
        return assemble(
            main,
            (images[~test], images[test]),
            findings,
            self.image_size,
            label=f"{scenes.label(readable)}; {source}, split by cwbench",
            classes=scenes.classes,
            bank=bank,
            concepts=[name for name in self.concept_groups["weather"] if name in bank] or bank,
            **scenes.defaults(readable),
        )


def read_votes(root: Path) -> tuple[list[str], list[str], np.ndarray]:
    """Attribute names, image paths, and the (images, attributes) share of three votes."""
    sun = homes(root, "sun")

    def read(name: str, variable: str, kind: type) -> np.ndarray:
        if not (path := find(sun, name)):
            raise MissingData(name, root, _LAYOUT)
        return _read_matrix(path, variable, kind)

    bank = read("attributes.mat", "attributes", str).ravel().tolist()
    names = read("images.mat", "images", str).ravel().tolist()
    votes = read("attributeLabels_continuous.mat", "labels_cv", float)
    if votes.shape != (len(names), len(bank)):
        raise UserError(
            f"The SUN votes in {root} have the shape {votes.shape}, for {len(names):,} images and "
            f"{len(bank)} attributes. Take all three .mat files from SUNAttributeDB.tar.gz."
        )
    if not (images := find([*sun[1:], root], "images")):
        raise MissingData("SUN images", root, _LAYOUT)
    return bank, [f"{images}/{name}" for name in names], votes


def _read_matrix(path: Path, variable: str, kind: type) -> np.ndarray:
    from scipy.io import loadmat

    if path.stat().st_size > _MAX_MAT_BYTES:
        raise UserError(f"{path} is over the limit of {_MAX_MAT_BYTES // 10**6} MB.")
    try:
        return np.asarray(loadmat(path, squeeze_me=True)[variable], kind)
    except Exception as error:  # SciPy raises half a dozen kinds on a damaged file.
        raise UserError(f"Cannot read {variable} from {path} ({error}). Fetch it again.") from None
