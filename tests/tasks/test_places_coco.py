import json
import shutil

import pytest
import torch

from cwbench.api import MissingData, UserError
from cwbench_tasks import _coco, _places
from cwbench_tasks.places_coco import PlacesCoco


@pytest.fixture
def sample(disk):
    disk.scenes(), disk.coco("train2017"), disk.coco("val2017", 5)
    return disk


def parts(splits):
    return splits.main_train, splits.main_test, splits.concept_train, splits.concept_test


def file_lists(disk, train_folder, val_folder):
    disk.text("places365/categories_places365.txt", "/y/yard 0\r\n/b/bakery/shop 1")
    disk.text("places365/places365_val.txt", "".join(f"{i}.png {i % 2}\n" for i in range(10)))
    disk.text("places365/places365_train_standard.txt", "/b/bakery/shop/0.png 1\n/y/yard/0.png 0\n")
    disk.folders(f"places365/{val_folder}", size=(256, 300))
    if train_folder:
        disk.folders(*(f"places365/{train_folder}/{name}" for name in ("y/yard", "b/bakery/shop")))


def test_an_empty_class_folder_is_named(disk):
    disk.scenes(), disk.coco("val2017")
    (disk.root / "places/train/pond").mkdir()
    assert "Classes with no training image: 'pond'." in PlacesCoco().load(disk.root).notes


def test_crops_leave_out_crowds_and_boxes_that_are_small_inside_the_image(sample):
    splits = PlacesCoco().load(sample.root)
    assert (splits.bank, splits.concepts) == (["person", "bed"], ["bed", "person"])
    assert splits.concept_test.labels.tolist() == [[True, False], [False, True]] * 5
    assert splits.concept_test.groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert splits.label == "sample of 20 scenes in 2 classes; sample of 15 COCO photographs"
    assert not (splits.weights or splits.budget or splits.notes or splits.skipped)

    boxes = splits.boxes
    assert (boxes.image[:4].tolist(), boxes.concept[:4].tolist()) == ([0, 0, 1, 1], [0, 1, 0, 1])
    assert boxes.corners[1].tolist() == pytest.approx([40.2 / 80, 10 / 60, 1, 45.5 / 60])
    assert boxes.images.path(1) == splits.concept_test.images.path(2)


def test_another_copy_of_the_data_gives_the_same_splits(disk, tmp_path):
    file_lists(disk, None, "val_256"), disk.coco("val2017")
    moved = shutil.copytree(disk.root, tmp_path / "élsewhere")
    here, there = PlacesCoco().load(disk.root), PlacesCoco().load(moved)
    for one, other in zip(parts(here), parts(there), strict=True):
        assert one.images.digest() == other.images.digest()
        assert torch.equal(one.labels, other.labels)
        assert torch.equal(one.groups, other.groups)


def test_copies_share_a_group_and_never_cross_the_split(sample):
    places, coco = sample.root / "places", sample.root / "coco"
    shutil.copy(places / "val/bar/0.png", places / "train/yard/0.png")
    shutil.copy(places / "train/bar/0.png", places / "train/bar/1.png")
    shutil.copy(coco / "val2017/0.png", coco / "train2017/3.png")
    splits = PlacesCoco().load(sample.root)
    assert [len(part.images) for part in parts(splits)] == [9, 10, 18, 10]
    assert splits.main_train.groups[0] == splits.main_train.groups[1]
    assert "yard/0.png" in splits.notes[0]
    assert "train2017/3.png" in splits.notes[1]


def test_bad_files_are_skipped_and_named(sample):
    sample.text("places/train/bar/1.png", "no"), sample.text("places/train/bar/._1.png", "no")
    sample.text("places/train/__MACOSX/1.png", "no"), sample.text("places/val/.DS_Store", "no")
    (sample.root / "coco/val2017/1.png").unlink()
    sample.image("coco/val2017/2.png", (40, 30))
    splits = PlacesCoco().load(sample.root)
    assert [line.removeprefix(f"{sample.root}/") for line in splits.skipped] == [
        "coco/val2017/1.png: missing",
        "coco/val2017/2.png: 40×30 px, but its boxes are for 80×60",
        "places/train/bar/1.png: not an image",
    ]
    assert [len(part.images) for part in parts(splits)] == [9, 10, 20, 6]
    assert len(splits.boxes.images) == 3


@pytest.mark.parametrize(
    ("train", "val", "year"),
    [("data_256", "val_256", 2017), ("data_large_standard", "val_large", 2014)],
)
def test_official_file_lists_take_their_order_from_the_categories(disk, train, val, year):
    file_lists(disk, train, val)
    disk.coco(f"train{year}", 2, "MSCOCO"), disk.coco(f"val{year}", 2, "MSCOCO")
    splits = PlacesCoco().load(disk.root)
    assert (splits.classes, splits.image_size) == (["yard", "bakery-shop"], 224)
    assert splits.main_train.labels.tolist() == [1, 0]
    assert PlacesCoco(image_size=96).load(disk.root).image_size == 96


