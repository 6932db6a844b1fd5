"""The report from records alone."""

import csv
import html
import json
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import unquote

import numpy as np
import pytest
from matplotlib.text import Text

from cwbench.leaderboard.grouping import group
from cwbench.plugins.registry import METHODS
from cwbench.records import Record, pack, write_record
from cwbench.report import curves, matrices
from cwbench.report.exhibit import styled
from cwbench.report.palette import Palette
from cwbench.support.errors import UserError

SCRIPT = "<script>document.title='run'</script>"
NAMES = ["=1+1", r"$\x$", SCRIPT]
MINIMAL = {"schema_version": 1, "task": "t", "method": "cw", "protocol": "paper", "seed": 0}
NOISE = 0.01 * np.random.default_rng(0).normal(size=300)

DRIVE = """<script>
const names = (table) => [...table.tBodies[0].rows].map((row) => row.cells[1].textContent);
const choose = (name, value) => {
  const select = document.querySelector(`select[name=${name}]`);
  select.value = value;
  select.dispatchEvent(new Event("change", { bubbles: true }));
  return [...document.querySelectorAll("section")].filter((section) => section.offsetHeight).length;
};
for (const image of document.images) image.loading = "eager";
addEventListener("load", () => {
  const table = document.querySelector("table");
  const click = (column) => (table.tHead.querySelectorAll("button")[column].click(), names(table));
  const seen = {
    title: document.title,
    broken: [...document.images].filter((image) => !image.naturalWidth).length,
    sorted: [names(table), click(3), click(3), click(4)],
    visible: [choose("layer", ""), choose("layer", "2"), choose("protocol", "paper")],
    nothing: document.getElementById("nothing").offsetHeight > 0,
  };
  document.body.textContent = JSON.stringify(seen);
});
</script>"""
FACTS = {"network": "trained", "supervision": "labels", "axes_per_concept": 1}


def record(method, purity, layer=16, concepts=NAMES, metrics=None, **fields):
    """With no `metrics`, purity and accuracy alone."""
    per_concept = {name: purity + (j - 1) / 100 for j, name in enumerate(concepts)}
    scores = {
        "purity_auc": {
            "value": purity,
            "low": purity - 0.02,
            "high": purity + 0.02,
            "replicates": pack(purity + NOISE),
            "per_concept": per_concept,
        },
        "top1": {"value": 0.6 - len(concepts) / 100 if method == "cw" else 0.6},
    }
    setup = {"layer": f"block{layer}", "layer_number": layer, "concepts": concepts}
    own = {"method": method, "protocol": "fair", "task": "../<b>task", "setup": setup}
    run_id = f"{layer}-{len(concepts)}"
    return Record(**MINIMAL | own | fields, run_id=run_id, metrics=scores | (metrics or {}))


