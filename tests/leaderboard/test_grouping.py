import pytest
from hypothesis import given
from hypothesis import strategies as st

from cwbench.leaderboard import wording
from cwbench.leaderboard.grouping import group
from cwbench.leaderboard.tables import by_concept, by_layer, overview
from cwbench.records import RECIPE


def only_table(records, metrics=None):
    (board,) = group(records)
    return overview(board, metrics)


def ranks(table):
    return [(row.entry.label, wording.rank(row)) for row in table.rows]


def column(table, name):
    index = [column.name for column in table.columns].index(name)
    return {row.entry.label: row.cells[index] for row in table.rows}


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"task": "isic"}, "isic"),
        ({"protocol": "paper"}, "paper protocol"),
        ({"layer": 8}, "layer 8"),
        ({"recipe": 99}, "recipe 99"),
        ({"setup": {"crop_ratio": 0.875}}, "crop_ratio=0.875"),
        ({"concepts": ("bed", "bus")}, "bed, bus"),
        ({"setup": {"split": "validation"}}, "validation split"),
        ({"setup": {"backbone": "resnet50"}}, "resnet50"),
        ({"setup": {"budget": {"steps": 7}}}, "train.steps=7"),
        ({"setup": {"layer": "elsewhere"}}, "site=elsewhere"),
        ({"hashes": {"data": "abc"}}, "data=abc"),
        ({"hashes": {"weights": "abc"}}, "weights=abc"),
        ({"hashes": {"weights": "abc"}, "setup": {"weights": "mine.pt"}}, "weights=mine.pt"),
        ({"hashes": {"data": "abc"}, "setup": {"task_settings": {"images": 9}}}, "task.images=9"),
    ],
)
def test_other_conditions_get_a_table_whose_heading_says_why(record, change, shown):
    boards = group([record("cw"), record("tcav", **change)])
    headings = {board.entries[0].label: board.heading for board in boards}
    assert len(boards) == 2 and shown in headings["tcav"] and shown not in headings["cw"]


def test_release_1s_records_come_after_todays_in_a_table_that_says_so(record):
    new, old = group([record("cw"), record("cw", recipe=RECIPE)])
    assert "release 1's recipe" in old.heading and "recipe" not in new.heading


def test_the_order_of_concepts_does_not_split_a_table(record):
    assert len(group([record("cw"), record("tcav", concepts=("boat", "bed"))])) == 1


def test_a_repeated_seed_counts_once_and_keeps_its_costly_metrics(record):
    costly = {"leakage": {"value": 0.1}}
    runs = [record("cw", 0.7, day=1), record("cw", 0.1, metrics=costly), record("cw", 0.8, 1)]
    purity, leakage = only_table(runs, ["purity_auc", "leakage"]).rows[0].cells
    assert (purity.estimate.value, purity.seeds) == (pytest.approx(0.75), 2)
    assert (leakage.estimate.value, leakage.seeds) == (0.1, 1)


def test_only_the_newest_source_of_a_method_counts(record):
    new = record("cw", 0.6, day=1, hashes={"method": "new"})
    old = [record("cw", 0.9, seed, hashes={"method": "old"}) for seed in (0, 1)]
    table = only_table([new, *old, record("tcav", hashes={"method": "old"})])
    assert column(table, "purity_auc")["cw"].estimate.value == 0.6 and len(table.rows) == 2
    assert table.notes == ["Runs of cw from an older source are left out: 2."]


def test_a_users_method_does_not_replace_its_namesake(record):
    mine = record("probe", day=1, origin="mine.py", hashes={"method": "mine"})
    table = only_table(
        [record("probe", hashes={"method": "ours"}), mine, record("b", origin="b.py")]
    )
    assert set(column(table, "top1")) == {"probe", "probe (mine.py)", "b"} and not table.notes


def test_a_metric_from_two_sources_is_pointed_out(record):
    table = only_table([record(name, hashes={"metrics": {"top1": name}}) for name in "ab"])
    assert table.notes == ["The source of top1 differs between these runs."]


@pytest.mark.parametrize("budget", [{}, {"pretraining": 600}])
def test_networks_trained_from_scratch_on_two_machines_are_pointed_out(record, budget):
    fields = {"recipe": RECIPE, "setup": {"budget": budget}}
    assert not only_table([record(name, hardware="x", **fields) for name in "ab"]).notes
    assert bool(only_table([record(n, hardware=n, **fields) for n in "ab"]).notes) == bool(budget)


