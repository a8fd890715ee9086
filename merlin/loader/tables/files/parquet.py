"""Vectors in Parquet: one column of lists, or a column for each dimension."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.arrays.strings import Strings
from merlin.loader.arrow.fields import pandas_notes
from merlin.loader.columns import Batch, Column
from merlin.loader.columns.leaves import leaf
from merlin.loader.dataset import Dataset
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.kernels.memory import HostArray
from merlin.loader.schema import Schema
from merlin.loader.storage.file import File
from merlin.loader.tables.files.request import PART_BYTES, Advance, TableRequest, VectorBlock

_UNNAMED_INDEX = "__index_level_0__"


def read(request: TableRequest, files: list[File], advance: Advance) -> Iterator[VectorBlock]:
    schema = open_parquet(request.path, request.storage_options).schema
    names = _vector_names(request, schema)
    id_name, index = _find_ids(request, schema.excluding_by_name(names), files)
    wanted = names if id_name is None else [*names, id_name]
    dataset = open_parquet(request.path, request.storage_options, wanted)
    return blocks_of(dataset, names, id_name, index, advance)


def blocks_of(
    dataset: Dataset,
    names: Sequence[str],
    id_name: str | None,
    index: pa.ChunkedArray | None,
    advance: Advance,
) -> Iterator[VectorBlock]:
    """The vectors in the columns `names`, with ids from the column `id_name` or from `index`."""
    reader, row, width = contents_of(dataset).reader(dataset.schema), 0, None
    for group in range(len(reader.group_rows)):
        for batch in reader.stream(group, max(1, PART_BYTES // reader.row_bytes)):
            vectors = _vectors(batch, names, row, width)
            ids = None if index is None else index.slice(row, len(vectors)).combine_chunks()
            yield VectorBlock(vectors, ids if id_name is None else _ids(batch, id_name, row))
            row, width = row + len(vectors), vectors.shape[1]
            advance(len(vectors) / dataset.num_rows)


def open_parquet(
    path: str, storage_options: Mapping[str, Any] | None = None, columns: list[str] | None = None
) -> Dataset:
    return Dataset(path, "parquet", columns=columns, storage_options=storage_options)


def _vector_names(request: TableRequest, schema: Schema) -> list[str]:
    if request.vector_columns is not None:
        names = list(request.vector_columns)
    else:
        others = [one for one in schema if one.name not in ("id", request.id_column)]
        floats = [one for one in others if np.dtype(one.dtype).kind == "f"]
        lists = [one for one in floats if one.is_list] or [
            one for one in others if one.is_list and one.dtype != object
        ]
        names = [one.name for one in lists or floats]
    shapes = [() if schema[name].dtype == object else schema[name].shape for name in names]
    if [len(shape) for shape in shapes] != [2] and set(shapes) != {(None,)}:
        raise ValueError(
            "Name the vectors with vector_columns=: one column of lists of numbers, or a column "
            f"of numbers for each dimension. The columns are {schema.column_names[:20]}."
        )
    return names


def _find_ids(
    request: TableRequest, others: Schema, files: list[File]
) -> tuple[str | None, pa.ChunkedArray | None]:
    """The column of the ids; or the ids themselves, from a pandas index that is not a column."""
    scalars = [one for one in others if not one.is_list]
    names = [one.name for one in scalars if np.dtype(one.dtype).kind in "iuO" or one.name == "id"]
    index = _pandas_index(files[0])
    is_range = isinstance(index, dict)
    name = index["name"] if is_range else None
    chosen = request.choose_ids(names if name is None or name in others else [*names, name])
    if not request.wants_ids or chosen != name or chosen in others.column_names:
        return chosen, None
    only_counts = is_range and name is None and (index["start"], index["step"]) == (0, 1)
    if only_counts or not (is_range or index == _UNNAMED_INDEX):
        return None, None
    return None, pa.chunked_array(map(_index_values, files))


def _pandas_index(file: File) -> Any:
    """A column's name, the description of a range, or None."""
    with file.open() as opened:
        levels = pandas_notes(pq.read_schema(opened)).get("index_columns", [])
    return levels[0] if len(levels) == 1 else None


def _index_values(file: File) -> pa.Array:
    index = _pandas_index(file)
    if index is None:
        raise ValueError(f"{file.name} lacks the pandas index that holds the other files' ids.")
    if isinstance(index, dict):
        return pa.array(np.arange(index["start"], index["stop"], index["step"]))
    with file.open() as opened:
        return pq.ParquetFile(opened).read([index])[index].combine_chunks()


def _vectors(batch: Batch, names: Sequence[str], row: int, width: int | None) -> HostArray:
    first = batch[names[0]]
    if len(first.shape) == 1:
        return np.stack([_complete(batch[name], name, row) for name in names], axis=1)
    if first.offsets is not None:
        width = int(first.lengths[0]) if width is None else width
        if len(wrong := np.flatnonzero((first.lengths != width) | (first.lengths == 0))):
            length = first.lengths[wrong[0]]
            found = f"{length} numbers, not {width}," if length else "no vector"
            raise ValueError(
                f"Column {names[0]!r} has {found} in row {row + wrong[0]:,}. Give every row a "
                "vector of one length."
            )
    vectors: HostArray = _complete(first, names[0], row).reshape(len(first), -1)
    return vectors


def _ids(batch: Batch, name: str, row: int) -> pa.Array:
    if len(batch[name].shape) > 1:
        raise ValueError(f"id_column={name!r} holds lists, but a row has one id.")
    ids = _complete(batch[name], name, row)
    return ids.to_arrow() if isinstance(ids, Strings) else pa.array(ids)


def _complete(column: Column, name: str, row: int) -> Any:
    """The innermost values, none of which may be null."""
    inner = leaf(column)
    if inner.valid is not None and not inner.valid.all():
        row += int(inner.valid.argmin()) * len(column) // inner.valid.size
        raise ValueError(f"Column {name!r} has a null in row {row:,}. Fill it, or drop that row.")
    return inner.stored
