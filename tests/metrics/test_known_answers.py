"""Each metric on a case whose answer is known."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn
from torch import nn

from cwbench.api import Boxes, ConceptModel, Evidence, Readout
from cwbench.metrics.purity import weighted_precision
from cwbench.plugins.registry import METRICS
from cwbench.records.protocols import PAPER
from cwbench.records.statistics import resample

N = 600


def measure(name, **fields):
    random = np.random.default_rng(0)
    labels = fields.pop("labels", random.random((N, 2)) < 0.4)
    groups = np.arange(len(labels))
    defaults = dict.fromkeys(Evidence.__dataclass_fields__) | {
        "concepts": list("abcdef")[: labels.shape[1]],
        "labels": labels,
        "known": np.ones_like(labels),
        "groups": groups,
        "weights": resample(groups, PAPER),
        "main_weights": resample(groups, PAPER),
    }
    torch.manual_seed(0)
    with torch.no_grad():
        return METRICS.load(name)().measure(Evidence(**defaults | fields))


@pytest.fixture
def noisy():
    random = np.random.default_rng(1)
    labels = random.random((N, 3)) < 0.3
    return {"labels": labels, "scores": (labels + random.normal(size=labels.shape)).round(1)}


@pytest.mark.parametrize(
    ("name", "oracle"),
    [("purity_auc", sklearn.roc_auc_score), ("average_precision", sklearn.average_precision_score)],
)
def test_purity_equals_scikit_learns_on_the_known_rows(name, oracle, noisy):
    known = np.random.default_rng(2).random((N, 3)) < 0.7
    found = measure(name, known=known, **noisy)
    columns = list(zip(noisy["labels"].T, noisy["scores"].T, known.T, strict=True))
    assert found.per_concept == pytest.approx([oracle(y[k], s[k]) for y, s, k in columns])
    part = resample(np.arange(N), PAPER)[3] > 0
    expected = np.mean([oracle(y[k & part], s[k & part]) for y, s, k in columns])
    assert found.replicates[3] == pytest.approx(expected)


@given(st.integers(0, 999))
def test_weighted_precision_with_ties(seed):
    random = np.random.default_rng(seed)
    scores, labels, weights = random.integers(4, size=30), np.arange(30) < 8, random.random((1, 30))
    expected = sklearn.average_precision_score(labels, scores, sample_weight=weights[0])
    assert weighted_precision(scores, labels, weights)[0] == pytest.approx(expected)


def test_auc_matrix_has_a_row_for_each_score(noisy):
    noisy["scores"][:, 0] = noisy["labels"][:, 1]
    matrix = measure("auc_matrix", **noisy).details["matrix"]
    assert matrix[0, 1] == 1
    expected = sklearn.roc_auc_score(noisy["labels"][:, 0], noisy["scores"][:, 1])
    assert matrix[1, 0] == pytest.approx(expected)


def test_correlations(noisy):
    scores = noisy["scores"] @ np.array([[1, 0, 1], [0, 1, -1], [0, 0, 1]])
    expected = abs(np.corrcoef(scores.T))[np.triu_indices(3, 1)].mean()
    assert measure("score_correlation", **noisy | {"scores": scores}).value == pytest.approx(
        expected
    )
    with_dead_channel = np.array([[4, -1, 0], [-1, 1, 0], [0, 0, 0]])
    assert measure("axis_correlation", covariance=with_dead_channel).value == pytest.approx(0.5)


@pytest.mark.parametrize("centred", [False, True])
def test_similarity_equals_the_sum_over_all_pairs(centred, noisy):
    labels, mean = noisy["labels"], np.array([3, 1, 2.0])
    vectors = noisy["scores"] + mean + 0.01
    cosines = sklearn.pairwise.cosine_similarity(vectors - centred * mean)
    if centred:
        np.fill_diagonal(cosines, np.nan)
    d = np.array([[np.nanmean(cosines[p][:, q]) for q in labels.T] for p in labels.T])
    expected = np.mean([d[p, q] / (d[p, p] * d[q, q]) ** 0.5 for p, q in [(0, 1), (0, 2), (1, 2)]])
    name = "centred_similarity" if centred else "similarity_ratio"
    assert measure(name, labels=labels, vectors=vectors, mean=mean).value == pytest.approx(expected)


def test_concept_similarity_is_the_ratio_on_standardised_scores(noisy):
    standard = (noisy["scores"] - noisy["scores"].mean(0)) / noisy["scores"].std(0)
    expected = measure("similarity_ratio", labels=noisy["labels"], vectors=standard).value
    found = measure("concept_similarity", **noisy | {"scores": noisy["scores"] * [1, 50, 3] + 7})
    assert found.value == pytest.approx(expected)
    part = resample(np.arange(N), PAPER)[1] > 0
    alone = measure("concept_similarity", **{key: rows[part] for key, rows in noisy.items()})
    assert found.replicates[1] == pytest.approx(alone.value)
    same = measure(
        "concept_similarity", **noisy | {"scores": noisy["labels"].sum(1)[:, None] * np.ones(3)}
    )
    assert same.value == pytest.approx(1)


def test_the_labels_own_correlation_stands_beside_the_scores(noisy):
    expected = abs(np.corrcoef(noisy["labels"].T))[np.triu_indices(3, 1)].mean()
    assert measure("score_correlation", **noisy).details["labels"] == pytest.approx(expected)


def test_purity_within_class_counts_only_pairs_of_one_class(noisy):
    classes = np.random.default_rng(3).integers(-1, 3, N)
    found = measure("purity_within_class", example_classes=classes, **noisy)
    y, score = noisy["labels"][:, 0], noisy["scores"][:, 0]
    pairs = (classes[y, None] == classes[~y]) & (classes[~y] >= 0)
    wins = (1 + np.sign(score[y, None] - score[~y])) / 2
    assert found.per_concept[0] == pytest.approx(wins[pairs].mean())
    assert measure("purity_within_class", **noisy) is None


def test_a_score_that_knows_only_the_class_is_pure_overall_and_at_chance_within():
    classes = np.arange(N) % 2
    labels = np.random.default_rng(0).random((N, 2)) < np.array([[0.05, 0], [0.95, 1]])[classes]
    fields = {"labels": labels, "scores": np.tile(classes[:, None], 2), "example_classes": classes}
    assert measure("purity_auc", **fields).value > 0.95
    within = measure("purity_within_class", **fields)
    assert (within.value, within.details["decided_by_class"]) == (0.5, ["b"])


def test_accuracies_equal_scikit_learns():
    random = np.random.default_rng(0)
    targets = random.choice(8, N, p=np.arange(1, 9) / 36)
    main = {
        "targets": targets,
        "logits": random.normal(size=(N, 8)) + np.eye(8)[targets] * targets[:, None] / 3,
    }
    for name, k in (("top1", 1), ("top5", 5)):
        expected = sklearn.top_k_accuracy_score(targets, main["logits"], k=k)
        assert measure(name, **main).value == pytest.approx(expected)
    expected = sklearn.balanced_accuracy_score(targets, main["logits"].argmax(1))
    assert measure("balanced_accuracy", **main).value == pytest.approx(expected)


def test_impurity_and_leakage_see_a_concept_hidden_in_anothers_score():
    random = np.random.default_rng(0)
    labels, hidden = random.random((2000, 2)) < 0.5, random.random(2000) < 0.5
    pure = labels.astype(float)
    assert measure("oracle_impurity", labels=labels, scores=pure).value == pytest.approx(
        0, abs=0.01
    )
    # Each score tells both labels, so two of the four AUCs rise by 0.5.
    impure = measure("oracle_impurity", labels=labels, scores=pure @ [[2, 1], [1, 2]])
    assert impure.value == pytest.approx(0.5**0.5, abs=0.06)
    task = {"labels": labels, "example_classes": 2 * labels[:, 0] + hidden}
    assert measure("leakage", scores=pure, **task).value == 0
    leaky = pure + 0.4 * hidden[:, None]
    assert measure("leakage", scores=leaky, **task).value == pytest.approx(0.5, abs=0.06)


def test_refitting_metrics(noisy):
    scores = noisy["scores"]
    steady = SimpleNamespace(refit=lambda seed_offset: np.exp(scores * seed_offset))
    assert measure("stability", lab=steady, **noisy).value == pytest.approx(1)
    fickle = SimpleNamespace(refit=lambda seed_offset: scores * (-1) ** seed_offset)
    assert measure("stability", lab=fickle, **noisy).value == pytest.approx(-1 / 3)
    learner = SimpleNamespace(refit=lambda examples: noisy["labels"] * float(examples > 10))
    curve = measure("purity_curve", lab=learner, **noisy)
    assert curve.details["purity"].tolist() == [0.5, 0.5, 1, 1]
    assert curve.value == 0.75


class Residual(nn.Module):
    """The class follows channel 0 of the branch; the skip path carries `skip` times the input."""

    def __init__(self, skip):
        super().__init__()
        self.site, self.head, self.skip = nn.Identity(), nn.Linear(8, 2, bias=False), skip
        self.head.weight.data = torch.eye(2, 8) * torch.tensor([[1.0], [0]])

    def forward(self, x):
        return self.head((self.site(x) + self.skip * x).mean((2, 3)))


def in_a_network(name, skip=0, boxes=None, maps=None):
    labels = np.random.default_rng(0).random((N, 2)) < 0.4
    if maps is None:
        maps = torch.randn(N, 8, 2, 2, generator=torch.Generator().manual_seed(0))
        maps[:, :2] += 3 * torch.tensor(labels)[..., None, None]
    model = ConceptModel(Residual(skip), "site", Readout(torch.eye(2, 8)))
    lab = SimpleNamespace(
        model=model,
        readout=model.readout,
        axes_per_concept=1,
        boxes=boxes,
        inputs=lambda _, rows: iter([maps[rows]]),
    )
    return measure(name, labels=labels, lab=lab, mean=np.zeros(8))


def test_removal_matters_only_for_the_direction_that_the_head_reads():
    used, unused = in_a_network("direction_removal").per_concept
    assert used > 5
    assert unused == pytest.approx(0, abs=1e-4)


def test_bypass_is_whole_with_a_skip_path_and_nil_without():
    assert in_a_network("bypass", skip=0).value < 0.15
    bypassed = in_a_network("bypass", skip=1)
    assert bypassed.value > 0.99
    assert bypassed.details["skip_path"].min() > 0.99


def test_localisation_counts_the_peaks_in_a_box():
    maps = torch.zeros(2, 8, 4, 4)
    maps[:, :2, 0, 3] = 1  # Top right, in both photographs and for both concepts.
    top_right, bottom_left = [0.5, 0, 1, 0.5], [0, 0.5, 0.5, 1]
    corners = torch.tensor([top_right, bottom_left, [0.96, 0, 0.98, 0.02]])
    boxes = Boxes(None, torch.tensor([0, 1, 1]), torch.tensor([0, 0, 1]), corners)
    found = in_a_network("localisation", boxes=boxes, maps=maps)
    assert found.per_concept.tolist() == [0.5, 1]
    assert found.details["chance"].tolist() == [1 / 4, 1 / 16]


def test_worst_group_is_the_lowest_accuracy_of_a_group_that_is_large_enough():
    classes, labels = np.arange(N) % 2, np.stack([np.arange(N) < 100, np.arange(N) >= N - 6], 1)
    wrong = (np.arange(N) < 40) & (classes == 1) | labels[:, 1]
    fields = {"example_classes": classes, "example_logits": np.eye(2)[classes ^ wrong]}
    found = measure("worst_group", labels=labels, classes=["cat", "dog"], **fields)
    assert (found.value, found.details) == (pytest.approx(0.6), {"group": "dog with a"})
    assert measure("worst_group", labels=labels) is None
