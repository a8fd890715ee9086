"""`Workflow.to_onnx`: which outputs a request has, and the walk over the program's steps."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from merlin.loader.columns.flat import flat_names
from merlin.loader.export import embeddings, expressions, instructions, operators, times  # noqa: F401
from merlin.loader.export.checks import after
from merlin.loader.export.columns import Column
from merlin.loader.export.inputs import declared, read
from merlin.loader.export.joining import Model
from merlin.loader.export.tensor import TEXT, Tensor, UnexportableError, given_out
from merlin.loader.export.translation import Translation, translate
from merlin.loader.export.writing import Draft, hashed_sizes
from merlin.loader.graph.server import Server, Wanted
from merlin.loader.program import Program
from merlin.loader.program.nulls import with_null_checks
from merlin.loader.program.passes import sources
from merlin.loader.request import Input
from merlin.loader.schema import Tags
from merlin.loader.schema.schema import is_rider, rider_names
from merlin.loader.storage.file import local_path

MOST_HASHED = 2**26
"""The integer ids that all the runtime's hash tables may have together, at 16 bytes each."""


def export(
    server: Server, path: str | os.PathLike[str], columns: Wanted, given: Any, require_valid: bool
) -> None:
    target = local_path(path, "An ONNX file")
    model = None if given is None else Model(given)
    if model and columns is None:
        columns = model.takes(server.narrowed(None, "serving", set(), "request"))
    program = _program(server, columns)
    inputs = [each for name, each in server.inputs.items() if name in program.inputs]
    outputs, checks = _settled(program, inputs)
    first = model.inputs[0].name if model else next(iter(outputs))
    if first in outputs:
        outputs[first] = after(outputs[first], checks)
    tensors = [tensor for each in inputs for tensor in declared(each)]
    draft = Draft(tensors, has_defaults=not require_valid)
    draft.add_choices(outputs.values())
    if model:
        model.follow(draft, outputs)
    else:
        draft.give(outputs)
    draft.save(target)


def _program(server: Server, columns: Wanted) -> Program:
    """That of a request which has just the columns that the outputs cannot do without."""
    whole = server.narrowed(columns, "serving", set(), "request")
    needs = sources(whole)
    if columns is None:
        riders = set(rider_names(whole.input_schema))
        outputs = whole.outputs.items()
        features = (n for n, v in outputs if not (is_rider(v.schema) or needs[v] <= riders))
        columns = (*features, *whole.extras)
    values = [{**whole.outputs, **whole.extras}[name] for name in columns]
    if not values:
        raise ValueError("There is nothing to export. Name the outputs with columns=.")
    absent = set(server.inputs).difference(*(needs[value] for value in values))
    program = server.narrowed(columns, "serving", absent, "request")
    return with_null_checks(program, lambda column: Tags.TARGET not in column.tags)


def _settled(program: Program, inputs: list[Input]) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The outputs by their flat names, and the checks that must pass.

    Only a whole translation shows which of the runtime's hash tables are left in it.
    """
    most_hashed, apart = MOST_HASHED, set[bytes]()
    while True:
        graph = Translation(program, most_hashed, apart)
        outputs, checks = _translated(graph, inputs), list(graph.checks())
        sizes = hashed_sizes([*outputs.values(), *checks])
        if stored_twice := graph.side_by_side.joined.intersection(sizes):
            apart |= stored_twice
        elif sum(sizes.values()) > MOST_HASHED:
            most_hashed = max(sizes.values()) // 2
        else:
            return outputs, checks


def _translated(graph: Translation, inputs: list[Input]) -> dict[str, Tensor]:
    program = graph.program
    for each in inputs:
        with _naming(f"Column {each.name!r}"):
            graph.columns[program.inputs[each.name]] = read(each, graph)
    for step in (*program.steps, *program.null_checks):
        operands = [graph.columns[value] for value in step.operands if value in graph.columns]
        names = [value.name for value in step.operands]
        with _naming(f"{step.label.name if step.label else 'A step'}, on the columns {names},"):
            made = translate(step.instruction, step, graph, *operands)
        graph.columns |= dict(zip(step.makes, made, strict=bool(made)))
    return _outputs(graph, {name: graph.columns[each] for name, each in program.outputs.items()})


def _outputs(graph: Translation, columns: dict[str, Column]) -> dict[str, Tensor]:
    vectors = {
        name: given_out(each.values)
        for name, each in columns.items()
        if not each.levels and each.values.ndim == 1 and each.values.dtype != TEXT
    }
    grouped, outputs = graph.side_by_side.in_groups(vectors), dict[str, Tensor]()
    for name, column in columns.items():
        full = graph.in_full(column)
        tensors = [grouped[name]] if name in grouped else [given_out(full.values), *full.levels]
        outputs |= dict(zip(flat_names(name, len(full.levels)), tensors, strict=True))
    return outputs


@contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except UnexportableError as error:
        raise TypeError(
            f"{subject} cannot be exported. {error} To export the rest, name it with columns=."
        ) from None
