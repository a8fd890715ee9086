"""A fit as a folder. docs/formats.md describes the format, which later releases must read."""

import contextlib
import inspect
import json
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from merlin.loader.graph.builtin import (
    BuiltinOperator,
    builtin_class,
    is_builtin,
    rebuilt,
    traits_of,
    version_to_save,
)
from merlin.loader.graph.migrations import VERSION, explicit_fill, explicit_input
from merlin.loader.graph.node import Apply, ColumnSelector, Drop, Node, Select, Union, all_nodes
from merlin.loader.graph.operator import FunctionOperator, Operator, as_operator, name_of
from merlin.loader.request import Input
from merlin.loader.schema import Schema
from merlin.loader.schema.decode import decode_columns
from merlin.loader.schema.encode import encode_columns
from merlin.loader.storage.atomic import atomic_path, read_steadily
from merlin.loader.storage.file import local_path
from merlin.loader.storage.manifest import MANIFEST, read_manifest, seal
from merlin.loader.workflow.fit import Fit
from merlin.loader.workflow.learn import Lesson
from merlin.loader.workflow.ledger import Ledger
from merlin.loader.workflow.saved_values import UnsavableError, ValueDecoder, ValueEncoder
from merlin.loader.workflow.side_tables import FreshTables

Json = dict[str, Any]

FORMAT = "merlin-loader workflow"
_DOCUMENT = "workflow.json"


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    folder, encoder = _local(path), ValueEncoder()
    nodes = all_nodes(fit.graph)
    numbers = {id(node): number for number, node in enumerate(nodes)}
    document = {
        "schema": encode_columns(fit.schema),
        "inputs": {name: _encode_input(each, encoder) for name, each in fit.inputs.items()},
        "nodes": [_encode_node(node, numbers, fit, encoder) for node in nodes],
    }
    if fit.counted.groups:
        document["counted"] = encoder.encode(fit.counted.to_arrow())
    check = partial(read_steadily, folder, partial(_check_replaceable, folder))
    check()
    with atomic_path(folder) as draft:
        draft.mkdir()
        encoder.write(draft)
        (draft / _DOCUMENT).write_text(json.dumps(document, indent=1, allow_nan=False) + "\n")
        seal(draft, {"format": FORMAT, "version": VERSION})
        check()  # Large tables take long, and it may have been put to use since.


def load(
    path: str | os.PathLike[str], operators: Iterable[type[Operator]], tables: FreshTables
) -> Fit:
    classes = {}
    for each in operators:
        if not (isinstance(each, type) and issubclass(each, Operator)):
            raise TypeError(f"operators lists the classes of your own operators, got {each!r}.")
        classes[each.__name__] = each
    folder = _local(path)
    return read_steadily(folder, partial(_read, folder, classes, tables))


def _read(folder: Path, classes: Mapping[str, type[Operator]], tables: FreshTables) -> Fit:
    """Every file is checked against one manifest, so a save meanwhile makes this fail."""
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(f"{folder} is not a saved workflow: it has no {MANIFEST}.")
    manifest = read_manifest(folder / MANIFEST, FORMAT, VERSION)
    version, decoder = manifest["version"], ValueDecoder(folder, manifest["files"])
    with decoder.open(_DOCUMENT) as file:
        document = json.load(file)
    schema = Schema(decode_columns(document["schema"]))
    inputs = {}
    for name, entry in document["inputs"].items():
        record = {key: decoder.decode(value) for key, value in entry.items()}
        if version == 1:
            record = explicit_input(record)
            schema[name] = explicit_fill(schema[name], record["fill_null"])
        inputs[name] = Input.recorded(schema[name], record, record["fill_null"])
    nodes: list[Node] = []
    lessons, tried = {}, {}
    for entry in document["nodes"]:
        node = _decode_node({"version": version} | entry, nodes, decoder, classes, tables)
        nodes.append(node)
        if isinstance(node, Apply) and "learned" in entry:
            learned = decoder.decode(entry["learned"])
            lessons[node] = Lesson(learned, node.operator.fitted(learned))
        if isinstance(node, Apply) and "schema" in entry:
            tried[node] = Schema(decode_columns(entry["schema"]))
    tables.check_used()
    counted = Ledger()
    if "counted" in document:
        counted = Ledger.from_arrow(decoder.decode(document["counted"]))
    return Fit.restored(nodes[-1], schema, inputs, lessons, tried, counted)


