"""Takes the columns that `fields.py` describes out of Arrow tables."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from merlin.loader.columns.arrow import LARGE_TEXT
from merlin.loader.io.fields import Field, is_list, is_plain, is_text, tensor_shape


def flat_table(table: pa.Table, fields: Mapping[str, Field], names: Sequence[str]) -> pa.Table:
    """The columns `names`, as plain values or lists of them."""
    if all(fields[name].plain for name in names) and table.schema.names == names:
        return table
    columns = []
    for name in names:
        stored, *members = fields[name].path
        column = table.column(stored)
        if not fields[name].plain:
            chunks = column.chunks or [pa.nulls(0, column.type)]
            column = pa.chunked_array([_follow(chunk, members) for chunk in chunks])
        columns.append(column)
    return pa.Table.from_arrays(columns, list(names))


def nested_array(values: pa.Array, rows: int, shape: Sequence[int]) -> pa.Array:
    """Flat `values` as `rows` fixed-size lists of `shape`."""
    for axis in reversed(range(len(shape))):
        kind, count = pa.list_(values.type, shape[axis]), rows * math.prod(shape[:axis])
        values = pa.Array.from_buffers(kind, count, [None], children=[values])
    return values


def _follow(array: pa.Array, members: Sequence[str]) -> pa.Array:
    kind = array.type
    if is_plain(kind):
        return array
    if isinstance(kind, pa.FixedShapeTensorType):
        return _from_tensors(array)
    if isinstance(kind, pa.BaseExtensionType):
        return _follow(array.storage, members)
    if pa.types.is_dictionary(kind):
        return _follow(array.dictionary, members).take(array.indices)
    if pa.types.is_run_end_encoded(kind):
        rows = np.arange(array.offset, array.offset + len(array))
        runs = np.searchsorted(array.run_ends.to_numpy(), rows, side="right")
        return _follow(array.values, members).take(runs)
    if is_text(kind):
        return array.cast(LARGE_TEXT[kind.id])
    if pa.types.is_struct(kind):
        position = kind.get_field_index(members[0])
        member = array.flatten()[position] if array.null_count else array.field(position)
        return _follow(member, members[1:])
    return _follow_lists(array, members)


def _follow_lists(array: pa.Array, members: Sequence[str]) -> pa.Array:
    """The same lists around the chosen member of their items."""
    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        items = array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size)
        lists = nested_array(_follow(items, members), len(array), [kind.list_size])
        return _with_nulls_of(array, lists)
    if not is_list(kind):  # A map, whose two members may be stored under any names.
        entry = array.values.type
        members = [entry.field(int(members[0] == "value")).name, *members[1:]]
        array = array.view(pa.list_(pa.field("entries", entry, nullable=False)))
    lengths = array.value_lengths().fill_null(0).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return pa.LargeListArray.from_arrays(offsets, _follow(array.flatten(), members))


def _from_tensors(array: pa.Array) -> pa.Array:
    kind, size = array.type, array.storage.type.list_size
    values = array.storage.values.slice(array.offset * size, len(array) * size)
    if kind.permutation:
        within = np.arange(size).reshape(kind.shape).transpose(kind.permutation).ravel()
        values = values.take((np.arange(len(array))[:, None] * size + within).ravel())
    return _with_nulls_of(array, nested_array(values, len(array), tensor_shape(kind)))


def _with_nulls_of(array: pa.Array, lists: pa.Array) -> pa.Array:
    if not array.null_count:
        return lists
    present = array.is_valid().buffers()[1]
    return pa.Array.from_buffers(lists.type, len(lists), [present], children=[lists.values])