def test_validation_sets_alone_are_split_by_us_and_say_so(disk):
    file_lists(disk, None, "val_256"), disk.coco("val2017")
    small = PlacesCoco().load(disk.root)
    assert [len(part.images) for part in parts(small)] == [8, 2, 12, 8]
    assert small.label.count("split by cwbench") == 2
    assert len(small.boxes.images) == 4

    file_lists(disk, "data_256", "val_256"), disk.coco("train2017")
    again = PlacesCoco(validation_only=True).load(disk.root)
    assert [part.images.digest() for part in parts(again)] == [
        part.images.digest() for part in parts(small)
    ]


def test_a_layout_with_a_training_set_wins_over_a_fetched_validation_set(disk):
    disk.scenes(), disk.folders("places/val_256"), disk.coco("val2017")
    disk.coco("train2014"), disk.coco("val2014")
    splits = PlacesCoco().load(disk.root)
    assert "split by" not in splits.label
    assert splits.concept_test.images.path(0).parent.name == "val2014"


def test_missing_data_says_where_it_looked_and_what_it_wants(disk):
    with pytest.raises(MissingData, match=rf"{disk.root}.*places/train/<class>"):
        PlacesCoco().load(disk.root)
    disk.scenes()
    with pytest.raises(MissingData, match=r"instances_val2017\.json"):
        PlacesCoco().load(disk.root)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-40], "truncated"),
        (lambda text: "[]", "as COCO instances"),
        (lambda text: text.replace('"categories"', '"other"'), "lacks 'categories'"),
        (lambda text: text.replace('"category_id": 65', '"category_id": 7'), "category_id 7"),
    ],
)
def test_a_damaged_annotation_file_is_named(sample, damage, cause):
    path = sample.root / "coco/annotations/instances_val2017.json"
    path.write_text(damage(path.read_text()))
    with pytest.raises(UserError, match=cause) as refusal:
        PlacesCoco().load(sample.root)
    assert str(path) in str(refusal.value)


def test_an_annotation_file_past_the_limit_is_refused(sample, monkeypatch):
    monkeypatch.setattr(_coco, "MAX_ANNOTATION_BYTES", 100)
    with pytest.raises(UserError, match="over the limit"):
        PlacesCoco().load(sample.root)


@pytest.mark.parametrize("slash", "-_")
def test_easy_folders_get_the_published_order_and_weights(shared_data, disk, slash):
    lines = (shared_data / "formats/places365/categories_places365.txt").read_text().splitlines()
    names = [line.split()[0][3:].replace("/", slash) for line in lines]
    for name in names:
        for split in ("train", "val"):
            disk.text(f"places365_standard/{split}/{name}/1.jpg", "")
    scenes = _places.list_scenes(disk.root)
    assert scenes.classes == names
    assert scenes.defaults(730)["weights"]["densenet161"] == "places365"
    assert not scenes.defaults(730)["budget"]

    everything = 1_803_460 + 36_500
    assert scenes.label(everything - 3) == "Places365"
    budget = scenes.defaults(everything)["budget"]
    assert budget == {"epochs": 1, "learning_rate": 0.05, "layers": "all"}


def test_official_annotations_beside_a_part_of_the_photographs_are_a_sample(sample, monkeypatch):
    monkeypatch.setitem(_coco._OFFICIAL, "2017", (5, 10))
    assert PlacesCoco().load(sample.root).label.endswith("; COCO 2017")
    (sample.root / "coco/train2017/0.png").unlink()
    assert PlacesCoco().load(sample.root).label.endswith("; sample of 14 COCO photographs")


def test_the_published_validation_list(shared_data, disk):
    shutil.copytree(shared_data / "formats/places365", disk.root / "lists-of-places")
    (disk.root / "val_256").mkdir()
    scenes = _places.list_scenes(disk.root)
    assert torch.tensor(scenes.val[1]).bincount().tolist() == [100] * 365
    assert scenes.label(36_500) == "Places365 validation set, split by cwbench"
    assert scenes.label(900).startswith("sample of 900 scenes")


def test_the_published_annotations(shared_data):
    path = shared_data / "formats/coco/instances_val2017_excerpt.json"
    found = _coco.read_instances(path, path.parent)
    assert (len(found.bank), found.bank[0], found.bank[-1]) == (80, "person", "toothbrush")
    boxes = json.loads(path.read_text())["annotations"]
    assert len(found.concept) == sum(not b["iscrowd"] and min(b["bbox"][2:]) >= 30 for b in boxes)


def test_the_real_sample_has_its_documented_counts(shared_data):
    objects = _coco.list_objects(shared_data / "places-coco")
    airplane = objects.val.bank.index("airplane")
    found = [(len(p.concept), (p.concept == airplane).sum()) for p in (objects.train, objects.val)]
    assert found == [(6869, 34), (4402, 22)]
    scenes = _places.list_scenes(shared_data / "places-coco")
    assert (len(scenes.classes), len(scenes.train[0]), len(scenes.val[0])) == (40, 10000, 4000)
