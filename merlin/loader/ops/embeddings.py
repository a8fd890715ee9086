"""Looks up vectors by id."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from merlin.loader import arrays
from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.arrays import Array
from merlin.loader.arrays.deferred import Deferred
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import HOST, backend_of
from merlin.loader.columns.convert import holds
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.columns.reshape import cut_lists
from merlin.loader.errors import UsageWarning
from merlin.loader.graph import BoundSelector, BuiltinOperator, ColumnSelector, OperatorTraits
from merlin.loader.kernels.lookup import ABSENT, UNKNOWN
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.route import COMBINERS
from merlin.loader.ops.schemas import keeps_last
from merlin.loader.program import Emit, Nulls, Step, Value
from merlin.loader.program.values import by_name
from merlin.loader.schema import ColumnSchema, Tags
from merlin.loader.schema.column_schema import Shape
from merlin.loader.schema.schema import each_name
from merlin.loader.sharded.live_table import LiveTable
from merlin.loader.sharded.routing.sequences import first_kept
from merlin.loader.storage.urls import without_secrets
from merlin.loader.tables import as_table, load_source
from merlin.loader.tables.files import ConvertedTable, TableRequest, load_table
from merlin.loader.tables.ids import refuse_codes
from merlin.loader.tables.index import IdIndex, id_kind, ids_as_rows
from merlin.loader.tables.table import Table, as_bags, pooled_dtype, weights_of
from merlin.loader.tables.vocabulary import holds_codes

_INHERITED_TAGS = {Tags.USER, Tags.ITEM, Tags.SESSION, Tags.CONTEXT, Tags.LIST, Tags.SEQUENCE}


class EmbeddingOperator(BuiltinOperator, builtin=True):
    """Adds the column `embedding_name`: the vector of each id in the column `lookup_key`.

    Args:
        embeddings: the `(rows, dim)` table: an array, tensor, variable or embedding layer of any
            framework, the path of a `.npy` file, `sharded.table(name)`, or a list of row shards.
            One that can be trained is read as each batch is handed over, so it is never stale.
        lookup_key: the column of ids; by default the one selected column, else `"id"`.
        embedding_name: the name of the new column.
        id_lookup_table: the id of each row, as an array, a list or the path of a `.npy` file.
            Without it, an id is its row, and a negative id gives zeros. A sharded table that has
            `ids` brings its own, and treats other ids as its lookups do.
        mmap: map a `.npy` file instead of loading it.
        unknown_value: the number or vector for an id that `id_lookup_table` does not have.
            Nulls and padding are not unknown but absent: they give zeros and are not counted.
        combiner: `"sum"`, `"mean"` or `"sqrtn"` pools each list into one vector.
        weights: the column that holds a weight for each id, for the combiner.
        max_sequence_length: gives `(rows, length, dim)`: the vectors of each list, then zeros.
        on_unknown: `"raise"` makes an unknown id an error, and `"skip"` makes it absent.
        takes_codes: whether the table's ids are the codes of `Categorify`. Otherwise an encoded
            column is refused by a table that has ids.
        keep: which end of a list longer than `max_sequence_length` stays, as for `Padding`.
        count_padding: whether padding that the list has already counts towards that length.
        absent_id: an integer that stands for no id, unless `id_lookup_table` has it.

    Examples:
        >>> import numpy as np
        >>> from merlin.loader.ops import EmbeddingOperator
        >>> table = np.float32([[1, 2], [3, 4]])
        >>> lookup = EmbeddingOperator(table, id_lookup_table=[10, 20], combiner="mean")
        >>> graph = ["history"] >> lookup
        >>> graph.transform({"history": [[10, 20], [], [20]]})["embeddings"].to_list()
        [[2.0, 3.0], [0.0, 0.0], [3.0, 4.0]]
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
        on_unknown: Literal["fill", "skip", "raise"] = "fill",
        keep: Literal["first", "last"] | None = None,
        count_padding: bool = False,
        absent_id: int | None = None,
        takes_codes: bool = False,
    ) -> None:
        check_choice("keep", keep, (None, "first", "last"))
        check_choice("combiner", combiner, (None, *COMBINERS))
        check_choice("on_unknown", on_unknown, ("fill", "skip", "raise"))
        if absent_id is not None:
            absent_id = check_integer("absent_id", absent_id, -(2**63))
        if weights is not None and not (combiner and isinstance(weights, str)):
            raise ValueError("weights= names a column, and needs a combiner such as 'sum'.")
        if max_sequence_length is not None:
            max_sequence_length = check_integer("max_sequence_length", max_sequence_length, 1)
            if combiner:
                raise ValueError(
                    "Give combiner or max_sequence_length, not both. To pool only some ids of "
                    "each list, put Padding before this operator."
                )
        self.lookup_key, self.embedding_name = lookup_key, embedding_name
        self.dependencies = [name for name in (lookup_key, weights) if name is not None]
        self._combiner, self._weights, self._length = combiner, weights, max_sequence_length
        self._keep, self._counts_padding = keep, count_padding
        self._on_unknown, self._absent_id, self._may_warn = on_unknown, absent_id, True
        self._takes_codes = takes_codes or holds_codes(id_lookup_table)
        embeddings = load_source(embeddings, mmap)
        self._table = as_table(embeddings)
        self._unknown = _unknown_vector(unknown_value, self._table.shape[1], self._table.dtype)
        self._own_ids = self._table.ids if isinstance(self._table, LiveTable) else None
        self._index = None if self._own_ids is None else self._own_ids.index
        if id_lookup_table is not None:
            if self._own_ids is not None:
                raise ValueError("This sharded table has its own ids. Leave out id_lookup_table.")
            self._index = IdIndex(id_lookup_table, "id_lookup_table")
            if len(self._index) != self._table.shape[0]:
                raise ValueError(
                    f"id_lookup_table has {len(self._index)} ids, but the table has "
                    f"{self._table.shape[0]} rows. Give one id for each row."
                )
            id_lookup_table = self._index.ids
        super().__init__(
            embeddings=embeddings,
            lookup_key=lookup_key,
            embedding_name=embedding_name,
            id_lookup_table=id_lookup_table,
            mmap=mmap,
            unknown_value=unknown_value,
            combiner=combiner,
            weights=weights,
            max_sequence_length=max_sequence_length,
            on_unknown=on_unknown,
            takes_codes=self._takes_codes,
            keep=keep,
            count_padding=count_padding,
            absent_id=absent_id,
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
        r"""An operator over the vectors and ids in a file.

        It reads Parquet, `.npz`, `.safetensors`, `.pt`, pandas' CSV, and word2vec or GloVe text.
        A sharded table's export treats other ids as that table did, unless `unknown_value` or
        `on_unknown` is given.

        Args:
            path: a file or URL, or for Parquet also a folder or a glob.
            id_column: the column or array of ids; by default `"id"`, or the only candidate.
            vector_columns: one column of lists, a column for each dimension, or one tensor.
            mmap: convert the table to `.npy` in `cache_dir`, once, and map that. A
                `.safetensors` file is mapped as it is.
            cache_dir: where conversions are kept; by default `~/.cache/merlin-loader`.
            encoding: the encoding of text that is not UTF-8.
            storage_options: passed to the fsspec file system of a URL.
            **options: the constructor's other arguments.

        Examples:
            >>> from pathlib import Path
            >>> from merlin.loader.ops import EmbeddingOperator
            >>> _ = Path("words.txt").write_text("red 1 0\ngreen 0 1\n")
            >>> graph = ["word"] >> EmbeddingOperator.from_file("words.txt")
            >>> graph.transform({"word": ["green"]})["embeddings"].to_list()
            [[0.0, 1.0]]
        """
        wants_ids = options.get("id_lookup_table") is None
        if id_column is not None and not wants_ids:
            raise ValueError("id_column and id_lookup_table both give the ids; pass only one.")
        names = None if vector_columns is None else each_name(vector_columns)
        where = os.fspath(path)
        request = TableRequest(
            where, id_column, names, wants_ids, encoding, storage_options, cache_dir, mmap
        )
        is_told = "unknown_value" in options or "on_unknown" in options
        vectors, ids, for_unknown = load_table(request, wants_unknown=not is_told)
        if wants_ids:
            options["id_lookup_table"] = ids
        try:
            table = ConvertedTable(vectors, request) if isinstance(vectors, Path) else vectors
            return cls(table, mmap=mmap, **for_unknown | options)
        except (TypeError, ValueError) as error:
            error.add_note(f"The table and its ids were read from {without_secrets(where)}.")
            raise

    @property
    def traits(self) -> OperatorTraits:
        live, on_host = self._table.live, self._table.backend.on_host
        return OperatorTraits(not live, defers=live, uses_device=not on_host, nulls=Nulls.CHOSEN)

    @property
    def lookup(self) -> tuple[IdIndex | None, Table, HostArray]:
        """The ids if it has any, their vectors, and that of unknown ids."""
        return self._index, self._table, self._unknown

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        key, name = selector.schema[self._key(selector)], self.embedding_name
        if name in columns:
            raise ValueError(f"There is already a column {name!r}; choose another embedding_name.")
        if self._index is not None:
            if not self._takes_codes:
                refuse_codes(key, "this table's list of ids", "Put the lookup before Categorify.")
            self._index.check(key)
        elif key.dtype is not None and id_kind(key) == "strings":
            raise TypeError(f"Column {key.name!r} holds strings, so it needs an id_lookup_table.")
        if self._weights is not None:
            weights = selector.schema[self._weights]
            if weights.shape != key.shape or weights.dtype == object:
                raise ValueError(f"The weights must be numbers shaped like {key}, got {weights}.")
        tags = [Tags.EMBEDDING, *(key.tags & _INHERITED_TAGS)]
        shape = (*self._id_axes(key), self._table.shape[1])
        vectors = ColumnSchema(name, tags, dtype=self._dtype, shape=shape)
        if not self._combiner:
            layout = key.facts.layout | ({} if self._length is None else {"is_padded": True})
            vectors = vectors.with_facts(**layout, fill=0)
        reads = [columns[each] for each in (key.name, self._weights) if each is not None]
        return {**columns, **by_name(*emit.step(self, reads, [vectors]))}

    def evaluate(self, step: Step, batch: Batch, *columns: Column) -> list[Column]:
        (key, *weights), name, table = columns, step.reads[0].name, self._table
        if self._length is not None:
            key = self._cut(key, step.reads[0].schema, self._length)
        key = table.backend.move(key)
        ids, levels = leaf(key), all_offsets(key)
        rows = ScalarColumn.unchecked(self._rows(ids, name), ids.valid)
        if not table.backend.on_host:  # The rows of strings were found on the host.
            moved = table.backend.move(nest(rows, levels))
            rows, levels = leaf(moved), all_offsets(moved)
        if self._combiner:
            column = self._pool(rows, levels, self._combiner, *weights)
        else:
            vectors = self._read(partial(table.gather, rows.numbers), rows.numbers.shape)
            column = nest(ScalarColumn.unchecked(vectors, rows.valid), levels)
        return [column]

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

    def _cut(self, ids: Column, described: ColumnSchema, length: int) -> Column:
        last = keeps_last(described, self._keep)
        if described.facts.is_padded and not (self._counts_padding or described.is_ragged):
            lists, keep = HOST.as_lists(ids.cpu(), 1), "last" if last else "first"
            first = first_kept([lists.offsets], HOST.valid_values(lists), length, keep, True)
            starts = lists.offsets[:-1] + first
            ids = cut_lists(lists, starts, np.minimum(starts + length, lists.offsets[1:]))
        ids = self._table.backend.move(ids)
        backend = backend_of(ids)  # Not the table's, if the ids are strings.
        return backend.pad(backend.as_lists(ids, 1), length, last=last)

    def _rows(self, ids: ScalarColumn, name: str) -> Array:
        if self._index is None:
            return ids_as_rows(ids, self._table.shape[0], name)
        own = self._own_ids
        rows = self._index.find(ids) if own is None else own.rows(ids, UNKNOWN)
        if self._on_unknown == "fill" and not self._may_warn and self._absent_id is None:
            return rows
        with backend_of(ids).active() as xp:
            if self._absent_id is not None and holds(ids.dtype, self._absent_id):
                rows = xp.where((rows == UNKNOWN) & (ids.numbers == self._absent_id), ABSENT, rows)
            if self._on_unknown == "raise" and xp.any(rows == UNKNOWN):
                raise KeyError(
                    f"Column {name!r} has ids that id_lookup_table lacks, such as "
                    f"{_examples(ids, rows)}. Add them, or use on_unknown='fill'."
                )
            if self._may_warn and rows.size and (best := int(xp.max(rows))) != ABSENT:
                self._may_warn = False
                if best == UNKNOWN:
                    warnings.warn(
                        f"None of the first ids of column {name!r}, such as {_examples(ids, rows)},"
                        " is in id_lookup_table. Are they the same kind of id?",
                        UsageWarning,
                        stacklevel=2,
                    )
            if self._on_unknown == "skip":
                return xp.where(rows == UNKNOWN, ABSENT, rows)
        if own is not None and not self._unknown.any():
            return np.where(rows == UNKNOWN, own.row_of_others, rows)
        return rows

    def _pool(
        self, rows: ScalarColumn, levels: list[Array], combiner: str, *given: Column
    ) -> Column:
        name, places = self._weights, rows.numbers
        weights = None if name is None else weights_of(nest(rows, levels), given[0], name)
        bags = as_bags(self._table.backend, places, levels, weights, combiner)
        vectors = self._read(partial(self._table.pool, bags), bags.shape)
        return nest(ScalarColumn.unchecked(vectors), levels if places.ndim > 1 else levels[:-1])

    def _read(self, read: Callable[[HostArray], Array], axes: tuple[int, ...]) -> Array | Deferred:
        table = self._table
        if table.live:
            shape = (*axes, table.shape[1])
            return Deferred(self.embedding_name, shape, self._dtype, partial(read, self._unknown))
        vectors = read(self._unknown)
        return arrays.to_numpy(vectors) if table.backend.on_host else vectors


def _examples(ids: ScalarColumn, rows: Array) -> list[Any]:
    unknown = np.flatnonzero(arrays.to_numpy(rows) == UNKNOWN)[:100]
    values = arrays.to_numpy(arrays.take(arrays.reshape(ids.stored, (rows.size,)), unknown))
    return list(dict.fromkeys(values.tolist()))[:5]


def _unknown_vector(value: object, dim: int, dtype: np.dtype[Any]) -> HostArray:
    given = arrays.to_numpy(value)
    numbers = given.shape in ((), (dim,)) and given.dtype.kind in "biuf"
    if numbers and all(holds(dtype, number) for number in given.flat):
        return np.broadcast_to(given, (dim,)).astype(dtype)
    raise ValueError(
        f"unknown_value must be one number or {dim}, which {dtype} can hold; got {value!r}."
    )
