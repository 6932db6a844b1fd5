import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from cwbench.nn import convert, fit_axes, output_at


def fitted(maps, y, known=None, decorrelation=0.5, **options):
    net = nn.Sequential(nn.Identity())
    site = convert(net, "0", ["a", "b"], [maps], **options)
    vectors = output_at(net, site.axes, maps).mean((2, 3))
    fit_axes(site, vectors, y, known, decorrelation=decorrelation)
    return net, site, site.scores(output_at(net, site.axes, maps))


@pytest.fixture
def mixed():
    """Two concepts that each shift one source, seen through a mixing matrix."""
    torch.manual_seed(0)
    y, sources = torch.rand(1500, 2) < 0.3, torch.randn(1500, 8, 2, 2)
    sources[:, :2] += y[..., None, None]
    return torch.einsum("nshw,sd->ndhw", sources, torch.randn(8, 8) + 2 * torch.eye(8)), y, sources


def test_each_axis_recovers_its_source_and_the_function_stays(mixed):
    maps, y, sources = mixed
    net, site, scores = fitted(maps, y)
    agreement = torch.corrcoef(torch.cat([scores, sources[:, :2].mean((2, 3))], 1).T)
    assert agreement[0, 2] > 0.97 and agreement[1, 3] > 0.97
    assert torch.allclose(site.rotation.T @ site.rotation, torch.eye(8), atol=1e-5)
    assert torch.allclose(net(maps), maps, atol=1e-4)


def test_a_group_of_axes_scores_as_the_single_axis_does(mixed):
    maps, y, _ = mixed
    single, grouped = (fitted(maps, y, axes_per_concept=g)[2] for g in (1, 3))
    assert torch.allclose(grouped * 3**0.5, single, atol=1e-3)


def test_split_signs_sees_a_concept_that_only_changes_the_spread(mixed):
    _, y, _ = mixed
    maps = torch.randn(1500, 4, 3, 3)
    maps[:, :2] *= 1 + 2 * y[..., None, None]
    net, _, scores = fitted(maps, y, split_signs=True)
    assert roc_auc_score(y, scores) > 0.95 > 0.6 > roc_auc_score(y, fitted(maps, y)[2])
    assert torch.allclose(net(maps), maps, atol=1e-4)
    (gradient,) = torch.autograd.grad(
        net(zeros := torch.zeros(1, 4, 1, 1).requires_grad_()).sum(), zeros
    )
    assert torch.allclose(gradient, torch.ones(1, 4, 1, 1), atol=1e-4)


@pytest.mark.parametrize("together", [False, True])
def test_decorrelation_parts_the_scores_only_as_far_as_the_labels_part(together, mixed):
    _, y, _ = mixed
    y[: 1400 * together, 1] = y[: 1400 * together, 0]
    maps = torch.randn(1500, 8, 3, 3)
    maps[:, :2] += 0.4 * y[..., None, None]
    # Noise that both concepts' channels share, and only over whole images.
    maps[:, :2] += 0.5 * torch.randn(1500, 1, 1, 1)
    free, parted = (torch.corrcoef(fitted(maps, y, None, w)[2].T)[0, 1] for w in (0, 10))
    assert abs(free) > 0.15
    assert abs(parted - together * free) < 0.05


def test_unknown_labels_count_for_nothing(mixed):
    maps, y, _ = mixed
    known = torch.rand(y.shape) < 0.5
    assert torch.equal(fitted(maps, y, known)[2], fitted(maps, y ^ ~known, known)[2])


def test_a_concept_without_examples_is_named(mixed):
    maps, y, _ = mixed
    with pytest.raises(ValueError, match="'b' needs both"):
        fitted(maps, y & torch.tensor([True, False]))
