"""A small data set in which every value follows from its row's id, and ways to read steps."""

import numpy as np
import pyarrow as pa

from merlin.loader import Batch, ListColumn, ScalarColumn, arrays

ROWS = 23


def table(rows=ROWS):
    ids = range(rows)
    return pa.table(
        {
            "id": pa.array(ids, pa.int32()),
            "price": pa.array([row / 2 for row in ids], pa.float32()),
            "history": pa.array([[row] * (row % 4) for row in ids], pa.list_(pa.int32())),
            "label": pa.array([row % 2 for row in ids], pa.float32()),
        }
    )


def host(value):
    """A dense column or tensor of any framework as a NumPy array."""
    return arrays.to_numpy(value.values if isinstance(value, ScalarColumn) else value)


def ids_by_step(steps):
    return [host(step[0]["id"]).tolist() for step in steps]


def ids(steps):
    return [row for step in ids_by_step(steps) for row in step]


def rows_of(value):
    """A column in any layout but the flat one as Python lists, with text as `str`."""
    if hasattr(value, "to_list"):
        return _decoded(value.to_list())
    if getattr(value, "is_nested", False):
        return [row.tolist() for row in value.unbind()]
    return _decoded(host(value).tolist())


def column_rows(features, name):
    """Like `rows_of`, for the flat layout too."""
    if isinstance(features, Batch) or name in features:
        return rows_of(features[name])
    rows = rows_of(features[f"{name}__values"])
    for key in sorted(key for key in features if key.startswith(f"{name}__offsets"))[::-1]:
        bounds = host(features[key]).tolist()
        assert (bounds[0], bounds[-1]) == (0, len(rows))
        rows = [rows[bounds[index] : bounds[index + 1]] for index in range(len(bounds) - 1)]
    return rows


def values_dtype(features, name):
    value = features[name] if name in features else features[f"{name}__values"]
    return host(value.values if isinstance(value, ListColumn) else value).dtype


def _decoded(value):
    if isinstance(value, list | np.ndarray):
        return [_decoded(each) for each in value]
    return value.decode() if isinstance(value, bytes) else value
