"""Runs one of our operators outside a graph, for a subclass or a user's operator that calls it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.leaves import describe, fits
from merlin.loader.graph.node import BoundSelector, Choice, ColumnSelector
from merlin.loader.graph.per_batch import publish
from merlin.loader.program import Emit, Instruction, Program, Step
from merlin.loader.program.evaluation import Evaluation
from merlin.loader.schema import ColumnSchema, Schema


class Standalone(Instruction):
    """It calls the methods of our class `kind`, since a subclass may reuse their names."""

    def __init__(self, operator: object, kind: Any) -> None:
        self.operator, self._kind = operator, kind
        self._last: tuple[ColumnSelector, list[ColumnSchema], Program] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A subclass may pickle all its attributes.

    def program(self, schema: Schema, selector: ColumnSelector) -> Program:
        chosen: Mapping[str, Choice] = dict.fromkeys(selector.names, "tag")
        if isinstance(selector, BoundSelector):
            chosen = selector.chosen
        inputs, emit = Program.passing(schema).inputs, Emit()
        bound = BoundSelector(selector.names, schema, chosen)
        made = self._kind.lower(self.operator, bound, inputs, emit)
        for value in made.values():
            if value.per_batch:
                publish(emit, value)
        steps = tuple(
            replace(step, instruction=self) if step.instruction is self.operator else step
            for step in emit.steps
        )
        return Program(
            inputs, steps, {n: value for n, value in made.items() if not value.per_batch}
        )

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        made: list[Column] = self._kind.evaluate(self.operator, step, rows, *columns)
        return made

    def run(self, selector: ColumnSelector, batch: Batch) -> Batch:
        """The caller may have changed the columns, so the batch overrules the selector's schema."""
        stated = selector.schema if isinstance(selector, BoundSelector) else Schema()
        columns = [_described(stated.get(name), name, column) for name, column in batch.items()]
        if not (last := self._last) or last[0] is not selector or last[1] != columns:
            last = self._last = selector, columns, self.program(Schema(columns), selector)
        program = last[2]
        evaluation = Evaluation.of(batch.with_columns({}), program.inputs.values(), batch.values())
        for step in program.steps:
            evaluation.run(step)
        return evaluation.batch(program.outputs)


def _described(stated: ColumnSchema | None, name: str, column: Column) -> ColumnSchema:
    if stated is not None and fits(column, stated):
        return stated
    found = describe(name, column)
    return found if stated is None else stated.with_dtype(found.dtype).with_shape(found.shape)
