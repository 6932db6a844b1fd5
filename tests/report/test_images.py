"""What needs a network: importance on `shapes`, the image panels and `explain`."""

import csv
import re

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import percentileofscore

from cwbench.leaderboard.grouping import group
from cwbench.records import write_record
from cwbench.report import choosing, explanation, viewer
from cwbench.report.viewer import Viewer, receptive_field
from cwbench.runner.rebuild import Given, reopen
from cwbench.support.errors import UserError


@pytest.fixture(scope="module")
def linear(runs):
    return Viewer(reopen(runs.records["mean-difference", 6], given=Given(device="cpu")))


@pytest.fixture(scope="module")
def lone_square(linear, tmp_path_factory):
    """The test image that mean-difference finds most square, among those of the class "square"."""
    places = [place for place in range(len(linear.rows)) if linear.class_of(place) == "square"]
    (pixels,) = linear.pixels([max(places, key=lambda place: linear.scores[place, 0])])
    path = tmp_path_factory.mktemp("image") / "a square.png"
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(path)
    return path


def table(folder, name):
    (path,) = folder.rglob(f"{name}.csv")
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


@pytest.mark.parametrize("method", ["cw-plus", "cbm"])
def test_importance_finds_the_concepts_that_decide_the_class(runs, method):
    found = runs.records[method, 6].metrics["importance"].per_concept
    assert min(found["square"], found["cross"], found["ring"]) > 1.3
    assert found["triangle"] == pytest.approx(1, abs=0.15)


def test_the_receptive_field_is_where_the_score_looks():
    image = torch.zeros(3, 28, 28)
    image[:, 4:8, 18:22] = 1
    field = receptive_field(lambda batch: batch[:, :, 4:8, 18:22].mean((1, 2, 3)).numpy(), image)
    assert (field[4:8, 18:22] >= field.max() / 2).all()
    assert not field[12:].any() and not field[:, :14].any()


def test_percentiles_agree_with_scipy(linear):
    pixels = linear.pixels([3]).flip(-1)
    pairs = zip(linear.scores.T, linear.score(pixels)[0], strict=True)
    expected = [percentileofscore(scores, score, "mean") for scores, score in pairs]
    assert linear.percentiles(pixels)[0] == pytest.approx(expected)


def test_an_intervention_sets_oblique_directions_together_and_leaves_the_rest(linear):
    maps = linear.over_reference(lambda maps: maps)
    directions = linear.fitted.readout.directions[:2]
    after = explanation.setting(linear, {"square": 0, "cross": 2})(maps[:5])
    was, now = (torch.einsum("ndhw,kd->knhw", m, directions).flatten(1) for m in (maps, after))
    levels = (now - was.mean(1, keepdim=True)) / was.std(1, keepdim=True)
    assert torch.allclose(levels, torch.tensor([[0.0], [2]]), atol=1e-2)
    others = torch.linalg.svd(directions).Vh[2:]
    assert torch.einsum("ndhw,kd->knhw", after - maps[:5], others).abs().max() < 1e-4


def test_explain_shows_the_concept_and_what_the_class_is_without_it(cli, runs, lone_square):
    out, record = lone_square.with_name("new") / "why.png", runs.records["cw-plus", 6]
    options = "--results", runs.results, "--set-concept", "Square=-2", "--out", out
    text = cli("explain", record.run_id[:8], lone_square, *options, "--device", "cpu").stdout
    assert text.startswith("Prediction: square (") and "With square=-2: " in text
    before, after = re.search(r"^square +([\d.]+)% +([\d.]+)%", text, re.M).groups()
    assert float(after) < float(before) / 2
    assert float(re.search(r"^square +([\d.]+) +\d+% across", text, re.M)[1]) > 90
    assert Image.open(out).format == "PNG"


def test_explain_takes_a_record_file_and_keeps_a_plugins_output_off_stdout(cli, runs, lone_square):
    path = runs.path(runs.records["mine", 6])
    result = cli("explain", path, lone_square, "--method", runs.mine, "--device", "cpu")
    assert result.stdout.startswith("Prediction: square (") and "With" not in result.stdout


