"""The steps that a graph becomes once its columns are known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.backends import HOST, Backend, backend_of, to_host
from merlin.loader.columns.convert import all_null, nulls_like
from merlin.loader.columns.leaves import all_offsets, leaf, nest, owned, read_only, spread
from merlin.loader.graph.builtin import is_builtin
from merlin.loader.graph.node import BoundSelector, as_selector
from merlin.loader.graph.operator import Operator, name_of
from merlin.loader.schema import ColumnSchema, Schema, Tags

Sources = dict[str, int]
"""For each column, the number of the step that produces it. Step 0 is the input."""


class UnevenBatchesError(Exception):
    """An operator gives each batch a width of its own, so they cannot be held as one."""


@dataclass
class Evaluation:
    """One batch on its way through the steps."""

    rows: Batch  # No columns: the number of rows, the generator, and the extras so far.
    results: list[dict[str, Column]]

    @classmethod
    def of(cls, batch: Batch) -> "Evaluation":
        return cls(batch.with_columns({}), [dict(batch.by_name)])

    def batch(self, sources: Sources) -> Batch:
        return self.rows.with_columns(
            {name: self.results[step][name] for name, step in sources.items()}
        )


@dataclass(frozen=True)
class OperatorStep:
    operator: Operator
    selector: BoundSelector
    inputs: Sources
    riders: tuple[str, ...]  # The targets and weights, which pass whatever is selected.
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
            if is_builtin(self.operator):
                result = self.operator.transform(self.selector, batch)
                output = result if isinstance(result, Batch) else Batch(result)
            else:
                output = self._run_guarded(batch)
        except Exception as error:
            error.add_note(f"In operator {self.name}, on columns {self.selector.names}.")
            raise
        evaluation.rows.extras.update(output.extras)
        return {name: batch[name] for name in self.riders} | output.by_name

    def run_apart(self, evaluation: Evaluation, parts: Sequence[Batch]) -> dict[str, Column]:
        """Run on each of the batches that `evaluation` holds as one, and join what is new."""
        whole = evaluation.batch(self.inputs)
        step = replace(self, inputs=dict.fromkeys(self.inputs, 0))
        given, results = [], []
        for number, part in enumerate(parts):
            given.append({name: _part(one, number, len(parts)) for name, one in whole.items()})
            results.append(step.run(Evaluation(part, [given[-1]])))
        origins = [{id(column): name for name, column in one.items()} for one in given]
        joined = {}
        for name in results[0] if self.schema is None else self.schema.column_names:
            columns = [result[name] for result in results]
            sources = {found.get(id(one)) for found, one in zip(origins, columns, strict=True)}
            if len(sources) == 1 and (source := sources.pop()) is not None:
                joined[name] = whole[source]
            elif len({one.shape[1:] for one in columns}) > 1 or (
                self.schema and columns[0].shape[1:] != self.schema[name].shape[1:]
            ):
                raise UnevenBatchesError
            else:
                joined[name] = backend_of(*columns).concatenate(columns)
        return {name: whole[name] for name in self.riders} | joined

    @cached_property
    def _hidden(self) -> set[str]:
        """The weights that only ride along. Code that joins all it is given would leak them."""
        asked = {*self.selector.chosen, *as_selector(self.operator.dependencies or []).names}
        riders = (self.selector.schema[name] for name in self.riders if name not in asked)
        return {each.name for each in riders if Tags.TARGET not in each.tags}

    def _run_guarded(self, given: Batch) -> Batch:
        """Run a user's operator, so that it can harm neither other branches nor later batches."""
        views = {n: read_only(one) for n, one in given.by_name.items() if n not in self._hidden}
        passed = {id(view): given[name] for name, view in views.items()}
        backend = backend_of(*views.values())
        try:
            with backend.active():
                result = self.operator.transform(self.selector, given.with_columns(views))
        except ValueError as error:
            if "read-only" in str(error):
                error.add_note("An operator cannot write into its input. Work on a copy.")
            raise
        output = self._as_batch(result, given)
        # The operator may keep or reuse the arrays that it returns, but the caller owns a batch.
        columns = {
            name: passed[id(column)] if id(column) in passed else owned(_placed(column, backend))
            for name, column in output.by_name.items()
        }
        return output.with_columns(self.checked(columns))

    def _as_batch(self, result: Any, given: Batch) -> Batch:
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
        return batch

    def checked(self, columns: dict[str, Column]) -> dict[str, Column]:
        if self.schema is None:
            return columns
        columns = {name: _typed(column, self.schema.get(name)) for name, column in columns.items()}
        expected = set(self.schema.column_names)
        missing = expected - columns.keys() - set(self.riders)
        if missing or columns.keys() - expected - self.inputs.keys():
            self._contradicts(f"columns {list(columns)}", f"{self.schema.column_names}")
        for name in expected & columns.keys():
            column, schema = columns[name], self.schema[name]
            if not _fits(column, schema):
                found = f"{name!r} as {column.dtype} of shape {column.shape}"
                self._contradicts(found, f"{schema.dtype} of shape {schema.shape}")
        return columns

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
            if len(versions) > 1 and name in self.before:
                raise ValueError(
                    f"Two branches of the graph give different columns named {name!r}, a target or "
                    "weight that goes along every branch. Change it in one only: if it is cut with "
                    "a sequence's lists, select it beside them, and pad it there."
                )
            if len(versions) > 1:
                raise ValueError(
                    f"Two branches of the graph give different columns named {name!r}. Rename "
                    f"one, or drop one with node - [{name!r}]."
                )
            (merged[name],) = versions.values()
        return merged


