"""Every install command that a user is given works, although the package is not on PyPI."""

import importlib
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from merlin.loader.extras import REQUIREMENTS, install_command

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
PATTERNS = "*.md", "docs/**/*.md", "merlin/**/*.py", "examples/**/*.py", "benchmarks/**/*.py"
TEXTS = {path: path.read_text() for pattern in PATTERNS for path in ROOT.glob(pattern)}


def found(pattern):
    return [(path.name, each) for path, text in TEXTS.items() for each in re.findall(pattern, text)]


@pytest.mark.parametrize("extra", REQUIREMENTS)
def test_a_command_installs_what_the_extra_does(extra):
    unconditional = [each for each in EXTRAS[extra] if ";" not in each]
    assert shlex.split(install_command(extra)) == ["pip", "install", *unconditional]


def test_nothing_asks_an_index_for_this_package():
    assert found(r"merlin[-_]loader\[|pip install (?:-\S+ )*['\"]?merlin[-_]loader") == []


def test_the_extras_that_are_named_exist():
    in_messages = {name for _, name in found(r"install_command\(['\"](\w+)")}
    in_clones = {name for _, names in found(r'"\.\[([\w,]+)\]"') for name in names.split(",")}
    assert in_messages == set(REQUIREMENTS)
    assert set() < in_clones <= set(EXTRAS)


@pytest.mark.parametrize(
    ("module", "library", "command"),
    [
        ("torch", "torch", 'pip install "torch>='),
        ("jax", "jax", 'pip install "jax>='),
        ("tensorflow", "tensorflow", 'pip install "tensorflow>='),
        ("sharded.torch", "torch", 'pip install "torch>='),
        ("sharded.jax", "jax", 'pip install "jax>='),
        ("sharded.keras", "keras", '"keras>='),
    ],
)
def test_a_missing_framework_is_answered_with_its_command(module, library, command, monkeypatch):
    monkeypatch.delitem(sys.modules, f"merlin.loader.{module}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ModuleNotFoundError) as raised:
        importlib.import_module(f"merlin.loader.{module}")
    assert command in raised.value.__notes__[0]