def test_explain_refuses_bad_input_before_reopening(cli, runs, lone_square, monkeypatch):
    monkeypatch.setattr("cwbench.runner.rebuild.reopen", lambda *_: pytest.fail("reopened"))
    run = runs.path(runs.records["cw", 6])
    for message, arguments in {
        "Unknown run": ["zzz", lone_square, "--results", runs.results],
        "not a readable record": [runs.folder / "absent.json", lone_square],
        "no image file": [run, runs.folder / "absent.png"],
        "not an image": [run, run],
        "Did you mean square": [run, lone_square, "--set-concept", "sqare=0"],
        "'ring' needs": [run, lone_square, "--set-concept", "ring"],
        "'ring=nan' needs": [run, lone_square, "--set-concept", "ring=nan"],
        "would replace the image": [run, lone_square, "--out", lone_square],
        "must name a .png": [run, lone_square, "--out", run],
        "Cannot write": [run, lone_square, "--out", run / "why.png"],
    }.items():
        with pytest.raises(UserError, match=message):
            cli("explain", *arguments)


def test_by_default_one_method_of_each_family_is_shown(runs):
    choices = choosing.by_default(group(runs.records.values()))
    purest = [
        max(names, key=lambda name: runs.records[name, 6].metrics["purity_auc"].value)
        for names in (["cw", "cbm"], ["cw-plus", "mean-difference", "mine"])
    ]
    assert sorted(choice.record.method for choice in choices) == sorted(purest)
    (choice,) = choosing.by_default(group(runs.records.values()), "cw")
    assert [record.setup.layer_number for record in choice.layers] == [4, 6]


def test_published_runs_are_not_reopened_unasked(cli, runs, tmp_path, monkeypatch):
    own, reopened = runs.records["mean-difference", 6], set()

    def refuse(record, *_):
        reopened.add(record.method)
        raise UserError("Not here.")

    published = [record for record in runs.records.values() if record is not own]
    monkeypatch.setattr("cwbench.leaderboard.sources.published_records", lambda: published)
    monkeypatch.setattr("cwbench.runner.rebuild.reopen", refuse)
    cli("report", "--results", runs.results, "--out", tmp_path, "--device", "cpu")
    assert reopened == {"mean-difference"}


def test_a_report_is_made_when_published_runs_replace_all_of_ones_own(
    cli, runs, tmp_path, monkeypatch
):
    own = runs.records["cw", 6]
    write_record(own, tmp_path / "results")
    newer = own.model_copy(update={"run_id": "0" * 16, "method_version": own.method_version + 1})
    monkeypatch.setattr("cwbench.leaderboard.sources.published_records", lambda: [newer])
    monkeypatch.setattr("cwbench.support.cache.contents", lambda: ["a network"])
    done = cli("report", "--results", tmp_path / "results", "--published", "--out", tmp_path / "to")
    assert "For the image panels" in done.stderr


def test_the_panels_hold_the_networks_own_numbers(cli, runs, tmp_path, monkeypatch):
    monkeypatch.setattr(viewer, "_PATCHES_ACROSS", 3)
    cw, mine = runs.records["cw", 6], runs.records["mine", 6]
    options = "--run", f"{cw.run_id},{mine.run_id}", "--pair", "ring,square", "--device", "cpu"
    done = cli("report", "--results", runs.results, "--out", tmp_path, *options)
    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert page.count("<img") == 4 and page.count("Image panels: not drawn") == 1
    assert "Name it again with --method" in done.stderr and "Name it again" not in page
    assert str(runs.folder) not in page

    scores, _ = reopen(cw, given=Given(device="cpu")).read()  # Both test sets are the same images.
    rings = [int(row["image"]) for row in table(tmp_path, "top-images") if row["axis"] == "ring"]
    assert rings == np.argsort(-scores[:, 2])[:10].tolist()

    blocks = table(tmp_path, "two-concepts")
    assert sum(int(block["images"]) for block in blocks) == len(scores)
    for block in blocks:
        for side, score in zip("xy", scores[int(block["image_shown"]), [2, 0]], strict=True):
            assert float(block[f"{side}_from"]) - 1e-4 <= score <= float(block[f"{side}_to"]) + 1e-4

    path = {
        (row["layer"], row["concept"]): float(row["percentile"])
        for row in table(tmp_path, "trajectory")
        if row["image"] == str(rings[0])
    }
    assert len(path) == 4 and path["6", "ring"] > 99

    importances = cw.metrics["axis_importance"].details["axes"]
    first = table(tmp_path, "unnamed-axes")[0]["axis"]
    assert first.startswith(f"axis {4 + np.argmax(importances[4:])} (")
