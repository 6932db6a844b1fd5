import re
from pathlib import Path

import pytest

from cwbench.api import UserError
from cwbench.data import downloads, inspection
from cwbench.plugins.registry import TASKS

HOW_TO = Path(__file__).parents[2] / "docs/add-a-task.md"


@pytest.fixture
def birds(tmp_path):
    code = re.findall(r"```python\n(.*?)```", HOW_TO.read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "birds.py").write_text("\n".join(code), encoding="utf-8")
    return lambda name: TASKS.load(f"{tmp_path}/birds.py:{name}")


def test_the_task_in_the_how_to_loads(disk, birds):
    rows = [
        f"{i}.png,{('crow', 'robin')[i % 2]},{('train', 'test')[i // 8]},{i % 2},{int(i % 4 == 0)}"
        for i in range(12)
    ]
    disk.text("birds.csv", "\n".join(["file,species,split,red breast,long beak", *rows]))
    disk.folders(".", count=11)
    found = inspection.inspect(downloads.load_splits(birds("Birds")(), disk.root))
    assert found.classes == {"crow": (4, 2), "robin": (4, 1)}
    assert found.concepts == {"red breast": (4, 1, 0), "long beak": (2, 1, 0)}
    assert (found.unreadable, found.warnings) == ([f"{disk.root}/11.png: missing"], [])


def test_its_downloads_are_offered(disk, birds, monkeypatch):
    monkeypatch.setattr(downloads, "on_terminal", lambda: False)
    with pytest.raises(UserError, match=r"cwbench data get \S*birds\.py:PublishedBirds --yes"):
        downloads.load_splits(birds("PublishedBirds")(), disk.root)
