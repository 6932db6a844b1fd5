import hashlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cwbench.api import Artefact, ImageTensors, UserError
from cwbench.records import read_record
from cwbench.runner import rebuild
from cwbench_tasks._draws import shortcuts_of
from cwbench_tasks.planted import BANK, Planted
from cwbench_tasks.shapes import Shapes


@pytest.fixture(scope="module")
def base():
    return Shapes(images=3000).load(None)


def canvas(height, width):
    y, x = np.indices((height, width))
    planes = [(7 * x + y) % 256, (3 * x * y) % 256, 255 - (5 * y) % 256]
    return torch.tensor(np.array(planes, np.uint8))


def test_the_pixels_are_the_same_on_every_machine():
    drawn = [Artefact.of(name).draw(canvas(96, 96), np.random.RandomState(0)) for name in BANK]
    content = hashlib.sha256(torch.stack(drawn).numpy().tobytes()).hexdigest()[:16]
    assert content == "c2be5757b1b10c6b", "raise the version of an artefact that is meant to change"


@given(st.sampled_from(BANK), st.sampled_from([32, 96, 225]), st.integers(0, 2**31))
def test_every_artefact_shows_and_stays_within_eight_bits(name, height, seed):
    pixels = canvas(height, 96).permute(1, 2, 0).numpy().astype(np.int32)
    drawn = Artefact.of(name).at_full_strength(pixels, np.random.RandomState(seed))
    assert np.issubdtype(drawn.dtype, np.integer)
    assert drawn.min() >= 0 and drawn.max() <= 255
    assert (drawn != pixels).any()


@given(st.integers(1, 9), st.integers(1, 4), st.integers(0, 3), st.integers(0, 99))
def test_in_a_round_of_draws_every_artefact_is_a_shortcut_equally_often(count, each, later, seed):
    each = min(each, count)
    drawn = [shortcuts_of(later * count + turn, count, each, seed) for turn in range(count)]
    assert all(len(set(shortcuts)) == each for shortcuts in drawn)
    assert np.bincount(np.ravel(drawn)).tolist() == [each] * count


def test_no_draw_for_tuning_has_the_shortcuts_of_a_published_one():
    drawn = [frozenset(shortcuts_of(draw, 6, 2, 0)) for draw in range(120)]
    assert len(set(drawn[:6])) == 6
    assert set(drawn[:6]).isdisjoint(drawn[6:])
    assert len(frozenset.union(*drawn[6:9])) == 6


def test_draws_differ_in_the_biased_training_images_alone(base):
    def shared(splits):
        parts = splits.main_test, splits.main_validation, splits.unbiased_train
        pairs = splits.train_pairs, splits.test_pairs, splits.validation_pairs
        sets = [each.showing(j) for each in pairs for j in (None, *range(len(BANK)))]
        return [images.digest() for images in (*sets, *(part.images for part in parts))]

    first, second, reseeded = (
        p.derive(base) for p in (Planted(), Planted(draw=1), Planted(seed=1))
    )
    assert shared(first) == shared(second) != shared(reseeded)
    assert first.main_train.images.digest() != second.main_train.images.digest()
    assert (first.label, *first.shortcuts) == (second.label, "bubble", "pen")


@pytest.mark.parametrize("draw", [0, 7])
def test_each_role_has_its_frequencies(draw, base):
    splits = Planted(draw=draw).derive(base)
    y, classes = splits.concept_train.labels.numpy(), splits.main_train.labels.numpy()
    assert len(set(splits.shortcuts.values())) == 2
    for name, number in splits.shortcuts.items():
        column = y[:, BANK.index(name)]
        assert column[classes == number].mean() == pytest.approx(0.95, abs=0.01)
        assert column[classes != number].mean() == pytest.approx(0.02, abs=0.002)
    others = y[:, [name not in splits.shortcuts for name in BANK]]
    assert others.mean(0) == pytest.approx(0.25, abs=0.02)
    assert (np.corrcoef(others.T)[np.triu_indices(4, 1)] > 0.5).sum() == 1

    y, classes = splits.concept_test.labels.numpy(), splits.main_test.labels.numpy()
    assert np.array([y[classes == c].mean(0) for c in range(8)]) == pytest.approx(0.25, abs=0.02)
    assert abs(np.corrcoef(y.T)[np.triu_indices(6, 1)]).max() < 0.12


