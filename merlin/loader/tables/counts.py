"""How often each id occurs: the summary that vocabularies are made from."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrays import Strings
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.encoded import Tally
from merlin.loader.columns.leaves import leaf, valid_values
from merlin.loader.graph import BoundSelector, ColumnSelector, LearningOperator
from merlin.loader.graph.summaries import in_threads, only_counts
from merlin.loader.kernels.count import CountTable
from merlin.loader.kernels.count_strings import StringCountTable, sort_strings
from merlin.loader.kernels.memory import HostArray
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.tables.ids import as_ids

_WAITING_BYTES = 1 << 21
"""How much may wait to be counted. Counting ids per batch and then again costs double."""

Key = TypeVar("Key")
Family = tuple[str, ...]
"""The names of columns that hold the same ids: a column, and then the histories that list it."""


class Counts:
    """Integers or strings, each with a count. Memory follows the distinct ids.

    `ids` may repeat, and are int64, uint64, large strings or large binary. Each counts once
    unless `counts` is given. An id that is only among the `listed` counts once, however often.
    """

    def __init__(
        self, ids: pa.Array, counts: HostArray | None = None, listed: "Counts | None" = None
    ) -> None:
        self._type, self._listed = ids.type, listed
        self._waiting = [(ids, counts)]
        self._table: _IntegerTable | StringCountTable | None = None

    @classmethod
    def of(cls, column: Column, name: str) -> Self:
        """The innermost values of a column of ids, less nulls and padding."""
        if isinstance(column, Tally):
            return cls(valid_ids(column), column.counts)
        return cls(valid_ids(as_ids(leaf(column.cpu()), name)))

    @classmethod
    def together(cls, batch: Batch, columns: Schema) -> "Counts":
        """The ids of all `columns`. A history only repeats what its column has had."""

        def count(column: ColumnSchema) -> Counts:
            counts = cls.of(batch[column.name], column.name)
            if _listed_by(column) not in columns:
                return counts
            return cls(pa.array([], counts._type), listed=counts)

        return reduce(Counts.merge, map(count, columns))

    def merge(self, other: "Counts") -> Self:
        """Add the counts of `other`, which is not to be used again."""
        self._take(other)
        if self._is_due:
            self._count()
        return self

    def totals(self) -> tuple[pa.Array, HostArray]:
        """The distinct ids by falling count and then by value, and their counts."""
        ids, counts = self._distinct()
        if self._listed is not None:
            listed = self._listed._distinct()[0]
            others = listed.filter(pc.invert(pc.is_in(listed, ids)))
            ids = pa.concat_arrays([ids, others])
            counts = np.concatenate([counts, np.ones(len(others), np.int64)])
        is_integer = pa.types.is_integer(self._type)
        order = np.argsort(ids.to_numpy()) if is_integer else sort_strings(ids)
        order = order[np.argsort(-counts[order], kind="stable")]
        return ids.take(order), counts[order]

    def __reduce__(self) -> tuple[Any, ...]:
        return Counts, (*self._distinct(), self._listed)

    def _take(self, other: "Counts") -> None:
        if other._type != self._type:
            raise TypeError(
                f"One vocabulary cannot hold both {self._type} and {other._type} ids. Read the "
                "columns as one type, with Dataset(dtypes=...)."
            )
        self._waiting += other._waiting
        if other._table is not None:
            self._waiting.append(other._table.items())
        if other._listed is not None:
            self._listed = self._listed.merge(other._listed) if self._listed else other._listed

    @property
    def _is_due(self) -> bool:
        size = sum(ids.nbytes for ids, _ in self._waiting)
        return size > _WAITING_BYTES or len(self._waiting) > 256

    def _count(self) -> "_IntegerTable | StringCountTable":
        kind = _IntegerTable if pa.types.is_integer(self._type) else StringCountTable
        self._table = table = self._table or kind(self._type)
        for ids, counts in self._waiting:
            table.add(ids, counts)
        self._waiting = []
        return table

    def _distinct(self) -> tuple[pa.Array, HostArray]:
        return self._count().items()


class _IntegerTable:
    """A `CountTable` that takes and gives Arrow's arrays, as that for strings does."""

    def __init__(self, kind: pa.DataType) -> None:
        self._kind, self._table = kind, CountTable()

    def add(self, ids: pa.Array, counts: HostArray | None) -> None:
        self._table.add(ids.to_numpy().view(np.int64), counts)

    def items(self) -> tuple[pa.Array, HostArray]:
        keys, counts = self._table.items()
        return pa.array(keys).view(self._kind), counts


def valid_ids(values: ScalarColumn) -> pa.Array:
    """The host values that are valid, in one of the types that `Counts` takes."""
    data, valid = values.stored, valid_values(values)
    if isinstance(data, Strings):
        return data.to_arrow() if valid is None else data.to_arrow().filter(valid.ravel())
    if data.dtype.kind not in "iu":
        raise TypeError(f"Ids are integers or strings, not {data.dtype}.")
    data = values.numbers.ravel() if valid is None else values.numbers[valid]
    return pa.array(data if data.dtype == np.uint64 else data.astype(np.int64, copy=False))


def families(schema: Schema, names: Sequence[str]) -> list[Family]:
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault(_listed_by(schema[name]) or name, []).append(name)
    return [tuple(sorted(each, key=listed.__ne__)) for listed, each in found.items()]


def count_families(batch: Batch, schema: Schema, names: Sequence[str]) -> dict[Family, Counts]:
    return {
        family: Counts.together(batch, schema.select_by_name(family))
        for family in families(schema, names)
    }


def without_histories(schema: Schema) -> Schema:
    """So that each column is counted for itself."""
    return Schema(column.with_facts(history=None) for column in schema)


def _listed_by(column: ColumnSchema) -> str | None:
    history = column.facts.history
    return history.column if history and history.column != column.name else None


def merge_by_name(first: dict[Key, Counts], second: dict[Key, Counts]) -> dict[Key, Counts]:
    """`merge` for each name. Summaries are merged one at a time, so columns get the threads."""
    for name, counts in first.items():
        counts._take(second[name])
    in_threads(Counts._count, [counts for counts in first.values() if counts._is_due])
    return first


class CountIds(LearningOperator):
    """Counts the ids of all the selected columns together."""

    @only_counts
    def summarize(self, col_selector: ColumnSelector, batch: Batch) -> Counts:
        assert isinstance(col_selector, BoundSelector)
        return Counts.together(batch, col_selector.schema.select_by_name(col_selector.names))

    def merge(self, first: Counts, second: Counts) -> Counts:
        return first.merge(second)
