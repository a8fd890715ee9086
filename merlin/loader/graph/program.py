"""A graph that is bound to its input and ready to run on batches."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from merlin.loader.columns import Batch, ScalarColumn
from merlin.loader.columns.leaves import all_offsets, leaf, nest, owned
from merlin.loader.graph.binder import Binder
from merlin.loader.graph.node import Apply, ColumnSelector, Node, as_node
from merlin.loader.graph.operator import Operator, is_builtin, name_of
from merlin.loader.graph.steps import Evaluation, OperatorStep, Sources, Step
from merlin.loader.graph.trial import Sampler
from merlin.loader.schema import Schema


@dataclass(frozen=True)
class Program:
    input_schema: Schema  # Only the columns that are needed.
    output_schema: Schema
    steps: tuple[Step, ...]
    outputs: Sources

    @classmethod
    def bind(cls, transforms: Any, schema: Schema, samples: Sampler, blanks: Sampler) -> "Program":
        binder = Binder(schema, samples, blanks)
        view = binder.bind(as_graph(transforms))
        # A trial finds mistakes now. It is skipped where it would read rows for no other reason.
        is_needed = binder.all_builtin or binder.trial.evaluations or _defers(binder.steps)
        if binder.steps and is_needed:
            binder.trial.run(binder.steps)
        reads = [*view.sources.items(), *(read for step in binder.steps for read in step.reads)]
        needed = {name for name, step in reads if step == 0}
        inputs = Schema(column for column in schema if column.name in needed)
        return cls(inputs, view.schema, tuple(binder.steps), view.sources)

    @cached_property
    def rowwise(self) -> bool:
        """Whether running several batches as one gives the same result."""
        return all(is_builtin(each) and each._rowwise for each in _operators(self.steps))

    @property
    def defers(self) -> bool:
        """Whether a table that is being trained is read at the hand-over."""
        return _defers(self.steps)

    @property
    def uses_device(self) -> bool:
        return any(each._uses_device for each in _operators(self.steps))

    def run(self, batch: Batch, record: Callable[[str, float], None]) -> Batch:
        """Transform `batch`, and `record` each operator's name and seconds."""
        evaluation = Evaluation.of(batch)
        for step in self.steps:
            started = time.perf_counter()
            evaluation.results.append(step.run(evaluation))
            if isinstance(step, OperatorStep):
                record(step.name, time.perf_counter() - started)
        result = evaluation.batch(self.outputs)
        if self.steps:
            _separate(result)
        if clashes := [name for name in result.extras if name in self.outputs]:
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
        if isinstance(applied.operator, Operator) and applied.operator._needs_selection:
            raise ValueError(
                f"In a list, {name_of(applied.operator)} would change every column, ids and "
                "labels too. Name the ones that you mean with columns=[...]."
            )
    return node


def _operators(steps: Sequence[Step]) -> list[Operator]:
    return [step.operator for step in steps if isinstance(step, OperatorStep)]


def _defers(steps: Sequence[Step]) -> bool:
    return any(operator._defers for operator in _operators(steps))


def _separate(batch: Batch) -> None:
    """Copy any column that shares memory with another, so that a write changes only one."""
    owners: dict[int, str] = {}
    for name, column in list(batch._columns.items()):
        inner = leaf(column)
        if owners.setdefault(_memory(inner._data), name) != name:
            batch._columns[name] = owned(column)
        elif inner.valid is not None and owners.setdefault(_memory(inner.valid), name) != name:
            inner = ScalarColumn._of(inner._data, owned(ScalarColumn._of(inner.valid))._data)
            batch._columns[name] = nest(inner, all_offsets(column))


def _memory(array: Any) -> int:
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    return id(array)
