from collections import Counter

import pytest

from cwbench.api import MissingData, UserError
from cwbench.data.banks import attribute_groups, narrowed
from cwbench_tasks import _lesions
from cwbench_tasks.isic import Isic

HEADER = "isic_id,patient_id,age_approx,clin_size_long_diam_mm,diagnosis_1,diagnosis_confirm_type"
AGES, SIZES = ("0", "15.0", "20", "45", ""), ("9.9", "10", "")


@pytest.fixture
def export(disk):
    """Patients with two images each, and two images that must be left out."""
    rows = [
        f"ISIC_{i},IP_{i // 2},{AGES[i // 2 % 5]},{SIZES[i % 3]},"
        f"{'Malignant' if i % 4 == 0 else 'Benign'},histopathology"
        for i in range(120)
    ]
    rows += ["ISIC_120,,5,5,Indeterminate,histopathology", "ISIC_121,,5,5,Benign,serial imaging"]
    for i in range(122):
        disk.image(f"images/ISIC_{i}{'_downsampled' * (i == 7)}.JPG")
    disk.text("metadata.csv", "\r\n".join([HEADER, *rows]))
    return disk


def numbers(part):
    return [int(part.images.path(row).stem.split("_")[1]) for row in range(len(part.images))]


def without(disk, *columns):
    rows = [line.split(",") for line in (disk.root / "metadata.csv").read_text().splitlines()]
    kept = [[cell for at, cell in enumerate(row) if at not in columns] for row in rows]
    disk.text("metadata.csv", "\n".join(map(",".join, kept)))


def test_patients_stay_in_one_split_and_concepts_follow_it(export):
    splits = Isic().load(export.root)
    train, test = numbers(splits.main_train), numbers(splits.main_test)
    assert sorted(train + test) == list(range(120))
    assert len(test) == pytest.approx(24, abs=4)
    assert not {i // 2 for i in train} & {i // 2 for i in test}
    assert splits.main_test.labels.tolist() == [i % 4 == 0 for i in test]
    assert len(splits.main_test.groups.unique()) == len(test) / 2
    assert set(numbers(splits.concept_train)) <= set(train)
    assert set(numbers(splits.concept_test)) <= set(test)
    assert splits.label == "ISIC export of 120 images, split by patient"


def test_age_zero_is_young_and_a_blank_is_unknown(export):
    splits = Isic().load(export.root).core
    assert splits.bank == splits.concepts == ["age < 20", "size >= 10 mm"]
    part = splits.concept_train
    assert part.labels.tolist() == [[i // 2 % 5 < 2, i % 3 == 1] for i in numbers(part)]
    assert part.known.tolist() == [[i // 2 % 5 < 4, i % 3 < 2] for i in numbers(part)]


def test_any_column_is_a_concept_and_leaves_the_default_run_as_it_was(export):
    before = Isic().load(export.root).core
    sexes = "male", "Female", "unknown"
    rows = [f"ISIC_{i},{sexes[i % 3]},{i % 7}.5,CC-0" for i in range(122)]
    export.text("more.csv", "\n".join(["image,Sex,depth,licence", *rows]))
    splits = Isic().load(export.root)
    assert splits.concepts == before.concepts
    assert "licence has the one value 'CC-0'" in " ".join(splits.notes)
    groups = attribute_groups(splits)
    assert (groups["sex"], groups["depth"]) == (["sex=Female"], ["depth>=3.5"])
    part, column = narrowed(splits, groups["sex"]).concept_train, splits.bank.index("sex=Female")
    assert part.labels[:, column].tolist() == [i % 3 == 1 for i in numbers(part)]
    assert part.known[:, column].tolist() == [i % 3 < 2 for i in numbers(part)]
    default = narrowed(splits, splits.concepts)
    assert (default.bank, numbers(default.concept_test)) == (
        before.bank,
        numbers(before.concept_test),
    )


def test_unconfirmed_diagnoses_can_be_asked_for(export):
    splits = Isic(histopathology_only=False).load(export.root)
    assert {120, 121} & {*numbers(splits.main_train), *numbers(splits.main_test)} == {121}


def test_a_missing_column_is_named_and_the_rest_runs(export):
    without(export, 1, 3, 5)
    splits = Isic().load(export.root)
    assert splits.core.bank == splits.concepts == ["age < 20"]
    for column in ("patient_id", "clin_size_long_diam_mm", "diagnosis_confirm_type"):
        assert any(column in note for note in splits.notes)
    without(export, 1)
    with pytest.raises(UserError, match="neither age_approx nor clin_size_long_diam_mm"):
        Isic().load(export.root)


def test_a_rare_concept_is_not_a_default(export):
    text = (export.root / "metadata.csv").read_text()
    export.text("metadata.csv", text.replace(",10,", ",3,").replace(",3,", ",12,", 3))
    splits = Isic().load(export.root)
    assert (len(splits.core.bank), splits.concepts) == (2, ["age < 20"])
    assert "'size >= 10 mm'" in splits.notes[-1]


def test_tables_that_disagree_are_refused_until_one_is_chosen(export):
    export.text("other.csv", "image_name,target\nISIC_3,1\n")
    with pytest.raises(UserError, match=r"other\.csv, line 2: diagnosis of ISIC_3 is malignant"):
        Isic().load(export.root)
    (export.root / "images/ISIC_3.JPG").unlink()
    assert Isic(tables="metadata.csv").load(export.root).skipped == [
        f"{export.root}/ISIC_3: missing"
    ]


def test_missing_tables_and_images(disk):
    with pytest.raises(MissingData, match=r"metadata\.csv"):
        Isic().load(disk.root)
    disk.text("metadata.csv", "name,age,benign_malignant\nISIC_1,5,benign\n")
    with pytest.raises(MissingData, match="such as ISIC_1"):
        Isic().load(disk.root)


@pytest.mark.parametrize(
    ("names", "benign", "malignant", "neither", "histopathology"),
    [
        (["msk_lesion_size_2020"], 1074, 148, 73, 1295),
        (["archive_2024_metadata"], 76, 21, 3, 65),
        (["HAM10000_metadata"], 8061, 1627, 327, 5340),
        (["ISIC_2020_Training_GroundTruth_v2"], 32542, 584, 0, 0),
        (["ISIC_2019_Training_GroundTruth", "ISIC_2019_Training_Metadata"], 15991, 8473, 867, 0),
    ],
)
def test_the_published_tables(shared_data, names, benign, malignant, neither, histopathology):
    paths = [shared_data / f"formats/isic/{name}.csv" for name in names]
    lesions = _lesions.join([_lesions.read_lesion_table(path) for path in paths])
    expected = Counter(benign=benign, malignant=malignant, indeterminate=neither)
    assert Counter(lesions.diagnosis.values()) == expected
    assert sum(lesions.histopathology.values()) == histopathology
    assert lesions.age and lesions.owners
    if names[0].startswith("msk"):
        assert sum(size >= 10 for size in lesions.size.values()) == 205
        assert sum(age < 20 for age in lesions.age.values()) == 3


def test_the_real_export(shared_data):
    splits = Isic().load(shared_data / "isic")
    assert (splits.concepts, attribute_groups(splits)["sex"]) == (["age < 20"], ["sex=female"])
    splits = splits.core
    assert splits.main_train.labels.bincount().tolist() == [418, 115]
    assert splits.main_test.labels.bincount().tolist() == [104, 29]
    assert (splits.concept_train.labels.sum(), splits.concept_test.labels.sum()) == (100, 25)
