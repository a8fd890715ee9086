"""Takes the columns that `fields.py` describes out of Arrow tables."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrays import Strings
from merlin.loader.arrays.strings import LARGE_TEXT
from merlin.loader.arrow.fields import Field, is_plain, is_text, tensor_shape
from merlin.loader.arrow.nested import items_of, unwrapped, with_items
from merlin.loader.arrow.packed_vectors import is_spark_vector, spark_lists
from merlin.loader.columns import Column
from merlin.loader.columns.leaves import all_offsets, leaf, valid_values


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
            chunks = [_follow(chunk, members) for chunk in chunks]
            if fields[name].packing == "tensor":
                chunks = [_shaped(chunk, fields[name].shape[1:]) for chunk in chunks]
            elif fields[name].packing:  # Only some chunks may have been filled in.
                chunks = [chunk.cast(fields[name].column_type()) for chunk in chunks]
            column = pa.chunked_array(chunks)
        columns.append(column)
    return pa.Table.from_arrays(columns, list(names))


def nested_array(values: pa.Array, rows: int, shape: Sequence[int]) -> pa.Array:
    """Flat `values` as `rows` fixed-size lists of `shape`."""
    for axis in reversed(range(len(shape))):
        kind, count = pa.list_(values.type, shape[axis]), rows * math.prod(shape[:axis])
        values = pa.Array.from_buffers(kind, count, [None], children=[values])
    return values


def _follow(array: pa.Array, members: list[str]) -> pa.Array:
    if is_plain(array.type):
        return array
    if isinstance(array.type, pa.FixedShapeTensorType):
        return _from_tensors(array)
    if (values := unwrapped(array)) is not array:
        return _follow(values, members)
    if is_text(array.type):
        return array.cast(LARGE_TEXT[array.type.id])
    if members[:1] in (["indices"], ["values"]) and is_spark_vector(array.type):
        return spark_lists(array, members[0])
    if pa.types.is_struct(array.type):
        position = array.type.get_field_index(members[0])
        member = pc.struct_field(array, [position]) if array.null_count else array.field(position)
        return _follow(member, members[1:])
    return with_items(array, _follow(items_of(array), members))


def _shaped(lists: pa.Array, shape: Sequence[Any]) -> pa.Array:
    """Flat `lists` as tensors of `shape`."""
    size, starts = math.prod(shape), lists.offsets.to_numpy()[:-1]
    if (lists.value_lengths().fill_null(size).to_numpy() != size).any():
        raise ValueError(f"A tensor of the shape {shape} does not have {size} values. Mend it.")
    values = lists.flatten()
    if lists.null_count:
        places = (starts[:, None] + np.arange(size)).ravel()
        values = lists.values.take(pa.array(places, mask=np.repeat(lists.is_null(), size)))
    tensors = nested_array(values, len(lists), shape)
    return with_items(lists, tensors.values, tensors.type)


def _from_tensors(array: pa.Array) -> pa.Array:
    kind, values = array.type, items_of(array.storage)
    if kind.permutation:
        size = math.prod(kind.shape)
        within = np.arange(size).reshape(kind.shape).transpose(kind.permutation).ravel()
        values = values.take((np.arange(len(array))[:, None] * size + within).ravel())
    lists = nested_array(values, len(array), tensor_shape(kind))
    return with_items(array, lists.values, lists.type)


def column_array(column: Column) -> pa.Array:
    """A host column, null where it is not valid."""
    data, valid = leaf(column).stored, valid_values(column)
    items = data.to_arrow() if isinstance(data, Strings) else pa.array(data.reshape(-1))
    if valid is not None:
        items = items.take(pa.array(np.arange(len(items)), mask=~valid.reshape(-1)))
    array = nested_array(items, len(data), data.shape[1:])
    for offsets in reversed(all_offsets(column)):
        array = pa.LargeListArray.from_arrays(offsets, array)
    return array
