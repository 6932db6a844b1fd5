"""Test images that were also trained on."""

from collections.abc import Iterator

import numpy as np

from cwbench.api import Splits


def overlaps(splits: Splits) -> Iterator[str]:
    """A note for each pair of a test split and a training split that share images."""
    tested = {"test": splits.main_test, "concept test": splits.concept_test}
    trained = {"training": splits.main_train, "concept training": splits.concept_train}
    seen = {name: split.images.fingerprints() for name, split in trained.items()}
    for name, split in tested.items():
        held_out = split.images.fingerprints()
        for other, fingerprints in seen.items():
            if count := int(np.isin(held_out, fingerprints).sum()):
                yield (
                    f"The data overlap: {count:,} of the {len(held_out):,} {name} images are also "
                    f"{other} images, so scores on them may be too high."
                )
