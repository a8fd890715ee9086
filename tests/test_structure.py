"""Holds the package's folders apart. The order of its layers is checked by import-linter."""

import ast
import graphlib
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
NAMED_TUPLE_METHODS = {"_asdict", "_fields", "_make", "_replace"}


@cache
def trees():
    paths = ROOT.glob("merlin/**/*.py")
    return {path.relative_to(ROOT): ast.parse(path.read_text()) for path in paths}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_METHODS


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
            ):
                yield name


def module_name(path):
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


def test_an_underscore_is_private_to_its_folder():
    homes = defaultdict(set)
    for path, tree in trees().items():
        for name in filter(is_private, defined_names(tree)):
            homes[name].add(path.parent)
    reached = []
    for path, tree in trees().items():
        for node in ast.walk(tree):
            names = [alias.name for alias in node.names] if isinstance(node, ast.ImportFrom) else []
            names += [node.attr] if isinstance(node, ast.Attribute) else []
            foreign = [name for name in names if name in homes and path.parent not in homes[name]]
            reached += [f"{path}:{node.lineno} {name}" for name in foreign]
    assert reached == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and those for type checkers, count too."""
    modules = set(map(module_name, trees()))
    imports = defaultdict(set)
    for path, tree in trees().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                inner = [f"{node.module}.{alias.name}" for alias in node.names]
                imports[module_name(path)] |= {n if n in modules else node.module for n in inner}
    assert "merlin.loader.dataset.dataset" in imports
    graphlib.TopologicalSorter(imports).prepare()  # Raises CycleError, with the circle.


def test_the_architecture_page_names_every_folder_and_only_files_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text()
    paths = [f"/{path.as_posix()}" for path in [*trees(), *ROOT.glob("tests/*.py")]]
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", page))
    assert [name for name in named if not any(f"/{name}" in path for path in paths)] == []
    assert {f"{path.parts[2]}/" for path in trees() if len(path.parts) > 3} <= named
