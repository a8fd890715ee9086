"""A graph that is bound to its input and ready to run on batches."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.leaves import all_offsets, leaf, nest, owned
from merlin.loader.columns.marks import declare_padding
from merlin.loader.graph.binder import Binder, Bindings, Sampler
from merlin.loader.graph.builtin import BuiltinOperator, Traits, is_builtin, traits_of
from merlin.loader.graph.fusion import FusedSteps, fuse
from merlin.loader.graph.node import Apply, ColumnSelector, Node, as_node
from merlin.loader.graph.operator import name_of
from merlin.loader.graph.steps import Evaluation, NullCheck, OperatorStep, Sources, Step
from merlin.loader.kernels.pad import Pad
from merlin.loader.schema import Schema


def _refuse(message: str) -> None:
    raise ValueError(message)


@dataclass(frozen=True)
class Program:
    input_schema: Schema  # Only the columns that are needed.
    output_schema: Schema
    steps: tuple[Step, ...]
    outputs: Sources
    null_checks: tuple[NullCheck, ...] = ()

    @classmethod
    def bind(
        cls,
        transforms: Any,
        schema: Schema,
        samples: Sampler,
        blanks: Sampler,
        bindings: Bindings | None = None,
    ) -> "Program":
        graph = as_graph(transforms)
        binder = Binder(schema, samples, blanks, bindings, graph)
        view = binder.output(graph)
        # A trial finds mistakes now. It is skipped where it would read rows for no other reason.
        is_needed = binder.all_builtin or binder.trial.evaluations or _defers(binder.steps)
        if binder.steps and is_needed and not (bindings and bindings.is_complete):
            binder.trial.run(binder.steps)
        reads = [*view.sources.items(), *(read for step in binder.steps for read in step.reads)]
        needed = {name for name, step in reads if step == 0}
        inputs = Schema(column for column in schema if column.name in needed)
        declare_padding(view.schema)
        return cls(inputs, view.schema, tuple(binder.steps), view.sources)

    @cached_property
    def rowwise(self) -> bool:
        """Whether running several batches as one gives the same result."""
        return all(each.rowwise for each in _traits(self.steps))

    @property
    def defers(self) -> bool:
        """Whether a table that is being trained is read at the hand-over."""
        return _defers(self.steps)

    @property
    def uses_device(self) -> bool:
        return any(each.uses_device for each in _traits(self.steps))

    @cached_property
    def pads(self) -> dict[str, Pad]:
        """The input lists that nothing reads but an operator that pads them."""
        reads = Counter([*self.outputs.items(), *(r for step in self.steps for r in step.reads)])
        return {
            name: pad
            for step in self.steps
            if isinstance(step, OperatorStep) and isinstance(step.operator, BuiltinOperator)
            if is_builtin(step.operator)
            for name, pad in step.operator.pads(step.selector).items()
            if step.inputs[name] == 0 and reads[name, 0] == 1 and name not in step.riders
        }

    @cached_property
    def _fused(self) -> dict[int, FusedSteps]:
        return {each.numbers[0]: each for each in fuse(self.steps, self.outputs.items())}

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached, in which kernels' addresses are."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def run(
        self,
        batch: Batch,
        record: Callable[[str, float], None] | None = None,
        parts: Sequence[Batch] = (),
        on_nulls: Callable[[str], None] = _refuse,
    ) -> Batch:
        """Transform `batch`, and `record` each operator's name and seconds.

        If it is several batches of one size, `parts` has the generator of each, and no columns.
        An operator that is not row-wise then gets them one by one, and adds to their extras.
        `on_nulls` gets the message of each of the `null_checks` that fails.
        """
        evaluation = Evaluation.of(batch)
        while (number := len(evaluation.results)) <= len(self.steps):
            started, step = time.perf_counter(), self.steps[number - 1]
            fused = None if batch.filler_rows else self._fused.get(number)
            if not (fused and fused.run(evaluation)):
                if (
                    parts
                    and isinstance(step, OperatorStep)
                    and not traits_of(step.operator).rowwise
                ):
                    evaluation.results.append(step.run_apart(evaluation, parts))
                else:
                    evaluation.results.append(step.run(evaluation))
            done = self.steps[number - 1 : len(evaluation.results) - 1]
            seconds = (time.perf_counter() - started) / len(done)
            for each in done:
                if record and isinstance(each, OperatorStep):
                    record(each.name, seconds)
        for check in self.null_checks:
            if check.fails(evaluation):
                on_nulls(check.message)
        result = evaluation.batch(self.outputs)
        if self.steps:
            result = result.with_columns(_separated(result.by_name))
        if clashes := [
            name for one in (result, *parts) for name in one.extras if name in self.outputs
        ]:
            raise ValueError(f"{clashes[0]!r} names both a column and an extra. Rename one.")
        return result


def as_graph(transforms: Any) -> Node:
    """A graph as it is; a list, or one operator, as a chain over all columns."""
    if isinstance(transforms, Node):
        return transforms
    listed = transforms if isinstance(transforms, list | tuple) else [transforms]
    if listed and all(isinstance(entry, str) for entry in listed):
        return as_node(listed)
    node: Node = ColumnSelector("*")
    for operator in () if transforms is None else listed:
        node = applied = Apply.of(node, operator)
        if traits_of(applied.operator).needs_columns:
            raise ValueError(
                f"In a list, {name_of(applied.operator)} would change every column, ids "
                "too. Name the ones that you mean with columns=[...]."
            )
    return node


def _traits(steps: Sequence[Step]) -> list[Traits]:
    return [traits_of(step.operator) for step in steps if isinstance(step, OperatorStep)]


def _defers(steps: Sequence[Step]) -> bool:
    return any(each.defers for each in _traits(steps))


def _separated(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Copies any column that shares memory with another, so that a write changes only one."""
    separate = dict(columns)
    owners: dict[int, str] = {}
    for name, column in columns.items():
        inner = leaf(column)
        if owners.setdefault(_memory(inner.stored), name) != name:
            separate[name] = owned(column)
        elif inner.valid is not None and owners.setdefault(_memory(inner.valid), name) != name:
            valid = owned(ScalarColumn.unchecked(inner.valid)).stored
            separate[name] = nest(ScalarColumn.unchecked(inner.stored, valid), all_offsets(column))
    return separate


def _memory(array: Any) -> int:
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    return id(array)