def test_settings_and_oracles_get_rows_of_their_own(record):
    runs = [
        record("cw", settings={"pool": "mean", "steps": 5}),
        record("cw", settings={"pool": "max", "steps": 5}, changed_settings=["pool"]),
        record("filter"),
        record("filter", oracle=True),
        *(record("lda", settings={"shrink": value, "same": 1}) for value in (0, 1)),
    ]
    assert set(column(only_table(runs), "top1")) == {
        *("cw", "cw (pool=max)", "filter", "filter (oracle)", "lda (shrink=0)", "lda (shrink=1)")
    }


@pytest.mark.parametrize("protocol", ["fair", "paper"])
def test_ties_follow_the_paired_difference_not_the_overlap_of_intervals(record, protocol):
    purities = {"c": 0.88, "a": 0.9, "b": 0.8995}
    table = only_table([record(name, p, protocol=protocol) for name, p in purities.items()])
    cells = column(table, "purity_auc")
    assert cells["c"].estimate.high > cells["a"].estimate.low
    assert ranks(table) == [("a", "1–2"), ("b", "1–2"), ("c", "3")]
    assert [cell.best for cell in cells.values()] == [True, True, False]


def test_noise_between_seeds_turns_a_lead_into_a_tie(record):
    def of(purities):
        runs = [record("a", p, seed) for seed, p in enumerate(purities)]
        return ranks(only_table(runs + [record("b", 0.8, s) for s in range(3)]))

    assert of([0.82, 0.82, 0.82]) == [("a", "1"), ("b", "2")]
    assert of([0.79, 0.82, 0.85]) == [("a", "1–2"), ("b", "1–2")]


def test_a_noisy_row_may_hold_any_place_and_is_not_marked_over_a_better_value(record):
    purities = {"a": [0.9, 0.9], "b": [0.8, 0.8], "noisy": [0.45, 0.65]}
    purities |= {"c": [0.7, 0.7], "d": [0.6, 0.6]}
    runs = [record(name, p, seed) for name in purities for seed, p in enumerate(purities[name])]
    table = only_table(runs)
    assert [rank for _, rank in ranks(table)] == ["1–2", "2–3", "3–4", "4–5", "1–5"]
    assert [cell.best for cell in column(table, "purity_auc").values()] == [True] + [False] * 4


def test_an_unknown_comparison_is_never_a_lead(record):
    table = only_table([record("cw"), record("tcav"), record("ibd")], ["similarity_ratio"])
    assert ranks(table) == [("cw", "1–3"), ("ibd", "1–3"), ("tcav", "1–3")]
    assert not any(cell.best for cell in column(table, "similarity_ratio").values())


def test_rows_that_agree_on_their_common_seeds_tie(record):
    runs = [record(name, seed=seed) for name in "ab" for seed in (0, 1)]
    runs += [record("b", seed=seed) for seed in range(2, 9)]
    assert ranks(only_table(runs, ["similarity_ratio"])) == [("a", "1–2"), ("b", "1–2")]


def test_the_first_metric_ranks_in_its_direction_and_rows_without_it_come_last(record):
    runs = [record("a", metrics={"score_correlation": None}), record("b", 0.5), record("c")]
    table = only_table(runs, ["score_correlation", "top1"])
    assert ranks(table) == [("c", "1"), ("b", "2"), ("a", "")]


def test_a_concept_that_some_runs_leave_out_is_named(record):
    partial = {"purity_auc": {"value": 0.9, "per_concept": {"bed": 0.9}}}
    table = only_table([record("a"), record("b", metrics=partial)])
    assert table.notes == ["In some runs, purity_auc leaves out boat."]


def test_views_by_concept_and_by_layer(record):
    runs = [
        record("cw", 0.7, layer=8),
        record("cw", 0.9),
        record("tcav", 0.8),
        record("cw", layer=2),
    ]
    (layers,) = by_layer(group(runs), "purity_auc")
    assert [column.name for column in layers.columns] == ["layer 2", "layer 8", "layer 16"]
    values = [[cell and cell.estimate.value for cell in row.cells] for row in layers.rows]
    assert values == [[0.9, 0.7, 0.9], [None, None, 0.8]]
    bed = column(by_concept(group(runs)[-1], "purity_auc"), "bed")["tcav"].estimate
    assert bed.low < bed.value == runs[2].metrics["purity_auc"].per_concept["bed"] < bed.high


def test_the_order_of_records_changes_nothing(record):
    runs = [record("abc"[i % 3], 0.5 + i / 50, i % 2, day=i) for i in range(8)]

    def summary(runs):
        return [(row.entry.label, row.rank, row.cells) for row in only_table(runs).rows]

    @given(st.permutations(runs))
    def check(shuffled):
        assert summary(shuffled) == summary(runs)

    check()
