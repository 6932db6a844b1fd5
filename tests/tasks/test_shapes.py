from pathlib import Path

import numpy as np
import torch

from cwbench_tasks.shapes import CONCEPTS, Shapes


def test_the_truth_is_as_documented():
    splits = Shapes(images=2000).load(Path())
    labels, classes = splits.concept_train.labels, splits.main_train.labels
    for row in range(50):
        named = {name for name, there in zip(CONCEPTS[:3], labels[row], strict=False) if there}
        assert set(splits.classes[classes[row]].split(" + ")) == (named or {"none"})
    expected = np.eye(5)
    expected[2, 3] = expected[3, 2] = 0.7
    np.testing.assert_allclose(np.corrcoef(labels.T), expected, atol=0.07)


def test_a_box_holds_something_brighter_than_the_image():
    boxes = Shapes(images=300).load(Path()).boxes
    leads = []
    for image, corners in zip(boxes.image, (32 * boxes.corners).round().int(), strict=True):
        pixels, (left, top, right, bottom) = boxes.images.pixels[image].float(), corners
        leads.append(pixels[:, top:bottom, left:right].mean() - pixels.mean())
    assert (torch.stack(leads) > 0).float().mean() > 0.9


def test_the_seed_decides_the_images():
    a, b, c = (Shapes(images=100, seed=s).load(Path()).main_test.images.digest() for s in (0, 0, 1))
    assert a == b != c
