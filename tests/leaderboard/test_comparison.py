import json
from pathlib import Path

import pytest

from cwbench.records import record_path, unpack
from cwbench.support.errors import UserError


def compared(cli, *arguments):
    return json.loads(cli("compare", *arguments, "--json").stdout)


def path(record):
    return str(record_path(Path("results"), record.task, record.method, record.run_id))


def test_the_interval_is_that_of_the_paired_replicates(save, cli):
    a, b = save("a", 0.9), save("b", 0.88)
    gaps = unpack(a.metrics["purity_auc"].replicates) - unpack(b.metrics["purity_auc"].replicates)
    (found,) = compared(cli, "a", "b")
    for each in (found, *found["per_concept"].values()):
        assert each["difference"] == pytest.approx(0.02)
        reach = [0.02 - each["low"], each["high"] - 0.02]
        assert reach == pytest.approx([1.96 * gaps.std()] * 2, rel=0.03)
    assert list(found["per_concept"]) == ["bed", "boat"]


@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [
        (["cw", "b"], "ahead"),
        (["b", "CW"], "behind"),
        (["b", "c"], "tied"),
        (["b", "b"], "tied"),
        (["cw", "b", "--metric", "score_correlation"], "ahead"),
        (["b", "c", "--metric", "similarity_ratio"], "tied"),
        (["cw", "b", "--metric", "similarity_ratio"], "unknown"),
    ],
)
def test_verdicts(save, cli, arguments, verdict):
    save("cw", 0.9), save("b", 0.88), save("c", 0.881)
    assert [each["verdict"] for each in compared(cli, *arguments)] == [verdict]
    assert f": {verdict}\n" in cli("compare", *arguments).stdout


def test_a_lead_of_one_pair_need_not_be_clear_in_a_table_of_many(save, cli):
    save("a", 0.9), save("b", 0.893)
    assert compared(cli, "a", "b")[0]["in_table"] is None
    for i in range(10):
        save(f"other{i}", 0.5 + i / 50)
    (found,) = compared(cli, "a", "b")
    margin = pytest.approx(1.729 * (found["high"] - found["difference"]), rel=1e-3)
    assert found["verdict"] == "ahead"
    assert found["in_table"] == {"pairs": 66, "margin": margin, "clear": False}
    assert "66 pairs" in cli("compare", "a", "b").stdout
    first, second, *_ = json.loads(cli("leaderboard", "--format", "json").stdout)
    assert [(row["rank"], row["rank_worst"]) for row in (first, second)] == [(1, 2), (1, 2)]


def test_identical_runs_have_no_interval_of_their_difference(save, cli):
    save("a")
    (found,) = compared(cli, "a", "a")
    assert (found["verdict"], found["low"], found["high"]) == ("tied", None, None)


def test_without_replicates_the_stated_intervals_count_as_independent(save, cli):
    for name, value in (("a", 0.9), ("b", 0.88)):
        save(
            name,
            metrics={"purity_auc": {"value": value, "low": value - 0.03, "high": value + 0.03}},
        )
    (found,) = compared(cli, "a", "b")
    assert found["verdict"] == "tied" and found["high"] == pytest.approx(0.02 + 0.03 * 2**0.5)


def test_files_run_ids_and_labels_name_the_same_runs(save, cli):
    a = save("a", 0.9, settings={"pool": "max"}, changed_settings=["pool"])
    b = save("b", 0.8, oracle=True)
    expected = compared(cli, "a (pool=max)", "b (oracle)")
    for names in [(path(a), path(b)), (a.run_id, b.run_id), (path(a), "b"), ("a", b.run_id)]:
        assert compared(cli, *names) == expected
    save("a", 0.7)
    assert [each["a"] for each in compared(cli, "a", "b")] == ["a"]


def test_disjoint_concept_groups_are_pooled_with_each_concept_counting_once(save, cli):
    groups = {("bed", "boat", "book"): 0.04, ("bus", "car"): -0.01, ("bed",): 0.05}
    for concepts, lead in groups.items():
        save("a", 0.8 + lead, concepts=concepts), save("b", 0.8, concepts=concepts)
    save("a", layer=8, concepts=("sink",)), save("b", layer=8, concepts=("sink",))
    *separate, pooled = compared(cli, "a", "b")
    assert len(separate) == 4 and pooled["pooled"] and not any(c["pooled"] for c in separate)
    assert pooled["difference"] == pytest.approx((3 * 0.04 - 2 * 0.01) / 5)
    assert list(pooled["per_concept"]) == ["bed", "boat", "book", "bus", "car"]
    # The groups here err alike on the photographs they share, so pooling gains nothing.
    widths = [each["high"] - each["low"] for each in (pooled, separate[0])]
    assert widths[0] == pytest.approx(widths[1], 1e-3)
    assert len(compared(cli, "a", "b", "--layer", "8")) == 1


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"hashes": {"data": "other"}}, "data"),
        ({"hashes": {"weights": "other"}}, "weights"),
        ({"protocol": "paper"}, "protocol"),
        ({"layer": 8}, "layer"),
    ],
)
def test_runs_under_other_conditions_are_refused_with_the_field(save, cli, change, field):
    a, b = save("a"), save("b", **change)
    for names in [("a", "b"), (path(a), path(b))]:
        with pytest.raises(UserError, match=rf"differ in {field} \([^;]*\)\. "):
            cli("compare", *names)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prob", "cw"], "Did you mean probe"),
        (["missing.json", "cw"], "missing.json is not a readable record"),
        (["probe", "cw", "--metric", "top"], "Did you mean top"),
        (["probe", "cw", "--metric", "top5"], "cw has no top5"),
    ],
)
def test_mistakes_are_named(save, cli, arguments, message):
    save("probe"), save("cw", metrics={"top5": None})
    with pytest.raises(UserError, match=message):
        cli("compare", *arguments)
