"""Looks up vectors by id."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from merlin.loader import arrays
from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.arrays import standard
from merlin.loader.arrays.deferred import Deferred
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.columns.on_device import to_host
from merlin.loader.graph import ColumnSelector, Operator
from merlin.loader.kernels.lookup import ABSENT, UNKNOWN
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.route import COMBINERS
from merlin.loader.ops.device_lookup import DeviceLookup
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.column_schema import Shape
from merlin.loader.schema.schema import each_name
from merlin.loader.tables import as_table
from merlin.loader.tables.files import Request, load_table
from merlin.loader.tables.index import IdIndex, id_kind, ids_as_rows
from merlin.loader.tables.keys import as_bags, first_ids, weights_of
from merlin.loader.tables.on_device import DeviceArrayTable
from merlin.loader.tables.table import Table, pooled_dtype

_INHERITED_TAGS = {Tags.USER, Tags.ITEM, Tags.SESSION, Tags.CONTEXT, Tags.LIST, Tags.SEQUENCE}


class EmbeddingOperator(Operator):
    """Adds the column `embedding_name`: the vector of each id in the column `lookup_key`.

    Args:
        embeddings: the `(rows, dim)` table: an array, tensor, variable or embedding layer of any
            framework, the path of a `.npy` file, `sharded.table(name)`, or a list of row shards.
            One that can be trained is read as each batch is handed over, so it is never stale.
        lookup_key: by default the one selected column, else `"id"`.
        id_lookup_table: the id of each row. Without it, an id is its row.
        mmap: map a `.npy` file instead of loading it.
        unknown_value: the number or vector for an id that `id_lookup_table` does not have.
            Nulls and padding are not unknown but absent: they give zeros and are not counted.
        combiner: `"sum"`, `"mean"` or `"sqrtn"` pools each list into one vector.
        weights: the column that holds a weight for each id, for the combiner.
        max_sequence_length: gives `(rows, length, dim)`: each list's first ids, then zeros.
        on_unknown: `"raise"` makes an unknown id an error.
    """

    def __init__(
        self,
        embeddings: Any,
        lookup_key: str | None = None,
        embedding_name: str = "embeddings",
        id_lookup_table: Any = None,
        mmap: bool = False,
        unknown_value: Any = 0,
        *,
        combiner: Literal["sum", "mean", "sqrtn"] | None = None,
        weights: str | None = None,
        max_sequence_length: int | None = None,
        on_unknown: Literal["fill", "raise"] = "fill",
    ) -> None:
        check_choice("combiner", combiner, (None, *COMBINERS))
        check_choice("on_unknown", on_unknown, ("fill", "raise"))
        if weights is not None and not (combiner and isinstance(weights, str)):
            raise ValueError("weights= names a column, and needs a combiner such as 'sum'.")
        if max_sequence_length is not None:
            max_sequence_length = check_integer("max_sequence_length", max_sequence_length, 1)
            if combiner:
                raise ValueError(
                    "Give combiner or max_sequence_length, not both. To pool the first ids of "
                    "each list, put Padding before this operator."
                )
        self.lookup_key, self.embedding_name = lookup_key, embedding_name
        self.dependencies = [name for name in (lookup_key, weights) if name is not None]
        self._combiner, self._weights, self._length = combiner, weights, max_sequence_length
        self._on_unknown, self._may_warn = on_unknown, True
        self._uses_device = standard.owns(embeddings)
        self._table: Table | DeviceArrayTable = (
            DeviceArrayTable(embeddings) if self._uses_device else as_table(embeddings, mmap)
        )
        self._defers, self._rowwise = self._table.live, not self._table.live
        self._unknown = _unknown_vector(unknown_value, self._table.shape[1], self._table.dtype)
        self._index = None
        if id_lookup_table is not None:
            self._index = IdIndex(id_lookup_table, "id_lookup_table")
            if len(self._index) != self._table.shape[0]:
                raise ValueError(
                    f"id_lookup_table has {len(self._index)} ids, but the table has "
                    f"{self._table.shape[0]} rows. Give one id for each row."
                )

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        id_column: str | None = None,
        vector_columns: str | Sequence[str] | None = None,
        *,
        mmap: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        encoding: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """An operator over the vectors and ids in Parquet, `.npz`, or word2vec or GloVe text.

        Args:
            id_column: the column or array of ids; by default `"id"`, or the only candidate.
            vector_columns: one column of lists, a column for each dimension, or one array.
            mmap: convert the table to `.npy` in `cache_dir`, once, and map that.
            encoding: of text that is not UTF-8.
            options: the constructor's other arguments.
        """
        wants_ids = options.get("id_lookup_table") is None
        if id_column is not None and not wants_ids:
            raise ValueError("id_column and id_lookup_table both give the ids; pass only one.")
        names = None if vector_columns is None else each_name(vector_columns)
        where = os.fspath(path)
        request = Request(where, id_column, names, wants_ids, encoding, storage_options, cache_dir)
        vectors, ids = load_table(request, mmap)
        if wants_ids:
            options["id_lookup_table"] = ids
        try:
            return cls(vectors, mmap=mmap, **options)
        except (TypeError, ValueError) as error:
            error.add_note(f"The table and its ids were read from {where}.")
            raise

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        key, name = input_schema[self._key(col_selector)], self.embedding_name
        if name in input_schema:
            raise ValueError(f"There is already a column {name!r}; choose another embedding_name.")
        if self._index is not None:
            self._index.check(key)
        elif key.dtype is not None and id_kind(key) == "strings":
            raise TypeError(f"Column {key.name!r} holds strings, so it needs an id_lookup_table.")
        if self._weights is not None:
            weights = input_schema[self._weights]
            if weights.shape != key.shape or weights.dtype == object:
                raise ValueError(f"The weights must be numbers shaped like {key}, got {weights}.")
        tags = [Tags.EMBEDDING, *(key.tags & _INHERITED_TAGS)]
        shape = (*self._id_axes(key), self._table.shape[1])
        return input_schema + Schema([ColumnSchema(name, tags, dtype=self._dtype, shape=shape)])

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        name, table = self._key(col_selector), self._table
        if isinstance(table, DeviceArrayTable):
            column = self._look_up_on_device(table, batch, name)
        else:
            column = self._look_up(table, batch, name)
        return Batch._of(batch._columns | {self.embedding_name: column}, batch.num_rows)

    def _look_up_on_device(self, table: DeviceArrayTable, batch: Batch, name: str) -> Column:
        lookup = DeviceLookup(table, self._index, self._unknown, partial(self._rows, name=name))
        weights = None if self._weights is None else (self._weights, batch[self._weights])
        with table.device.active():
            must_know = self._on_unknown == "raise"
            rows = lookup.rows(batch[name], self._length, self._may_warn, must_know)
            if self._combiner is None:
                return lookup.gather(rows)
            return lookup.pool(rows, weights, self._combiner)

    def _look_up(self, table: Table, batch: Batch, name: str) -> Column:
        key = to_host(batch[name])
        key = key if self._length is None else first_ids(key, self._length)
        ids, levels = leaf(key), all_offsets(key)
        rows = self._rows(ids, name)
        if self._combiner is None:
            vectors = self._read(partial(table.gather, rows), rows.shape)
            return nest(ScalarColumn._of(vectors, ids.valid), levels)
        weights = None
        if self._weights is not None:
            weights = weights_of(rows, levels, to_host(batch[self._weights]), self._weights)
        bags = as_bags(rows, levels, weights, self._combiner)
        vectors = self._read(partial(table.pool, bags), bags.shape)
        return nest(ScalarColumn._of(vectors), levels if rows.ndim > 1 else levels[:-1])

    def __repr__(self) -> str:
        options = {"lookup_key": self.lookup_key, "combiner": self._combiner}
        given = "".join(f", {name}={value!r}" for name, value in options.items() if value)
        rows, dim = self._table.shape
        return f"EmbeddingOperator({rows} x {dim} -> {self.embedding_name!r}{given})"

    @property
    def _dtype(self) -> np.dtype[Any]:
        return pooled_dtype(self._table.dtype) if self._combiner else self._table.dtype

    def _key(self, selector: ColumnSelector) -> str:
        if self.lookup_key is not None:
            return self.lookup_key
        if len(selector.names) != 1 and "id" not in selector.names:
            raise ValueError(f"Say with lookup_key= which of {selector.names} holds the ids.")
        return selector.names[0] if len(selector.names) == 1 else "id"

    def _id_axes(self, key: ColumnSchema) -> Shape:
        if self._length is None:
            return key.shape[:-1] if self._combiner and key.is_list else key.shape
        if len(key.shape) != 2:
            raise ValueError(f"max_sequence_length needs one list of ids in each row, got {key}.")
        return (None, self._length)

    def _rows(self, ids: ScalarColumn, name: str) -> HostArray:
        if self._index is None:
            return ids_as_rows(ids, self._table.shape[0], name)
        rows = self._index.find(ids)
        if self._on_unknown == "raise" and (rows == UNKNOWN).any():
            raise KeyError(
                f"Column {name!r} has ids that id_lookup_table lacks, such as "
                f"{_examples(ids, rows)}. Add them, or use on_unknown='fill'."
            )
        if self._may_warn and (best := rows.max(initial=ABSENT)) != ABSENT:
            self._may_warn = False
            if best == UNKNOWN:
                warnings.warn(
                    f"None of the first ids of column {name!r}, such as {_examples(ids, rows)}, "
                    "is in id_lookup_table. Are they the same kind of id?",
                    stacklevel=2,
                )
        return rows

    def _read(self, read: Callable[[HostArray], Any], axes: tuple[int, ...]) -> Any:
        if not self._table.live:
            return arrays.to_numpy(read(self._unknown))  # Where later operators work.
        shape = (*axes, self._table.shape[1])
        return Deferred(self.embedding_name, shape, self._dtype, partial(read, self._unknown))


def _examples(ids: ScalarColumn, rows: HostArray) -> list[Any]:
    unknown = np.flatnonzero(rows == UNKNOWN)[:100]
    values = np.asarray(arrays.take(ids._data.reshape((rows.size,)), unknown))
    return list(dict.fromkeys(values.tolist()))[:5]


def _unknown_vector(value: Any, dim: int, dtype: np.dtype[Any]) -> HostArray:
    given = arrays.to_numpy(value)
    if given.shape in ((), (dim,)) and given.dtype.kind in "biuf":
        with np.errstate(invalid="ignore", over="ignore"):
            vector = np.broadcast_to(given, (dim,)).astype(dtype)
        kept = np.isinf(vector) == np.isinf(given) if dtype.kind == "f" else vector == given
        if kept.all():
            return vector
    raise ValueError(
        f"unknown_value must be one number or {dim}, which {dtype} can hold; got {value!r}."
    )