Step = OperatorStep | MergeStep


@dataclass(frozen=True)
class NullCheck:
    """Looks for nulls where they arise. Later they could not be told from padding."""

    column: tuple[str, int]
    message: str
    key: tuple[str, int] | None = None  # What it was looked up by, whose own nulls do not count.
    is_ragged: bool = False

    def fails(self, evaluation: Evaluation) -> bool:
        column = evaluation.results[self.column[1]][self.column[0]]
        if leaf(column).valid is None or (self.is_ragged and column.offsets is None):
            return False  # A window pads only lists that have no nulls.
        rows = slice(evaluation.rows.num_rows - evaluation.rows.filler_rows)
        nulls = ~HOST.valid_values(column := to_host(column)[rows])
        if self.key:
            key = to_host(evaluation.results[self.key[1]][self.key[0]])[rows]
            if len(all_offsets(key)) == len(all_offsets(column)):
                nulls &= spread(HOST.valid_values(key), nulls.shape)
        return bool(nulls.any())


def _part(column: Column, number: int, parts: int) -> Column:
    """Cut by its own length, since a column for whole batches has one row for each."""
    size = len(column) // parts
    part: Column = column[number * size : (number + 1) * size]
    return part


def _placed(column: Column, backend: Backend) -> Column:
    """A result stays on a device only if the operator's input was on one."""
    return column.cpu() if backend.on_host or backend_of(column).on_host else backend.adopt(column)


def _typed(column: Column, schema: ColumnSchema | None) -> Column:
    """Python lists that hold nothing, or only None, have no type to contradict the schema's."""
    if schema is None or schema.dtype is None or column.dtype == schema.dtype:
        return column
    host = to_host(column)
    if not all_null(values := leaf(host)):
        return column
    return nest(nulls_like(values, schema.dtype), all_offsets(host))


def _fits(column: Column, schema: ColumnSchema) -> bool:
    if schema.dtype is None:
        return True
    shape = column.shape
    sizes = zip(schema.shape, shape, strict=False)
    same_shape = len(shape) == len(schema.shape) and all(a is None or a == b for a, b in sizes)
    return same_shape and column.dtype == schema.dtype