def detailed(ratio):
    matrix = np.where(np.eye(3), 1, ratio).tolist()
    classes = {"classes": ["@class", "$y$"]}
    accounts = {"tcav_score": [[1, 0, 0.5]] * 2, "p_value": [[0.01, 0.2, 1]] * 2}
    return {
        "similarity_ratio": {"value": ratio, "details": {"matrix": matrix}},
        "axis_correlation": {"value": ratio, "details": {"matrix": matrix}},
        "importance": {
            "value": 3,
            "per_concept": dict(zip(NAMES, [7, 1, 1], strict=True)),
            "details": classes | {"per_class": [[9, 1, 0.99], [1, 2, 1]]},
        },
        "axis_importance": {
            "value": 2,
            "details": {"images": 9, "axes": [1, 2], "concepts": [7, 1, 1], "named": {"=1+1": [0]}},
        },
        "attribution": {"value": 0.5, "details": classes | {"quantities": accounts}},
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Written by a process of its own, which has neither a cache nor data."""
    folder = tmp_path_factory.mktemp("report")
    for one in (
        record("cw", 0.7, metrics=detailed(0.2)),
        record("probe", 0.9, metrics={"similarity_ratio": {"value": 0.9}}),
        record(SCRIPT, 0.9),
        record("cw", 0.6, layer=2, facts=FACTS),
        record("cw", 0.8, concepts=NAMES[:2]),
        Record(
            **MINIMAL,
            run_id="odd",
            metrics={"similarity_ratio": {"value": 1, "details": {"matrix": 5}}},
        ),
    ):
        write_record(one, folder / "results")
    (folder / "site" / "figures").mkdir(parents=True)
    (folder / "site" / "figures" / "mine.png").write_text("mine")
    code = (
        "import sys; from cwbench.cli import app\n"
        "app(['report', '--out', 'site'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    environment = os.environ | {"CWBENCH_CACHE": str(folder / "cache")}
    subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, check=True)
    return folder / "site"


def page(site):
    return (site / "index.html").read_text(encoding="utf-8")


def table(site, name):
    (path,) = site.rglob(f"{name}.csv")
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def test_every_figure_comes_in_three_files_and_no_link_leaves_the_folder(site):
    links = set(re.findall(r'(?:href|src)="(?!#|data:)([^"]+)"', page(site)))
    files = {path for path in site.rglob("*.*") if path.name not in ("index.html", "mine.png")}
    assert {site / unquote(link) for link in links} == files
    pictures = [path for path in files if path.suffix == ".png"]
    assert len({path.stem for path in pictures}) == 10
    for path in pictures:
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
        assert path.with_suffix(".csv").read_text(encoding="utf-8").count("\n") > 1
    assert (site / "figures" / "mine.png").read_text() == "mine"


def test_the_numbers_are_the_records(site):
    purity = {
        (row["method"], row["layer"], row["concept"]): float(row["purity_auc"])
        for row in table(site, "purity-by-layer")
    }
    assert purity["cw", "2", ""] == 0.6 and purity["cw", "16", SCRIPT] == pytest.approx(0.71)
    accuracy = table(site, "accuracy-by-number-of-concepts")
    by_count = {r["number of concepts"]: float(r["top1"]) for r in accuracy if r["method"] == "cw"}
    assert by_count == pytest.approx({"2": 0.58, "3": 0.57})
    first = table(site, "importance-per-class")[0]
    assert (first["class"], first["concept"], first["importance"]) == ("'@class", "'=1+1", "9.0")


def test_the_page_marks_ties_escapes_names_and_says_what_is_absent(site):
    text = page(site)
    assert text.count(">1–2</td>") == 2 and text.count("<td>trained, labels, 1</td>") == 1
    assert text.count("<script>") == 1 and "<b>task" not in text
    assert "--metrics importance,axis_importance,attribution" in text
    assert "need the task's data" in html.unescape(text)
    assert text.count("could not be drawn from these records") == 1


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_a_browser_sorts_and_filters(site, tmp_path):
    copy = shutil.copytree(site, tmp_path / "moved")
    (copy / "index.html").write_text(page(site).replace("</body>", DRIVE), encoding="utf-8")
    command = ["chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
    command += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    command += [(copy / "index.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    assert seen["title"] == "cwbench report" and seen["broken"] == 0
    ranked, best_first, worst_first, by_similarity = seen["sorted"]
    assert ranked == best_first == [SCRIPT, "probe", "cw"] and worst_first[0] == "cw"
    assert by_similarity == ["cw", "probe", SCRIPT]
    assert seen["visible"] == [6, 2, 0] and seen["nothing"]


def test_names_stay_text_in_a_figure():
    boards = group([record("_hidden", 0.9, layer, [r"$\x$", "猫"]) for layer in (2, 4)])
    with styled():
        (exhibit,) = curves.purity_by_layer(boards, Palette(boards))
        exhibit.figure.draw_without_rendering()
    assert {"_hidden", r"$\x$", "猫"} <= {text.get_text() for text in exhibit.figure.findobj(Text)}


def test_methods_that_share_a_space_share_a_heat_map_in_their_own_order_of_concepts():
    other = record("cw", 0.7, concepts=NAMES[::-1], metrics=detailed(0.2))
    (board,) = group([other, *(record(m, 0.9, metrics=detailed(0.9)) for m in ("lda", "probe"))])
    with styled():
        (exhibit,) = matrices.similarity(board)
    assert [axes.get_title() for axes in exhibit.figure.axes[:-1]] == ["cw", "lda and 1 more"]
    assert [(row["method"], row["a"]) for row in exhibit.rows[::9]] == [
        ("cw", SCRIPT),
        ("lda; probe", "=1+1"),
    ]


def test_each_method_has_its_own_colour_and_marker_whatever_else_is_shown():
    records = [record(method.name, 0.9) for method in METHODS.available()]
    records += [record("cw", 0.9, origin="mine.py:Cw")]
    (board,) = group(records)
    styles = [Palette([board])[entry] for entry in board.entries]
    assert len({s["color"] for s in styles}) == len({s["marker"] for s in styles}) == len(records)
    for entry, style in zip(board.entries, styles, strict=True):
        assert Palette(group(entry.records))[entry] == style


def test_a_report_replaces_only_its_own_page(cli, tmp_path):
    write_record(Record(**MINIMAL, run_id="a", metrics={}), tmp_path / "results")
    options = "report", "--no-images", "--results", tmp_path / "results", "--out"
    for _ in range(2):
        assert cli(*options, tmp_path).stdout == f"{tmp_path / 'index.html'}\n"
    (tmp_path / "index.html").write_text("my home page")
    with pytest.raises(UserError, match="not a cwbench report"):
        cli(*options, tmp_path)
    with pytest.raises(UserError, match="Cannot write"):
        cli(*options, tmp_path / "index.html")
    assert (tmp_path / "index.html").read_text() == "my home page"
