"""Runs steps on sample rows while a graph is being bound."""

from collections.abc import Callable, Sequence

from merlin.loader.columns import Batch, Column
from merlin.loader.graph.steps import Evaluation, Step
from merlin.loader.schema import ColumnSchema, Schema

Sampler = Callable[[list[str]], Sequence[Batch]]
"""Gives sample batches of the named input columns: the same rows at every call."""


class Trial:
    """Reads a column, and runs a step, at most once and only when asked."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.evaluations: list[Evaluation] = []

    def run(self, steps: Sequence[Step], outputs: Sequence[str] = ()) -> list[Evaluation]:
        """Bring the samples through `steps`, which extend those of any earlier call."""
        self._read([*outputs, *(name for step in steps for name, at in step.reads if at == 0)])
        for evaluation in self.evaluations:
            for step in steps[len(evaluation.results) - 1 :]:
                evaluation.results.append(step.run(evaluation))
        return self.evaluations

    def _read(self, names: list[str]) -> None:
        if not self.evaluations:
            self.evaluations = [Evaluation.of(batch) for batch in self._sampler(names)]
        elif missing := [name for name in names if name not in self.evaluations[0].results[0]]:
            for evaluation, batch in zip(self.evaluations, self._sampler(missing), strict=True):
                evaluation.results[0].update(batch)


def infer_schema(
    results: list[dict[str, Column]], given: Batch, known: Schema, declared: Schema | None
) -> Schema:
    """An operator's schema from its results on the samples, the first of which was `given`.

    `known` describes its input. What it `declared` stands, and only the gaps are filled.
    """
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
        base = source[name] if name in source else ColumnSchema(name)
        schema[name] = base.with_dtype(column.dtype).with_shape(shape)
    return schema
