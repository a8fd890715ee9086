"""Joining, cutting and filling out the rows of whole batches."""

from collections.abc import Sequence

import numpy as np

from merlin.loader.arrays import Array, Strings
from merlin.loader.columns.backends import HOST, backend_of
from merlin.loader.columns.batch import Batch
from merlin.loader.columns.column import Column, ScalarColumn
from merlin.loader.columns.convert import blank
from merlin.loader.columns.leaves import all_offsets, leaf, nest, spread
from merlin.loader.columns.reshape import cut_lists, valid_spans
from merlin.loader.kernels.memory import HostArray


def concatenate(batches: Sequence[Batch]) -> Batch:
    """The rows of batches that have the same columns, one after another."""
    if len(batches) == 1:
        return batches[0]
    columns = {
        name: backend_of(column).concatenate([batch[name] for batch in batches])
        for name, column in batches[0].items()
    }
    return Batch.unchecked(columns, sum(batch.num_rows for batch in batches))


def slice_batch(batch: Batch, start: int, stop: int) -> Batch:
    """A view of consecutive rows, which must exist."""
    return Batch.unchecked(
        {name: part._slice(start, stop) for name, part in batch.items()}, stop - start
    )


def pad_rows(batch: Batch, rows: int) -> Batch:
    """`batch` filled to `rows` with empty lists, and with zeros or "" that are not valid."""
    missing = rows - batch.num_rows
    blanks = {name: _blank_rows(column, missing) for name, column in batch.items()}
    filled = concatenate([batch, Batch.unchecked(blanks, missing)])
    return Batch.unchecked(filled.by_name, rows, is_real=np.arange(rows) < batch.num_rows)


def without_filler(batch: Batch, data: Array | Strings) -> ScalarColumn:
    """The new array `data` as a column of `batch`, blank in the rows that `pad_rows` added."""
    column = ScalarColumn.unchecked(data)
    if batch.is_real is None:
        return column
    with (backend := backend_of(column)).active():
        filler = backend.device.put(~batch.is_real)
        valid = backend.fill(~backend.device.zeros(data.shape, bool), filler, False)
    data = data.where(valid, "") if isinstance(data, Strings) else backend.fill(data, filler, 0)
    return ScalarColumn.unchecked(data, valid)


def nan_under_nulls(column: Column, is_real: HostArray | None) -> Column:
    """The new floats `column`, with NaN in its nulls, but not in rows of filler."""
    if (values := leaf(column)).valid is None:
        return column
    with (backend := backend_of(column)).active():
        nulls = ~backend.valid_values(values)
        if is_real is not None and column.offsets is None:  # A weight of 0 would not undo a NaN.
            nulls = nulls & spread(backend.device.put(is_real), nulls.shape)
        data = backend.fill(values.stored, nulls, np.nan)
    return nest(ScalarColumn.unchecked(data, values.valid), all_offsets(column))


def without_padding(column: Column) -> Column:
    """A `(rows, size, ...)` column as host lists, less what is not valid at either end of each."""
    column = column.cpu()
    lists, valid = HOST.as_lists(column, 1), HOST.valid_values(column)
    items = np.asarray(valid.any(axis=tuple(range(2, valid.ndim)))).ravel()
    return cut_lists(lists, *valid_spans([lists.offsets], items))


def _blank_rows(like: Column, rows: int) -> Column:
    data, depth = leaf(like)._data, len(all_offsets(like))
    shape = (0 if depth else rows, *data.shape[1:])
    values = ScalarColumn.unchecked(
        blank(shape, like.dtype), None if depth else np.zeros(shape, bool)
    )
    return nest(values, [np.zeros(1 if level else rows + 1, np.int64) for level in range(depth)])
