"""The API reference names everything public, and each entry explains itself."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

PAGES = (Path(__file__).parents[1] / "docs" / "reference").glob("*.md")
ENTRY = re.compile(r"^::: (\S+)(?:\n +options:\n +members: \[(.*?)\])?", re.MULTILINE | re.DOTALL)
ENTRIES = dict(entry for page in sorted(PAGES) for entry in ENTRY.findall(page.read_text()))
ENGINES = ["torch", "jax", "keras"]
MODULES = ["ops", "torch", "tensorflow", "jax", "sharded", *(f"sharded.{e}" for e in ENGINES)]


def unexplained(function, text):
    parameters = inspect.signature(function).parameters.values()
    named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [n for n in named if n != "self" and not re.search(rf"^ +{n}:", text, re.MULTILINE)]


@pytest.mark.parametrize("name", ["merlin.loader", *(f"merlin.loader.{name}" for name in MODULES)])
def test_every_export_is_in_the_reference(name):
    module, listed = importlib.import_module(name), list(map(pkgutil.resolve_name, ENTRIES))
    assert [each for each in module.__all__ if getattr(module, each) not in listed] == []


@pytest.mark.parametrize("name", [name for name in ENTRIES if not name.endswith("Warning")])
def test_an_entry_has_its_arguments_and_an_example(name):
    entry = pkgutil.resolve_name(name)
    assert ">>> " in entry.__doc__
    if inspect.isfunction(entry) or "__init__" in vars(entry):
        assert unexplained(entry, entry.__doc__) == []
    for member in re.findall(r"\w+", ENTRIES[name]):
        value = getattr(entry, member, None)
        if value is None or inspect.ismemberdescriptor(value):
            # An attribute's docstring is only in the source, on the next line.
            documented = rf'\n +(self\.)?{member}\b.*\n +"""'
            assert re.search(documented, inspect.getsource(entry)), member
            continue
        assert (text := inspect.getdoc(value)), member
        if callable(value):
            assert unexplained(value, text) == [], member
