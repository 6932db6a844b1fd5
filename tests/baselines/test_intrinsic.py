import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import cwbench
from cwbench.nn import ConceptAxes
from cwbench.support.errors import UserError
from cwbench_baselines.aux_loss import concept_cross_entropy
from cwbench_baselines.cw_plus import ranking_loss


def purity(fitted):
    return roc_auc_score(fitted.space.bench.examples.concept_test.labels, fitted.test()[0])


@pytest.mark.parametrize("name", ["cw", "cw-plus", "aux-loss", "cbm"])
def test_a_checkpoint_scores_the_same_after_reloading(name, run, fit, tmp_path):
    (outcome,) = run(name)
    (path,) = (tmp_path / "results").glob("*/*/*.safetensors")
    model, bench = cwbench.load(path), fit("random").space.bench
    pixels, test = bench.splits.concept_test.images.pixels, bench.examples.concept_test
    with torch.no_grad():
        auc = roc_auc_score(test.labels, model.scores(pixels))
        top1 = (model(pixels).argmax(1) == bench.examples.main_test.labels).float().mean()
    assert auc == pytest.approx(outcome.record.metrics["purity_auc"].value, abs=1e-4)
    assert auc > 0.55
    assert top1 == pytest.approx(outcome.record.metrics["top1"].value)
    assert model.concepts == ["square", "cross", "ring", "bar", "triangle"]
    assert model.site == "block3.bn1"


@pytest.mark.parametrize(("steps", "wanted", "expected"), [(3, 20, 3), (12, 4, 4), (41, 1, 2)])
def test_cw_aligns_enough_however_short_the_run(steps, wanted, expected, run):
    (outcome,) = run("cw", {"train.steps": steps, "alignments": wanted})
    assert outcome.record.counts["steps"] == steps
    assert outcome.record.counts["alignments"] == expected


def test_cw_whitens_and_keeps_its_accuracy_in_evaluation_mode(run):
    cw, plain = (o.record.metrics for o in run("cw,random", {"train.steps": 40}))
    assert cw["axis_correlation"].value < plain["axis_correlation"].value / 4
    assert cw["top1"].value > plain["top1"].value - 0.1


def test_cw_refuses_a_site_that_is_no_batchnorm_before_training(run):
    with pytest.raises(UserError, match="not a plain BatchNorm"):
        run("cw", layer="block3.conv1")


def test_cw_plus_predicts_as_the_batchnorm_network_does(fit):
    plus, plain = fit("cw-plus"), fit("probe")
    logits = [fitted.space.main_test["logits"] for fitted in (plus, plain)]
    np.testing.assert_allclose(*logits, atol=1e-4)
    assert purity(plus) > purity(plain) - 0.03


def test_cw_plus_with_two_sites_groups_and_a_concept_loss(fit):
    settings = {"more_sites": "block3.bn1", "axes_per_concept": 2, "concept_weight": 1}
    fitted = fit("cw-plus", settings, layer="4")
    sites = [module for module in fitted.model.modules() if isinstance(module, ConceptAxes)]
    assert [site.axes_per_concept for site in sites] == [2, 2]
    assert not any(torch.equal(site.rotation, torch.eye(len(site.mean))) for site in sites)
    assert purity(fitted) > 0.6


def test_cw_plus_names_a_further_site_that_is_frozen(run):
    with pytest.raises(UserError, match=r"'block1\.bn1' is not in the part"):
        run("cw-plus", {"more_sites": "block1.bn1"})


def test_the_bottleneck_predicts_from_its_scores_alone(fit):
    fitted = fit("cbm")
    inputs = next(fitted.inputs("main", range(8)))
    assert torch.allclose(fitted.model(inputs), fitted.model.net.head(fitted.model.scores(inputs)))


def test_the_concept_losses_against_closed_forms():
    scores, y = torch.tensor([[1.0, 9], [-1, 9]]), torch.tensor([[True, False], [False, False]])
    known = torch.tensor([[True, False], [True, False]])
    assert concept_cross_entropy(scores, y, known) == pytest.approx(np.log1p(np.exp(-1)))
    one = (tensor[:, :1] for tensor in (scores, y, known))
    assert ranking_loss(*one) == pytest.approx(np.log1p(np.exp(-4 / 2**0.5)))
