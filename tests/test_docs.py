"""Runs the Python blocks of every page, in order, and checks the pages' links."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
PAGES += sorted((ROOT / "docs").glob("*.md"))
BLOCK = re.compile(r"(<!-- not run -->\n+)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def runnable_blocks(page):
    """Each block, padded so that a traceback gives the page's own line numbers."""
    text = page.read_text()
    blocks = (match for match in BLOCK.finditer(text) if not match[1])
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in blocks]


@pytest.mark.heavy
@pytest.mark.parametrize("page", list(filter(runnable_blocks, PAGES)), ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    module = types.ModuleType("page")  # Dataclasses and pickle look their module up.
    monkeypatch.setitem(sys.modules, "page", module)
    for block in runnable_blocks(page):
        exec(compile(block, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.heavy
def test_the_readme_example_runs_on_the_files_that_it_names(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("clicks.csv").write_text("user,item,time,label\n1,7,10,1\n1,9,20,0\n1,3,30,1\n")
    exec(BLOCK.search(PAGES[0].read_text())[2], names := {})
    assert capsys.readouterr().out == "torch.Size([2, 20]) torch.Size([2])\n"
    assert names["batch"]["item_history"].values[:, :3].tolist() == [[1, 2, 0]] * 3
    served = names["workflow"].transform({"item_history": [7] * 5 + [9] * 20, "item": 3})
    assert served["item_history"].to_list() == [[2] * 20]
