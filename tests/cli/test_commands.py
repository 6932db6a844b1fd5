import json
import subprocess
import sys

import pytest


def test_json_prints_only_records_and_a_second_run_says_it_reuses(cli, tmp_path):
    (tmp_path / "loud.py").write_text(
        "from cwbench_baselines.lda import Lda\nprint('hello')\n"
        "class Loud(Lda):\n    name = 'loud'\n"
        "    def fit(self, train):\n        print('fitting')\n        return super().fit(train)\n"
    )
    first, again = (cli("run --method random,./loud.py:Loud --json") for _ in range(2))
    records = [json.loads(line) for line in first.out.splitlines()]
    assert [record["method"] for record in records] == ["random", "loud"]
    for record in records:
        assert (
            tmp_path / "results/shapes" / record["method"] / f"{record['run_id']}.json"
        ).exists()
        purity = record["metrics"]["purity_auc"]
        assert purity["low"] < purity["value"] < purity["high"]
        assert str(tmp_path) not in json.dumps(record)
    assert again.out == first.out
    assert again.err.count("reused") == 2
    rows = json.loads(cli("leaderboard --format json").out)
    assert [row["method"] for row in rows] == ["loud", "random"]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("--method tcva", "Did you mean tcav"),
        ("--method cw --task shape", "Did you mean shapes"),
        ("--method cw --layer 5", "nearest are 4 and 6"),
        ("--method cw --layer block3.bn", "block3.bn1"),
        ("--method cw --concepts squre", "Did you mean square"),
        ("--method cw --concepts ,", "No concept"),
        ("--method cw --task places-coco --data nowhere", "nowhere"),
        ("--method cw --device cuda:99", "no device cuda:99"),
        ("--method cw --device tpu", "Unknown device"),
        ("--method cw --protocol fare", "'fair', 'paper' or 'frozen'"),
        ("--method cw --seed -1", "seed"),
        ("--method cw --set activaton=max", "Did you mean activation"),
        ("--method cw --set activation=min", "'max'"),
        ("--method cw --set steps=5", "train.steps"),
        ("--method cw --set trian.steps=5", "Did you mean train"),
        ("--method cw --set train.steps=0", "greater than 0"),
        ("--method cw --set activation", "key=value"),
        ("--method cw --metrics leakge", "Did you mean leakage"),
        ("--method cw-plus --set axes_per_concept=30", "only 64 channels"),
        ("--method ./absent.py:Mine", "There is no file"),
        ("--method cw --results /dev/null/results", "--results"),
    ],
)
def test_a_mistake_exits_with_2_before_any_work(options, says, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CWBENCH_CACHE", str(tmp_path / "cache"))
    done = cli(f"run {options}")
    assert (done.code, done.out) == (2, "")
    assert says in done.err
    assert len(done.err.splitlines()) <= 2
    assert not list(tmp_path.glob("cache/networks/*"))


def test_more_concepts_than_channels(cli, tmp_path):
    layers = "nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), "
    layers += "nn.Flatten(), nn.Linear(4, 8)"
    (tmp_path / "net.py").write_text(
        f"from torch import nn\ndef build(): return nn.Sequential({layers})"
    )
    done = cli("run --method cw --backbone ./net.py:build")
    assert done.code == 2
    assert "more concepts (5)" in done.err
    assert cli("run --method cw --backbone ./net.py:build --concepts ring,BAR").code == 0


def test_a_concept_with_too_few_examples(cli, tmp_path):
    (tmp_path / "rare.py").write_text(
        "from cwbench_tasks.shapes import Shapes\n"
        "class Rare(Shapes):\n    name = 'rare'\n    def load(self, root):\n"
        "        splits = super().load(root)\n"
        "        splits.concept_train.labels[:, 1] = False\n"
        "        splits.concept_train.labels[:3, 1] = True\n        return splits\n"
    )
    done = cli("run --method cw --task ./rare.py:Rare --set task.images=300")
    assert done.code == 2
    assert "'cross' has too few training examples: 3" in done.err


def test_list_and_cache(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CWBENCH_CACHE", str(tmp_path / "cache"))
    assert all(name in cli("list").out for name in ("cw-plus", "places-coco", "purity_auc"))
    assert "train.learning_rate" in cli("list settings").out
    assert "layer4.1.bn1" in cli("list layers").out
    (tmp_path / "cache/images").mkdir(parents=True)
    (tmp_path / "cache/images/a").write_bytes(b"x" * 5000)
    assert "5.0 kB of at most 40.0 GB" in cli("cache").out
    assert "0 bytes of at most" in cli("cache --clear").out


@pytest.mark.parametrize("command", ["--help", "leaderboard"])
def test_the_quick_commands_do_not_import_torch(command, tmp_path):
    line = [sys.executable, "-X", "importtime", "-m", "cwbench", command]
    done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "pandas"}