def test_the_seed_draws_the_roles_and_independent_examples_are_unbiased(base):
    assert len({str(Planted(seed=seed).derive(base).shortcuts) for seed in range(4)}) == 4
    biased, independent = (Planted(examples=e).derive(base) for e in ("biased", "independent"))
    assert biased.main_train.images.digest() == independent.main_train.images.digest()
    assert independent.concept_train.images.digest() == independent.unbiased_train.images.digest()
    assert independent.concept_train.labels.float().mean(0) == pytest.approx(0.25, abs=0.01)


def test_a_pair_differs_in_its_concept_alone_and_no_photograph_is_in_two_splits(base):
    splits = Planted().derive(base)
    pairs, test = splits.test_pairs, splits.concept_test
    for row in np.flatnonzero(test.labels.sum(1) == 1)[:12]:
        planted = pairs.planted[int(test.labels[row].int().argmax())]
        assert torch.equal(planted.read(row, 32), test.images.read(row, 32))
        assert not torch.equal(planted.read(row, 32), pairs.clean.images.read(row, 32))
    assert torch.equal(pairs.clean.images.read(5, 32), base.main_test.images.read(5, 32))
    trained = {*splits.main_train.groups.tolist(), *splits.train_pairs.clean.groups.tolist()}
    assert trained.isdisjoint(splits.main_validation.groups.tolist())


def test_a_sample_of_the_classes_keeps_their_names(base):
    splits = Planted(most_classes=3).derive(base)
    assert len(splits.classes) == len(splits.main_train.labels.unique()) == 3
    test = splits.test_pairs.clean
    names = [base.classes[number] for number in base.main_test.labels[test.images.rows]]
    assert [splits.classes[number] for number in test.labels] == names


@pytest.mark.parametrize(
    ("images", "classes", "says"), [(100, 1, "2 shortcuts need"), (15, 8, "20 test images")]
)
def test_too_small_a_base_is_refused(images, classes, says, base):
    test = base.main_test
    few = replace(
        test,
        images=ImageTensors(test.images.pixels[:images]),
        labels=test.labels[:images] % classes,
    )
    with pytest.raises(UserError, match=says):
        Planted().derive(replace(base, main_test=few))


MINE = """
import torch

def ruler(image):
    image[:, -4:, ::2] = torch.rand(())
    return image

def idle(image):
    return image
"""


def test_a_users_function_is_planted_as_a_shortcut(base, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    splits = Planted(artefacts=f"{tmp_path}/mine.py:ruler").derive(base)
    assert list(splits.shortcuts) == splits.bank == ["ruler"]
    clean, ruled = (splits.test_pairs.showing(j).read(3, 32) for j in (None, 0))
    assert torch.equal(clean[:, :-4], ruled[:, :-4]) and len(ruled[:, -4:, ::2].unique()) == 1
    for artefacts, says in (
        (f"pen,{tmp_path}/mine.py:idle", "'idle' leaves the images as they are"),
        ("pen, Pen", "a name of its own"),
        ("pens", "Did you mean pen"),
    ):
        with pytest.raises(UserError, match=says):
            Planted(artefacts=artefacts).derive(base)


def test_a_record_never_chooses_an_artefacts_code():
    settings = {"base": "shapes", "artefacts": "pen, ./theirs.py:ruler"}
    record = SimpleNamespace(task="planted", setup=SimpleNamespace(task_settings=settings))
    with pytest.raises(UserError, match="never chooses code"):
        rebuild._task(record, None)
    assert rebuild._task(record, "./own.py:ruler").artefacts == "pen,./own.py:ruler"


def test_a_record_of_release_2_is_not_rebuilt_with_todays_artefacts():
    record = read_record(min(Path(__file__).parents[1].glob("fixtures/release-2/planted/lda/*")))
    with pytest.raises(UserError, match="fainter artefacts of release 2"):
        rebuild.site_of(record, None, rebuild.Given())
