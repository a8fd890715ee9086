"""Describes the public interface as plain data, and says where a later one breaks it."""

import argparse
import enum
import inspect
from unittest import mock

from merlin.loader.cli import main

PLAIN_MODULES = ["merlin.loader", "merlin.loader.ops", "merlin.loader.sharded"]
FRAMEWORK_MODULES = {
    "merlin.loader.torch": "torch",
    "merlin.loader.tensorflow": "tensorflow",
    "merlin.loader.jax": "jax",
    "merlin.loader.sharded.torch": "torch",
    "merlin.loader.sharded.keras": "tensorflow",
    "merlin.loader.sharded.jax": "jax",
}


def parameters(function):
    """`[name, kind, default]` for each parameter. A required one has no default."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def signature_breaks(old, new):
    """Why a call that fitted `old` may not fit `new`, or may mean something else there."""
    before, after = ({name: rest for name, *rest in each} for each in (old, new))
    by_place = [[name for name, kind, _ in each if "POSITIONAL" in kind] for each in (old, new)]
    breaks = [] if by_place[0] == by_place[1] else [f"takes {by_place[1]}, not {by_place[0]}"]
    for name, (kind, default) in before.items():
        if name not in after or after[name][0] != kind:
            breaks.append(f"{name} is no longer {kind}")
        elif default not in (None, after[name][1]):
            breaks.append(f"{name} defaults to {after[name][1]}, not {default}")
    for name, (kind, default) in after.items():
        if name not in before and kind != "VAR_KEYWORD" and default is None:
            breaks.append(f"{name} is new and required")
    return breaks


def member(owner, name):
    """A method's parameters, without `self`; an enum's value; or the kind of attribute."""
    value, stored = getattr(owner, name), inspect.getattr_static(owner, name)
    if isinstance(value, enum.Enum):
        return f"= {value.value}"
    if isinstance(stored, classmethod | staticmethod):
        return parameters(value)
    if inspect.isfunction(value):
        return [] if name.startswith("__") else parameters(value)[1:]
    return "settable" if getattr(stored, "fset", None) else "readable"


def flags():
    """For each command, what each of its flags and positional arguments takes and defaults to."""
    spy = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with spy as parse:
        try:
            main([])
        except SystemExit:
            parser = parse.call_args.args[0]
    [commands] = [action.choices for action in parser._actions if action.choices]
    return {
        command: {
            flag: f"{type(action).__name__} nargs={action.nargs} default={action.default}"
            for action in own._actions
            for flag in action.option_strings or [action.metavar]
        }
        for command, own in commands.items()
    }
