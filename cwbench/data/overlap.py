"""Test images that were also trained on."""

from collections.abc import Iterator

import numpy as np

from cwbench.api import Splits


def overlaps(splits: Splits) -> Iterator[str]:
    """A note for each pair of a test split and a training split that share images."""
    tested = {"test": splits.main_test.images, "concept test": splits.concept_test.images}
    seen = {
        "training": splits.main_train.images.fingerprints(),
        "concept training": splits.concept_train.images.fingerprints(),
    }
    for name, images in tested.items():
        held_out = images.fingerprints()
        for other, fingerprints in seen.items():
            if count := int(np.isin(held_out, fingerprints).sum()):
                yield (
                    f"The data overlap: {count:,} of the {len(held_out):,} {name} images are also "
                    f"{other} images, so scores on them may be too high."
                )
