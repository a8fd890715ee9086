"""Runs the examples in the package's docstrings."""

import doctest
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OPTIONAL = re.compile(r"(?:import|from) [\w.]*\b(torch|torchrec|tensorflow|keras|jax|dask)\b")


def modules_with_examples():
    for path in sorted((ROOT / "merlin").rglob("*.py")):
        text = path.read_text()
        if ">>> " in text:
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)

            marks = [pytest.mark.heavy] if OPTIONAL.search(text) else []
            yield pytest.param(name.removesuffix(".__init__"), marks=marks)


def can_run(test):
    """TorchRec is not there for every platform, nor for the newest PyTorch."""
    needs = any(re.search("torchrec|keyed_jagged", example.source) for example in test.examples)
    return not needs or importlib.util.find_spec("torchrec")


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_examples_give_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    found = doctest.DocTestFinder().find(importlib.import_module(name), globs={"__name__": name})
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for number, test in enumerate(filter(can_run, found)):
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        runner.run(test)
    assert runner.tries or not all(map(can_run, found))
    assert not runner.failures
