"""How often each id occurs: the summary that vocabularies are made from."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrays import Strings
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.leaves import leaf, valid_values
from merlin.loader.graph import BoundSelector, ColumnSelector, LearningOperator
from merlin.loader.graph.summaries import in_threads
from merlin.loader.kernels.count import CountTable
from merlin.loader.kernels.memory import HostArray
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.tables.ids import as_ids

_WAITING = 1 << 18
"""How many ids may wait to be counted. Counting them per batch and then again costs double."""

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
        self._table: CountTable | None = None

    @classmethod
    def of(cls, column: Column, name: str) -> Self:
        """The innermost values of a column of ids, less nulls and padding."""
        if pa.types.is_integer((ids := valid_ids(as_ids(leaf(column.cpu()), name))).type):
            return cls(ids)
        found = pc.value_counts(ids)
        return cls(found.field(0), found.field(1).to_numpy())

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
        if pa.types.is_integer(self._type):
            order = np.argsort(ids.to_numpy())
        else:
            order = pc.sort_indices(ids).to_numpy()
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
            self._waiting.append(other._counted(other._table))
        if other._listed is not None:
            self._listed = self._listed.merge(other._listed) if self._listed else other._listed

    @property
    def _is_due(self) -> bool:
        first, *later = (len(ids) for ids, _ in self._waiting)
        if pa.types.is_integer(self._type):
            return first + sum(later) > _WAITING or len(later) > 256
        return sum(later) + len(later) > max(first, _WAITING // 4)  # A round costs all the strings.

    def _count(self) -> object:
        return self._count_integers() if pa.types.is_integer(self._type) else self._count_strings()

    def _distinct(self) -> tuple[pa.Array, HostArray]:
        if pa.types.is_integer(self._type):
            return self._counted(self._count_integers())
        return self._count_strings()

    def _counted(self, table: CountTable) -> tuple[pa.Array, HostArray]:
        keys, counts = table.items()
        return pa.array(keys).view(self._type), counts

    def _count_integers(self) -> CountTable:
        self._table = table = self._table or CountTable()
        for ids, counts in self._waiting:
            table.add(ids.to_numpy().view(np.int64), counts)
        self._waiting = []
        return table

    def _count_strings(self) -> tuple[pa.Array, HostArray]:
        encoded = pa.concat_arrays([ids for ids, _ in self._waiting]).dictionary_encode()
        weights = [np.ones(len(ids), np.int64) if n is None else n for ids, n in self._waiting]
        counts = np.zeros(len(encoded.dictionary), np.int64)
        np.add.at(counts, encoded.indices.to_numpy(), np.concatenate(weights))
        self._waiting = [(encoded.dictionary, counts)]
        return encoded.dictionary, counts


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

    def summarize(self, col_selector: ColumnSelector, batch: Batch) -> Counts:
        assert isinstance(col_selector, BoundSelector)
        return Counts.together(batch, col_selector.schema.select_by_name(col_selector.names))

    def merge(self, first: Counts, second: Counts) -> Counts:
        return first.merge(second)
