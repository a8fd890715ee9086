"""A program written against the release still finds every name, argument and flag."""

import importlib
import json

import pytest

from tests.release import interface
from tests.release.interface import parameters, signature_breaks
from tests.release.sources import STORED

PINNED = json.loads((STORED / "interface.json").read_text())
HEAVY = [pytest.param(name, marks=pytest.mark.heavy) for name in interface.FRAMEWORK_MODULES]

CHANGED_DEFAULTS = {
    "Categorify: unknown defaults to None, not 0",
    "DLDataLoader: batch_size defaults to 'auto', not None",
    "Padding: padding_value defaults to None, not 0",
    "Padding: keep defaults to None, not 'first'",
}
"""Each has an upgrade step in CHANGELOG.md."""


def breaks(module, path, old):
    name, _, attribute = path.partition(".")
    if name not in module.__all__:
        return ["is not exported"]
    value = getattr(module, name)
    if not attribute:
        return [] if old == "readable" else signature_breaks(old, parameters(value))
    if not hasattr(value, attribute):
        return ["is gone"]
    new = interface.member(value, attribute)
    if isinstance(old, list) and isinstance(new, list):
        return signature_breaks(old, new)
    return [] if old == new or (old, new) == ("readable", "settable") else [f"is {new}, not {old}"]


@pytest.mark.parametrize("name", [*interface.PLAIN_MODULES, *HEAVY])
def test_public_names_take_the_calls_that_they_took(name):
    pytest.importorskip(interface.FRAMEWORK_MODULES.get(name, "numpy"))
    module = importlib.import_module(name)
    own = {key.partition(":")[2]: old for key, old in PINNED.items() if key.startswith(f"{name}:")}
    assert own
    found = [f"{path}: {why}" for path, old in own.items() for why in breaks(module, path, old)]
    assert set(found) - CHANGED_DEFAULTS == set()


def test_commands_keep_their_flags():
    now = interface.flags()
    for command, flags in json.loads((STORED / "flags.json").read_text()).items():
        assert {flag: now[command].get(flag) for flag in flags} == flags
        assert [f for f in now[command] if f[0] != "-"] == [f for f in flags if f[0] != "-"]


@pytest.mark.parametrize(
    ("later", "fits"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, *, d=3, c=2: 0, True),
        (lambda a=None, b=1, *, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=1, d=3, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda b=1, a=None, *, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_only_additions_by_keyword_and_new_defaults_pass(later, fits):
    found = signature_breaks(parameters(lambda a, b=1, *, c=2: 0), parameters(later))
    assert (found == []) == fits
