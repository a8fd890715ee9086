"""Reads a data set as the pipeline does, into Python values."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.columns.leaves import all_offsets, leaf, valid_values
from merlin.loader.dataset.dataset import contents_of


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def values_of(column):
    """The rows, with None for whatever is not valid."""
    values = np.array(leaf(column).values, object)
    if (valid := valid_values(column)) is not None:
        values[~valid] = None
    rows = values.tolist()
    for offsets in reversed(all_offsets(column)):
        assert offsets.dtype == np.int64
        assert (offsets[0], offsets[-1]) == (0, len(rows))
        rows = [rows[offsets[i] : offsets[i + 1]] for i in range(len(offsets) - 1)]
    return rows


def read(dataset, stream_rows=3):
    """Every column's rows, having checked that whole groups and streams agree with the schema."""
    reader = contents_of(dataset).reader(dataset.schema)
    groups = range(len(reader.group_rows))
    whole = [reader.read(group) for group in groups]
    streamed = [batch for group in groups for batch in reader.stream(group, stream_rows)]
    assert [batch.num_rows for batch in whole] == list(reader.group_rows)
    assert all(0 < batch.num_rows <= stream_rows for batch in streamed)
    assert sum(batch.num_rows for batch in streamed) == dataset.num_rows
    assert reader.row_bytes > 0
    expected = [(column.name, column.dtype, column.shape[1:]) for column in reader.schema]
    for batch in [reader.empty(), *whole, *streamed]:
        assert [(name, one.dtype, one.shape[1:]) for name, one in batch.items()] == expected
        assert all(len(column) == batch.num_rows for column in batch.values())
    result = _columns(reader, whole)
    assert repr(result) == repr(_columns(reader, streamed))  # As text, NaN equals NaN.
    return result


def ids(dataset):
    return read(dataset, 1000)["id"]


def notes(error):
    return " ".join([str(error.value), *getattr(error.value, "__notes__", [])])


def _columns(reader, batches):
    names = reader.schema.column_names
    return {name: [row for one in batches for row in values_of(one[name])] for name in names}
