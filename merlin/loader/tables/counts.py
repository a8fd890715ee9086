"""How often each id occurs: the summary that vocabularies are made from."""

from functools import reduce
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrays import Strings
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.leaves import leaf, valid_values
from merlin.loader.graph import ColumnSelector, LearningOperator
from merlin.loader.graph.summaries import in_threads
from merlin.loader.kernels.count import CountTable
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.ids import as_ids

_WAITING = 1 << 18
"""How many ids may wait to be counted. Counting them per batch and then again costs double."""


class Counts:
    """Integers or strings, each with a count. Memory follows the distinct ids.

    `ids` may repeat, and are int64, uint64, large strings or large binary. Each counts once
    unless `counts` is given.
    """

    def __init__(self, ids: pa.Array, counts: HostArray | None = None) -> None:
        self._type = ids.type
        self._waiting = [(ids, counts)]
        self._table: CountTable | None = None

    @classmethod
    def of(cls, column: Column, name: str) -> Self:
        """The innermost values of a column of ids, less nulls and padding."""
        if pa.types.is_integer((ids := valid_ids(as_ids(leaf(column.cpu()), name))).type):
            return cls(ids)
        found = pc.value_counts(ids)
        return cls(found.field(0), found.field(1).to_numpy())

    def merge(self, other: "Counts") -> Self:
        """Add the counts of `other`, which is not to be used again."""
        self._take(other)
        if self._is_due:
            self._count()
        return self

    def totals(self) -> tuple[pa.Array, HostArray]:
        """The distinct ids by falling count and then by value, and their counts."""
        ids, counts = self._distinct()
        if pa.types.is_integer(self._type):
            order = np.argsort(ids.to_numpy())
        else:
            order = pc.sort_indices(ids).to_numpy()
        order = order[np.argsort(-counts[order], kind="stable")]
        return ids.take(order), counts[order]

    def __reduce__(self) -> tuple[Any, ...]:
        return Counts, self._distinct()

    def _take(self, other: "Counts") -> None:
        if other._type != self._type:
            raise TypeError(
                f"One vocabulary cannot hold both {self._type} and {other._type} ids. Read the "
                "columns as one type, with Dataset(dtypes=...)."
            )
        self._waiting += other._waiting
        if other._table is not None:
            self._waiting.append(other._counted(other._table))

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


def merge_by_name(first: dict[str, Counts], second: dict[str, Counts]) -> dict[str, Counts]:
    """`merge` for each name. Summaries are merged one at a time, so columns get the threads."""
    for name, counts in first.items():
        counts._take(second[name])
    in_threads(Counts._count, [counts for counts in first.values() if counts._is_due])
    return first


class CountIds(LearningOperator):
    """Counts the ids of all the selected columns together."""

    def summarize(self, col_selector: ColumnSelector, batch: Batch) -> Counts:
        return reduce(Counts.merge, (Counts.of(batch[name], name) for name in col_selector.names))

    def merge(self, first: Counts, second: Counts) -> Counts:
        return first.merge(second)
