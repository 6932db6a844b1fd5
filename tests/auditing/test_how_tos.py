import re
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("ignore:The examples tie")
@pytest.mark.parametrize("page", ["audit.md", "erase.md", "dictionaries.md"])
def test_the_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    blocks, names = re.findall(r"```python\n(.*?)```", text, re.DOTALL), {"__name__": "example"}
    assert blocks and all("assert" in block for block in blocks)
    for block in blocks:
        exec(block, names)
