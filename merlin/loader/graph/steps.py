"""The steps that a graph becomes once its columns are known."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.batch import Randomness
from merlin.loader.columns.leaves import map_arrays
from merlin.loader.graph.node import ColumnSelector
from merlin.loader.graph.operator import Operator, is_builtin, name_of
from merlin.loader.schema import ColumnSchema, Schema

Sources = dict[str, int]
"""For each column, the number of the step that produces it. Step 0 is the input."""


@dataclass
class Evaluation:
    """One batch on its way through the steps."""

    num_rows: int
    randomness: Randomness
    results: list[dict[str, Column]]
    extras: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, batch: Batch) -> "Evaluation":
        return cls(batch.num_rows, batch._randomness, [dict(batch._columns)], dict(batch.extras))

    def batch(self, sources: Sources) -> Batch:
        columns = {name: self.results[step][name] for name, step in sources.items()}
        return Batch._of(columns, self.num_rows, self.randomness, self.extras)


@dataclass(frozen=True)
class OperatorStep:
    operator: Operator
    selector: ColumnSelector
    inputs: Sources
    targets: tuple[str, ...]
    schema: Schema | None = None  # None during the trial that finds it.

    @property
    def name(self) -> str:
        return name_of(self.operator)

    @property
    def reads(self) -> list[tuple[str, int]]:
        return list(self.inputs.items())

    def run(self, evaluation: Evaluation) -> dict[str, Column]:
        batch = evaluation.batch(self.inputs)
        try:
            result = self.operator.transform(self.selector, batch)
            if isinstance(result, Batch) and is_builtin(self.operator):
                columns = result._columns
            else:
                columns = self._checked(result, batch)
        except Exception as error:
            error.add_note(f"In operator {self.name}, on columns {self.selector.names}.")
            raise
        evaluation.extras = evaluation.extras | getattr(result, "extras", {})
        return {name: batch[name] for name in self.targets} | columns

    def _checked(self, result: Any, given: Batch) -> dict[str, Column]:
        if not isinstance(result, Mapping):
            raise TypeError(
                f"{self.name} must return a Batch or a mapping from names to columns, "
                f"not {type(result).__name__}."
            )
        batch = result if isinstance(result, Batch) else Batch(result)
        if batch and batch.num_rows != given.num_rows:
            raise ValueError(
                f"{self.name} turned {given.num_rows} rows into {batch.num_rows}. Operators keep "
                "the number of rows; to drop rows, use Dataset(filters=...)."
            )
        # The operator may keep or reuse the arrays that it returns, but the caller owns a batch.
        passed = {id(column) for column in given.values()}
        columns = {
            name: column if id(column) in passed else owned(column.cpu())
            for name, column in batch._columns.items()
        }
        self.check(columns)
        return columns

    def check(self, columns: dict[str, Column]) -> None:
        if self.schema is None:
            return
        expected = set(self.schema.column_names)
        missing = expected - columns.keys() - set(self.targets)
        if missing or columns.keys() - expected - self.inputs.keys():
            self._contradicts(f"columns {list(columns)}", f"{self.schema.column_names}")
        for name in expected & columns.keys():
            column, schema = columns[name], self.schema[name]
            if not _fits(column, schema):
                found = f"{name!r} as {column.dtype} of shape {column.shape}"
                self._contradicts(found, f"{schema.dtype} of shape {schema.shape}")

    def _contradicts(self, found: str, expected: str) -> None:
        raise ValueError(
            f"{self.name} returned {found}, but its schema has {expected}. Return the same "
            "columns and types for every batch, and describe them in compute_output_schema()."
        )


@dataclass(frozen=True)
class MergeStep:
    """Settles the names that reach a `+` from several branches."""

    candidates: dict[str, list[int]]
    before: Sources  # For a target, the step that produced it before the branches parted.
    name = "+"

    @property
    def reads(self) -> list[tuple[str, int]]:
        reads = [(name, step) for name, steps in self.candidates.items() for step in steps]
        return reads + list(self.before.items())

    def run(self, evaluation: Evaluation) -> dict[str, Column]:
        merged = {}
        for name, steps in self.candidates.items():
            versions = {id(column := evaluation.results[step][name]): column for step in steps}
            if len(versions) > 1 and name in self.before:
                versions.pop(id(evaluation.results[self.before[name]][name]), None)
            if len(versions) > 1:
                raise ValueError(
                    f"Two branches of the graph give different columns named {name!r}. Rename "
                    f"one, or drop one with node - [{name!r}]."
                )
            (merged[name],) = versions.values()
        return merged


Step = OperatorStep | MergeStep


def owned(column: Column) -> Column:
    """A copy of `column` that shares no writable memory with it."""
    return map_arrays(column, lambda array: array.copy() if type(array) is np.ndarray else array)


def _fits(column: Column, schema: ColumnSchema) -> bool:
    if schema.dtype is None:
        return True
    shape = column.shape
    sizes = zip(schema.shape, shape, strict=False)
    same_shape = len(shape) == len(schema.shape) and all(a is None or a == b for a, b in sizes)
    return same_shape and column.dtype == schema.dtype
