"""Runs one of our operators outside a graph, for a subclass or a user's operator that calls it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.convert import describe_given
from merlin.loader.columns.leaves import fits
from merlin.loader.graph.node import BoundSelector, Choice, ColumnSelector
from merlin.loader.graph.per_batch import publish
from merlin.loader.program import Emit, Instruction, Program, Step
from merlin.loader.program.evaluation import Evaluation
from merlin.loader.schema import ColumnSchema, Schema


class Standalone(Instruction):
    """It calls the methods of our class `kind`, since a subclass may reuse their names."""

    def __init__(self, operator: object, kind: Any) -> None:
        self.operator, self._kind = operator, kind
        self._last: tuple[object, Program] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A subclass may pickle all its attributes.

    def program(self, schema: Schema, selector: ColumnSelector) -> Program:
        inputs, emit = Program.passing(schema).inputs, Emit()
        bound = BoundSelector(selector.names, schema, _choices(selector))
        made = self._kind.lower(self.operator, bound, inputs, emit)
        for value in made.values():
            if value.per_batch:
                publish(emit, value)
        steps = tuple(
            replace(step, instruction=self) if step.instruction is self.operator else step
            for step in emit.steps
        )
        outputs = {name: value for name, value in made.items() if not value.per_batch}
        return Program(inputs, steps, outputs)

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        made: list[Column] = self._kind.evaluate(self.operator, step, rows, *columns)
        return made

    def run(self, selector: ColumnSelector, batch: Batch) -> Batch:
        """The caller may have changed the columns, so the batch overrules the selector's schema."""
        stated = selector.schema if isinstance(selector, BoundSelector) else Schema()
        columns = [_described(stated.get(name), name, column) for name, column in batch.items()]
        key = list(selector.names), _choices(selector), columns
        if not (last := self._last) or last[0] != key:
            last = self._last = key, self.program(Schema(columns), selector)
        program = last[1]
        evaluation = Evaluation.of(batch.with_columns({}), program.inputs.values(), batch.values())
        for step in program.steps:
            evaluation.run(step)
        return evaluation.batch(program.outputs)


def _choices(selector: ColumnSelector) -> Mapping[str, Choice]:
    """A plain selector does not say how its columns were chosen."""
    if isinstance(selector, BoundSelector):
        return selector.chosen
    return dict.fromkeys(selector.names, "tag")


def _described(stated: ColumnSchema | None, name: str, column: Column) -> ColumnSchema:
    if stated is not None and fits(column, stated):
        return stated
    found = describe_given(name, column)
    return found if stated is None else stated.with_dtype(found.dtype).with_shape(found.shape)
