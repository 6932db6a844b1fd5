"""The findings say what the records do, and change with them."""

import numpy as np
import pytest

from cwbench.leaderboard.grouping import group
from cwbench.records import Record
from cwbench.report.findings import findings
from cwbench.report.overview import overview
from cwbench.report.palette import Palette
from cwbench.report.views import views
from tests.report.made_up import SCRIPT, open_tasks, record

ADVICE, READ, REPAIR = "Which method should I use?", "To read a concept", "To repair a shortcut"
SIDES, READS, CONTROLS = (
    "Probe afterwards, or build it in?",
    "What reads best?",
    "What repairs best?",
)


def found(records):
    boards = group(records)
    return findings(overview(views(boards, Palette(boards))))


def said(records):
    return {
        (finding.question, one.sheet.example.task, one.metric): (
            one.verdict,
            one.sentence.striptags(),
        )
        for finding in found(records)
        for one in finding.answers
        if finding.question != ADVICE
    }


def advice(records):
    return {one.topic: one.verdict for one in found(records)[0].answers}


def test_each_job_gets_a_method_that_harms_nowhere():
    assert advice(open_tasks()) == {READ: "probe", REPAIR: "class-adjusted"}
    records = list(open_tasks())
    for each in records:
        if each.method == "probe" and each.task == "planted":
            each.metrics["repair"].details["plain"] = 0.8
    assert advice(records)[READ] == "class-adjusted"
    assert said(records)[READS, "wbc", "purity_auc"][1].startswith("probe (harmful on planted)")


def test_methods_that_share_the_best_mean_place_are_all_advised():
    purities = {"shapes": {"a": 0.9, "b": 0.8, "c": 0.7}, "wbc": {"a": 0.8, "b": 0.9, "c": 0.7}}
    records = [record(m, p, task=task) for task, own in purities.items() for m, p in own.items()]
    assert advice(records) == {READ: "a or b"}


def test_no_repair_is_advised_that_does_not_clearly_help():
    records = [each for each in open_tasks() if each.task == "planted"]
    for each in records:
        each.metrics["repair"].details["plain"] = 0.865
    assert advice(records) == {REPAIR: "none"}


def test_leads_and_ties_are_told_apart():
    answers = said(open_tasks())
    assert answers[READS, "wbc", "purity_auc"] == (
        "clear lead",
        "probe 0.930, then class-adjusted 0.900.",
    )
    assert answers[READS, "planted", "purity_auc"] == (
        "tie of 2",
        "cw-routed 0.950 ties with class-adjusted.",
    )
    verdict, sentence = answers[CONTROLS, "planted", "repair"]
    assert verdict == "tie of 3" and "cw-routed and das (needs pairs)." in sentence
    assert sentence.endswith("The plain network has 0.600. The ceiling is 0.920. Harmful: random.")


@pytest.mark.parametrize(("purity", "told"), [(0.82, True), (0.52, False)])
def test_a_purity_that_needs_no_concept_is_given_beside_the_best(purity, told):
    ((_, sentence),) = said([record("probe", 0.9), record("class-only", purity)]).values()
    assert (f"Knowing only the class gives {purity:.3f}" in sentence) == told


def test_the_sides_are_compared():
    sides = {
        key[1:]: verdict for key, (verdict, _) in said(open_tasks()).items() if key[0] == SIDES
    }
    assert sides == {
        ("planted", "purity_auc"): "tie",
        ("wbc", "purity_auc"): "frozen leads",
        ("planted", "repair"): "tie",
    }
    built_in = [record("a", 0.9, family="intrinsic"), record("b", 0.5)]
    assert found(built_in)[1].answers[0].verdict == "intrinsic leads"
    summary = found(open_tasks())[1].summary
    assert summary.endswith("they tie in 2, frozen leads in 1.")


def test_one_seed_is_owned_up_to():
    assert all("one seed only" in text.lower() for _, text in said(open_tasks([0])).values())
    assert not any("seed" in text for _, text in said(open_tasks()).values())


def test_without_intervals_there_is_neither_lead_nor_tie():
    bare = {"schema_version": 1, "task": "t", "protocol": "fair", "seed": 0}
    records = [
        Record(**bare, method=name, family=family, metrics={"purity_auc": {"value": value}})
        for name, family, value in (("a", "post-hoc", 0.9), ("b", "intrinsic", 0.5))
    ]
    assert {verdict for verdict, _ in said(records).values()} == {"no interval"}
    assert said(records[:1]) == {}


def test_only_runs_under_the_same_rules_are_summed_up():
    others = [record(m, p, task="old", recipe=1) for m, p in (("a", 0.9), ("b", 0.5))]
    others += [record(m, p, task="wbc", protocol="paper") for m, p in (("a", 0.99), ("b", 0.5))]
    assert said([*open_tasks(), *others]) == said(open_tasks())


def test_names_stay_text():
    advised, finding = found([record(SCRIPT, 0.9), record(f"{SCRIPT}2", 0.9)])
    assert "<img" not in advised.answers[0].sentence + finding.answers[0].sentence
    assert finding.answers[0].sentence.count("&lt;img") == 2


def test_a_far_lower_row_that_is_merely_noisy_is_no_tie():
    runs = {
        "a": [0.9] * 3,
        "b": [0.8] * 3,
        "c": [0.7] * 3,
        "d": [0.6] * 3,
        "noisy": [0.1, 0.5, 0.9],
    }
    records = [record(m, v, seed=s) for m, values in runs.items() for s, v in enumerate(values)]
    assert list(said(records).values()) == [
        (
            "ahead of the next",
            "a 0.900, then b 0.800. It is clearly ahead of 3 of the 4 other ranked rows.",
        )
    ]


@pytest.mark.parametrize("seed", range(5))
def test_a_tie_is_of_the_rows_that_the_table_marks(seed):
    values = np.random.default_rng(seed).normal(0.8, 0.015, 9)
    _, finding = found([record(f"m{i}", value) for i, value in enumerate(values)])
    (answer,) = finding.answers
    marked = [row.entry.label for row in answer.sheet.table.rows if row.cells[0].best]
    assert answer.verdict == ("clear lead" if len(marked) == 1 else f"tie of {len(marked)}")
    assert answer.sentence.striptags().startswith(f"m{values.argmax()} ")
    assert all(f"<b>{label}</b>" in answer.sentence for label in marked[:5])
