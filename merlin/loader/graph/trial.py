"""Runs a graph on sample rows while it is bound, which finds mistakes and undeclared schemas."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.backends import to_host
from merlin.loader.columns.leaves import leaf
from merlin.loader.graph.call import Call
from merlin.loader.program import Step, Value
from merlin.loader.program.evaluation import Evaluation
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.schema.schema import rider_names

Sampler = Callable[[list[str]], Sequence[Batch]]
"""Gives sample batches of the named input columns: the same rows at every call."""

Results = list[dict[str, Column]]
"""What a user's operator returned for each sample."""


class Trial:
    """Reads a column, and runs a step, at most once and only when asked."""

    def __init__(self, sampler: Sampler, inputs: Mapping[str, Value]) -> None:
        self._sampler, self._unread = sampler, {value: name for name, value in inputs.items()}
        self._done: set[Step] = set()
        self.evaluations: list[Evaluation] = []

    def run(self, steps: Iterable[Step], wanted: Iterable[Value] = ()) -> list[Evaluation]:
        """Bring the samples through `steps`, and read the inputs among `wanted` too."""
        steps = [step for step in steps if step not in self._done]
        self._read([*wanted, *(value for step in steps for value in step.operands)])
        for step in steps:
            for evaluation in self.evaluations:
                evaluation.run(step)
            self._done.add(step)
        return self.evaluations

    def schema_of(
        self, call: Call, given: Mapping[str, Value], declared: Schema | None
    ) -> tuple[Schema, Results]:
        """What it `declared` stands, and only the gaps are filled. `given` has been computed."""
        known, results = call.selector.schema, []
        for evaluation in self.evaluations:
            batch = evaluation.batch(given)
            riders = {name: batch[name] for name in rider_names(known)}
            results.append(riders | call.results(evaluation.rows, batch))
        return _inferred(results, self.evaluations[0].batch(given), known, declared), results

    def adopt(self, steps: Iterable[Step], results: Results) -> None:
        """Take `results` for those of the calls among `steps`, so that no operator runs twice."""
        for step in steps:
            if isinstance(call := step.instruction, Call):
                for evaluation, result in zip(self.evaluations, results, strict=True):
                    given = evaluation.batch({value.name: value for value in step.operands})
                    own = {v.name: result[v.name] for v in step.makes if v.name in result}
                    evaluation.assign(step.makes, call.checked(step, given, own))
                self._done.add(step)

    def _read(self, values: Iterable[Value]) -> None:
        new = {self._unread[value]: value for value in values if value in self._unread}
        if self.evaluations and not new:
            return
        batches = self._sampler(list(new))
        self.evaluations = self.evaluations or [Evaluation(b.with_columns({}), {}) for b in batches]
        for evaluation, batch in zip(self.evaluations, batches, strict=True):
            evaluation.assign(new.values(), (batch[name] for name in new))
        for value in new.values():
            del self._unread[value]


def recalled(tried: Schema, known: Schema, declared: Schema | None) -> Schema:
    """The types and shapes that a trial found, with properties of now: vocabularies may grow."""
    source = declared or known
    return Schema(
        source[each.name].with_dtype(each.dtype).with_shape(each.shape)
        if each.name in source
        else each
        for each in tried
    )


def _inferred(results: Results, given: Batch, known: Schema, declared: Schema | None) -> Schema:
    """`given` is the first sample, and `known` describes it."""
    schema = Schema(declared or ())
    for name, column in results[0].items():
        if declared is not None and (name not in declared or declared[name].dtype is not None):
            continue
        if declared is None and column is given.get(name):
            schema[name] = known[name]
            continue
        shapes = [result[name].shape for result in results if name in result]
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=False)]
        source = declared or known
        base = source[name] if name in source else _new_column(name, column, given, known)
        schema[name] = base.with_dtype(column.dtype).with_shape(shape)
    return schema


def _new_column(name: str, column: Column, given: Batch, known: Schema) -> ColumnSchema:
    """A list with an item for each of an input's is in the same order, and padded alike."""
    for other in known:
        layout = other.facts.layout
        if any(layout.values()) and _has_same_items(column, given[other.name]):
            is_padded = layout["is_padded"] and leaf(column).valid is not None
            return ColumnSchema(name).with_facts(**layout | {"is_padded": is_padded})
    return ColumnSchema(name)


def _has_same_items(one: Column, other: Column) -> bool:
    if len(one.shape) < 2 or one.shape[1:2] != other.shape[1:2]:
        return False
    return one.offsets is None or np.array_equal(to_host(one).offsets, to_host(other).offsets)
