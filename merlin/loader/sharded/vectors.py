"""Vectors that come into a table by id, and go out of it to Parquet."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.columns.arrow import as_column
from merlin.loader.columns.leaves import leaf
from merlin.loader.columns.reshape import reshape
from merlin.loader.errors import IgnoredDataWarning
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.placement import PlacedTable, Rows, RowValues
from merlin.loader.sources.parquet.writer import by_decoded_size, write_file
from merlin.loader.storage.atomic import atomic_path, naming
from merlin.loader.storage.urls import without_secrets
from merlin.loader.tables.files import describe_unknown, read_ids
from merlin.loader.tables.index import IdIndex


def given_weights(table: PlacedTable, values: Any, ids: Any) -> RowValues:
    """Check the arguments of `set_weights`. The result gives only the rows that they name."""
    owner, values = f"Table {table.name!r}", _as_matrix(table, values)
    rows = None if ids is None else _rows_of(table, ids)
    counts = table.config.row_counts if rows is None else [len(rows)]
    if values.shape not in (shapes := [(count, table.dim) for count in counts]):
        remedy = " To set only some rows, pass their ids." if rows is None else ""
        raise ValueError(
            f"{owner}: the values must have the shape {' or '.join(map(str, shapes))}, got "
            f"{values.shape}.{remedy}"
        )
    blocks = list(table.blocks(range(len(values))))
    with np.errstate(over="ignore"):
        if not all(np.isfinite(values[block].astype(np.float32)).all() for block in blocks):
            raise ValueError(f"{owner}: some values are NaN or infinite as float32. Fill those in.")

    def read(table: PlacedTable, array_name: str, shard: int) -> Iterator[Rows]:
        for block in blocks:
            targets = np.arange(block.start, block.stop) if rows is None else rows[block]
            chosen, places = table.layout.held_by(shard, targets)
            yield places, values[block][chosen].astype(np.float32, copy=False)

    return read


def export(
    table: PlacedTable, path: str | os.PathLike[str], blocks: Iterable[tuple[range, HostArray]]
) -> None:
    """Write the `blocks` of `table.stream` as `id` and `vector`, and the unknown row beside."""
    if "://" in os.fspath(path):
        raise ValueError(
            f"export writes a local file, not {without_secrets(path)}. Upload that afterwards."
        )
    if os.path.isdir(path):
        raise IsADirectoryError(f"export writes one Parquet file, but {path} is a folder.")
    ids = None if table.ids is None else pa.array(table.ids.values)
    fields = {"id": pa.int64() if ids is None else ids.type}
    schema = pa.schema(fields | {"vector": pa.list_(pa.float32(), table.dim)})
    metadata = describe_unknown(None)

    def part(rows: range, values: HostArray) -> pa.Table:
        if not (finite := np.isfinite(values).all(axis=1)).all():
            raise FloatingPointError(
                f"Row {rows[finite.argmin()]:,} of table {table.name!r} is NaN or infinite, so the "
                "table is not exported. Load an earlier checkpoint, and lower the learning rate."
            )
        own = np.arange(rows.start, rows.stop) if ids is None else ids[rows.start : rows.stop]
        if len(own) < len(rows):
            metadata.update(describe_unknown(values[-1]))
        vectors = pa.FixedSizeListArray.from_arrays(values[: len(own)].ravel(), table.dim)
        return pa.table([own, vectors], schema=schema)

    with naming(Path(path)), atomic_path(path) as draft:
        groups = by_decoded_size(part(*block) for block in blocks)
        write_file(draft, schema, groups, metadata=metadata)


def _as_matrix(table: PlacedTable, values: Any) -> HostArray:
    """An array, a tensor, or a column of lists such as `export` writes."""
    try:
        column = reshape(as_column(values).cpu(), (None, table.dim))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Table {table.name!r}: the values must be vectors of {table.dim} numbers each."
        ) from error
    if column.dtype.kind not in "biuf" or not (column.valid is None or column.valid.all()):
        raise TypeError(f"Table {table.name!r}: the values must be real numbers, with no nulls.")
    return np.asarray(column.values)


def _rows_of(table: PlacedTable, ids: Any) -> HostArray:
    """The row of each id, negative if there is none."""
    owner = f"Table {table.name!r}"
    distinct = IdIndex(read_ids(ids), f"{owner}: ids").ids
    if table.ids is None:
        size = table.layout.size
        if isinstance(distinct, pa.Array) and len(distinct):
            raise TypeError(f"{owner} has no ids of its own, so ids must be row numbers.")
        numbers = np.asarray(distinct)
        if len(wrong := numbers[(numbers < 0) | (numbers >= size)]):
            raise ValueError(f"{owner} has {size} rows, so ids {wrong[:5]} are out of range.")
        return numbers.astype(np.int64)
    try:
        rows = table.ids.find(leaf(as_column(distinct)))
    except TypeError as error:
        raise TypeError(f"{owner}: {error}") from error
    if len(others := np.flatnonzero(rows < 0)):
        examples = pa.array(distinct).take(others[:5]).to_pylist()
        lacks = f"{owner} lacks {len(others):,} of the {len(rows):,} ids, such as {examples}."
        if len(others) == len(rows):
            raise ValueError(f"{lacks} Are they the same kind of id?")
        warnings.warn(f"{lacks} Their values are left out.", IgnoredDataWarning, stacklevel=4)
    return rows
