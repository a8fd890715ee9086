"""Runs one of our operators outside a graph, for a subclass or a user's operator that calls it."""

from collections.abc import Callable, Mapping
from typing import Any

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.leaves import describe, fits
from merlin.loader.graph.node import BoundSelector, Choice, ColumnSelector
from merlin.loader.graph.per_batch import publish
from merlin.loader.program import Emit, Program, Value
from merlin.loader.program.evaluation import Evaluation
from merlin.loader.schema import ColumnSchema, Schema

Lower = Callable[[BoundSelector, Mapping[str, Value], Emit], Mapping[str, Value]]


class Programs(list[tuple[Lower, ColumnSelector, list[ColumnSchema], Program]]):
    """The last program and what it was made for. It is in no pickle, even of all attributes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


def program_of(lower: Lower, schema: Schema, selector: ColumnSelector) -> Program:
    chosen: Mapping[str, Choice] = dict.fromkeys(selector.names, "tag")
    if isinstance(selector, BoundSelector):
        chosen = selector.chosen
    inputs, emit = Program.passing(schema).inputs, Emit()
    made = lower(BoundSelector(selector.names, schema, chosen), inputs, emit)
    for value in made.values():
        if value.per_batch:
            publish(emit, value)
    outputs = {name: value for name, value in made.items() if not value.per_batch}
    return Program(inputs, tuple(emit.steps), outputs)


def run_alone(lower: Lower, selector: ColumnSelector, batch: Batch, last: Programs) -> Batch:
    """The caller may have changed the columns, so the batch overrules the selector's schema."""
    stated = selector.schema if isinstance(selector, BoundSelector) else Schema()
    columns = [_described(stated.get(name), name, column) for name, column in batch.items()]
    known = (one for *key, one in list(last) if key[1] is selector and key[::2] == [lower, columns])
    if (program := next(known, None)) is None:
        program = program_of(lower, Schema(columns), selector)
        last[:] = [(lower, selector, columns, program)]
    evaluation = Evaluation.of(batch.with_columns({}), program.inputs.values(), batch.values())
    for step in program.steps:
        evaluation.run(step)
    return evaluation.batch(program.outputs)


def _described(stated: ColumnSchema | None, name: str, column: Column) -> ColumnSchema:
    if stated is not None and fits(column, stated):
        return stated
    found = describe(name, column)
    return found if stated is None else stated.with_dtype(found.dtype).with_shape(found.shape)
