from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from cwbench.api import MissingData, UserError
from cwbench_tasks.places_sun import PlacesSun, read_votes


@pytest.fixture
def sun(disk):
    disk.scenes(), disk.folders("sun/images/a/abbey", count=20)
    home = disk.root / "sun/SUNAttributeDB"
    home.mkdir()
    names = np.array([[f"a/abbey/{index}.png"] for index in range(20)], object)
    votes = [[1, 0, 0], [1, 1, 0], [2 / 3, 0, 1], [1 / 3, 2 / 3, 0]] * 5
    bank = np.array([["cold"], ["warm"], ["rubber/ plastic"]], object)
    savemat(home / "images.mat", {"images": names})
    savemat(home / "attributes.mat", {"attributes": bank})
    savemat(home / "attributeLabels_continuous.mat", {"labels_cv": votes})
    return home


def test_three_votes_are_an_example_none_a_counter_example_and_others_unknown(disk, sun):
    splits = PlacesSun().load(disk.root)
    assert splits.concepts == ["cold", "warm"]
    expected = {0: ([1, 0, 0], [1, 1, 1]), 1: ([1, 1, 0], [1, 1, 1]), 2: ([0, 0, 1], [0, 1, 1])}
    for part, count in ((splits.concept_train, 9), (splits.concept_test, 6)):
        kinds = [int(part.images.path(row).stem) % 4 for row in range(len(part.images))]
        assert len(kinds) == count
        found = zip(part.labels.tolist(), part.known.tolist(), strict=True)
        assert list(found) == [expected[kind] for kind in kinds]


def test_damaged_and_missing_matrices_are_named(disk, sun):
    savemat(sun / "attributeLabels_continuous.mat", {"labels_cv": np.ones((4, 3))})
    with pytest.raises(UserError, match="for 20 images"):
        PlacesSun().load(disk.root)
    (sun / "images.mat").write_bytes((sun / "images.mat").read_bytes()[:200])
    with pytest.raises(UserError, match=r"Cannot read images from .*images\.mat"):
        PlacesSun().load(disk.root)
    (sun / "attributes.mat").unlink()
    with pytest.raises(MissingData, match=r"No attributes\.mat"):
        PlacesSun().load(disk.root)


def test_the_published_votes(shared_data):
    bank, paths, votes = read_votes(shared_data / "formats")
    names = [*PlacesSun.concept_groups["weather"], *PlacesSun.concept_groups["material"]]
    counts = [(votes[:, bank.index(name)] == 1).sum() for name in names]
    assert (len(paths), counts) == (14340, [204, 102, 130, 312, 133, 541])


def test_a_few_of_the_published_images_are_called_a_sample(shared_data, disk):
    disk.scenes()
    (disk.root / "sun").symlink_to(shared_data / "formats/sun")
    splits = PlacesSun().load(disk.root)
    _, paths, votes = read_votes(disk.root)
    agreed = sum(Path(path).exists() for path in np.array(paths)[votes.max(axis=1) == 1])
    assert f"sample of {agreed} SUN images" in splits.label
    assert len(splits.skipped) == (votes.max(axis=1) == 1).sum() - agreed
