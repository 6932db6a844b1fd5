import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cwbench.api import ImageTensors, UserError
from cwbench_tasks._artefacts import ARTEFACTS, plant
from cwbench_tasks.planted import BANK, Planted
from cwbench_tasks.shapes import Shapes


@pytest.fixture(scope="module")
def base():
    return Shapes(images=3000).load(None)


def canvas(size):
    y, x = np.indices((size, size))
    return np.stack([(7 * x + y) % 256, (3 * x * y) % 256, 255 - (5 * y) % 256], 2).astype(np.int32)


def test_the_pixels_are_the_same_on_every_machine():
    drawn = [plant(canvas(96), name, np.random.RandomState(j)) for j, name in enumerate(ARTEFACTS)]
    assert all(np.issubdtype(pixels.dtype, np.integer) for pixels in drawn)
    content = hashlib.sha256(np.array(drawn, np.uint8).tobytes()).hexdigest()[:16]
    assert content == "3c7069a0df2a039a", "raise _DRAWING if the artefacts are meant to change"


@given(st.sampled_from(BANK), st.sampled_from([32, 96, 225]), st.integers(0, 2**31))
def test_every_artefact_shows_and_stays_within_eight_bits(name, size, seed):
    pixels = plant(canvas(size), name, np.random.RandomState(seed))
    assert pixels.min() >= 0 and pixels.max() <= 255
    assert (pixels != canvas(size)).any()


@pytest.mark.parametrize("seed", [0, 1])
def test_each_role_has_its_frequencies(seed, base):
    splits = Planted(seed=seed).derive(base)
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