def _encode_input(each: Input, encoder: ValueEncoder) -> Json:
    record = each.record | {"fill_null": each.spec.fill}
    return {key: encoder.encode(value) for key, value in record.items()}


def _encode_node(node: Node, numbers: Mapping[int, int], fit: Fit, encoder: ValueEncoder) -> Json:
    parents = [numbers[id(parent)] for parent in node.parents()]
    match node:
        case ColumnSelector():
            return {"kind": "input", "columns": encoder.encode(node)}
        case Union():
            return {"kind": "union", "parents": parents}
        case Select(_, selector):
            return {"kind": "select", "parents": parents, "columns": encoder.encode(selector)}
        case Drop(_, dropped):
            return {"kind": "drop", "parents": [*parents, numbers[id(dropped)]]}
    assert isinstance(node, Apply)
    operator = as_operator(node.operator)
    entry: Json = {"kind": "operator", "parents": parents, "class": type(operator).__name__}
    entry["builtin"] = is_builtin(operator)
    if (version := version_to_save(operator)) != VERSION:
        entry["version"] = version
    try:
        entry["arguments"] = {k: encoder.encode(v) for k, v in _arguments(operator).items()}
        if node in fit.lessons:
            entry["learned"] = encoder.encode(fit.lessons[node].learned)
    except UnsavableError as error:
        raise TypeError(
            f"{name_of(operator)} cannot be saved, because it has {error}. A saved workflow holds "
            "only plain values and arrays. Put code in an Operator subclass with config(), and "
            "keep tables that are being trained in the model."
        ) from None
    if node in fit.tried:
        entry["schema"] = encode_columns(fit.tried[node])
    return entry


def _arguments(operator: Operator) -> Mapping[str, Any]:
    kind = type(operator)
    if isinstance(operator, FunctionOperator):
        raise UnsavableError("no form but that of a function")
    if traits_of(operator).defers:
        raise UnsavableError("a live table")
    if not hasattr(operator, "config"):
        raise UnsavableError("no config() method that gives its constructor's arguments")
    if isinstance(operator, BuiltinOperator) and type(operator).config is BuiltinOperator.config:
        arguments = operator.portable_config()
    else:
        arguments = operator.config()
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise UnsavableError(f"a config() that does not fit its constructor ({error})") from None
    return arguments


def _decode_node(
    entry: Json,
    nodes: list[Node],
    decoder: ValueDecoder,
    classes: Mapping[str, type[Operator]],
    tables: FreshTables,
) -> Node:
    parents = [nodes[number] for number in entry.get("parents", ())]
    match entry["kind"]:
        case "input":
            selector: Node = decoder.decode(entry["columns"])
            return selector
        case "union":
            return Union(tuple(parents))
        case "select":
            return Select(parents[0], decoder.decode(entry["columns"]))
        case "drop":
            return Drop(*parents)
    name = entry["class"]
    kind = builtin_class(name) if entry["builtin"] else classes.get(name)
    if kind is None and entry["builtin"]:
        raise ValueError(f"The workflow has the operator {name}, which needs a newer release.")
    if kind is None:
        raise ValueError(
            f"The workflow has an operator {name} of your own. Pass its class: "
            f"Workflow.load(path, operators=[{name}])."
        )
    try:
        arguments = {name: decoder.decode(each) for name, each in entry["arguments"].items()}
        operator = rebuilt(kind, arguments, entry["version"])
    except Exception as error:
        error.add_note(f"While making the workflow's operator {name}.")
        raise
    return Apply(parents[0], tables.put_in(operator))


def _check_replaceable(folder: Path) -> None:
    """Saving replaces the whole folder, so it must hold nothing but an earlier workflow."""
    if not folder.exists():
        return
    names = [each.name for each in folder.iterdir()] if folder.is_dir() else [folder.name]
    ours = set()
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        ours = {MANIFEST, *read_manifest(folder / MANIFEST, FORMAT, VERSION)["files"]}
    if others := sorted(set(names) - ours):
        raise FileExistsError(
            f"{folder} is not just a saved workflow, and saving there would delete "
            f"{others[0]!r}. Give the workflow a folder of its own."
        )


def _local(path: str | os.PathLike[str]) -> Path:
    return local_path(path, "A workflow").resolve()
