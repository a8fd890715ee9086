"""Takes nested Arrow columns apart and rebuilds them, with their nesting and their nulls."""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from merlin.loader.arrays.strings import LARGE_TEXT
from merlin.loader.arrow.cast import cast
from merlin.loader.arrow.fields import Field, is_list, is_plain, is_text
from merlin.loader.kernels.memory import HostArray


def unwrapped(array: pa.Array) -> pa.Array:
    """The values that an extension type, a dictionary or runs stand for; else `array` itself."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return array.storage
    if pa.types.is_dictionary(kind):
        values = array.dictionary
        if is_text(values.type):  # Once repeated, it may outgrow 32-bit offsets.
            values = values.cast(LARGE_TEXT[values.type.id])
        return take(values, array.indices)
    if pa.types.is_run_end_encoded(kind):
        rows = np.arange(array.offset, array.offset + len(array))
        return take(array.values, np.searchsorted(array.run_ends.to_numpy(), rows, side="right"))
    return array


def take(array: pa.Array, rows: pa.Array | HostArray) -> pa.Array:
    """Arrow's `take`, for the encodings that it lacks too."""
    return safe_to_take(conform(array, retyped(array.type))).take(rows)


def whole_array(column: pa.ChunkedArray) -> pa.Array:
    """The chunks as one array, as a rule with no copy if there is only one."""
    return safe_to_take(column.chunk(0)) if column.num_chunks == 1 else column.combine_chunks()


def safe_to_take(array: pa.Array) -> pa.Array:
    """From a slice of fixed-size lists of them, Arrow's `take` and `filter` give zeros."""
    return pa.concat_arrays([array]) if is_matrix(array.type) else array


def is_matrix(kind: pa.DataType) -> bool:
    is_fixed = pa.types.is_fixed_size_list
    return bool(is_fixed(kind) and is_fixed(kind.value_type))


def ragged(lists: pa.Array) -> pa.Array:
    """Fixed-size lists as ordinary ones, in which a null list has no items."""
    is_fixed = pa.types.is_fixed_size_list(lists.type)
    return lists.cast(pa.large_list(lists.type.value_type)) if is_fixed else lists


def items_of(lists: pa.Array) -> pa.Array:
    """The items of any kind of lists. Those of maps are structs of a "key" and a "value"."""
    if pa.types.is_fixed_size_list(lists.type):
        size = lists.type.list_size
        return lists.values.slice(lists.offset * size, len(lists) * size)
    return _as_lists(lists).flatten()


def with_items(lists: pa.Array, items: pa.Array, kind: pa.DataType | None = None) -> pa.Array:
    """Lists with the lengths and nulls of `lists` around other items, by default large ones."""
    buffers = [lists.is_valid().buffers()[1] if lists.null_count else None]
    if kind is None:
        size = getattr(lists.type, "list_size", None)
        kind = pa.large_list(items.type) if size is None else pa.list_(items.type, size)
    if not pa.types.is_fixed_size_list(kind):
        ends = np.cumsum(_as_lists(lists).value_lengths().fill_null(0).to_numpy(), dtype=np.int64)
        width = pa.int64() if pa.types.is_large_list(kind) else pa.int32()
        buffers.append(pa.array(np.concatenate([[0], ends]), width).buffers()[1])
    return pa.Array.from_buffers(kind, len(lists), buffers, children=[items])


def map_values(array: pa.Array, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """The same lists around what `function` makes of the innermost values."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if not is_list(array.type):
        return function(array)
    values = map_values(items := items_of(array), function)
    return array if values is items else with_items(array, values)


def retyped(
    kind: pa.DataType, name: str = "", fields: Mapping[str, Field] | None = None
) -> pa.DataType:
    """A stored type without the encodings that Parquet or `take` lacks: runs, views, dictionaries.

    With `fields`, column `name` is also cut down to those members, and given their types.
    """
    if isinstance(kind, pa.BaseExtensionType):
        inner = retyped(kind.storage_type, name, fields)
        return kind if inner == kind.storage_type else inner
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return retyped(kind.value_type, name, fields)
    if pa.types.is_map(kind):
        key = retyped(kind.key_type, f"{name}.key", fields)
        item = retyped(kind.item_type, f"{name}.value", fields)
        return kind if (key, item) == (kind.key_type, kind.item_type) else pa.map_(key, item)
    if is_list(kind):
        item = kind.value_field.with_type(retyped(kind.value_type, name, fields))
        if pa.types.is_fixed_size_list(kind):
            return pa.list_(item, kind.list_size)
        return pa.list_(item) if pa.types.is_list(kind) else pa.large_list(item)
    if pa.types.is_struct(kind):
        members = [(f"{name}.{member.name}", member) for member in kind]
        return pa.struct(
            member.with_type(retyped(member.type, path, fields))
            for path, member in members
            if fields is None or any(f"{one}.".startswith(f"{path}.") for one in fields)
        )
    own = LARGE_TEXT.get(kind.id, kind)
    wanted = fields[name].arrow_type if fields and name in fields else own
    return kind if is_plain(kind) and wanted == own else wanted


def conform(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """`array` as `kind`, or a ValueError if a value would change."""
    if array.type == kind:
        return array
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, conform(array, kind.storage_type))
    if (values := unwrapped(array)) is not array:
        return conform(values, kind)
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if pa.types.is_struct(kind):
        members = [conform(array.field(member.name), member.type) for member in kind]
        mask = array.is_null() if array.null_count else None
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=mask)
    if pa.types.is_map(kind):
        entries = zip(items_of(array).flatten(), kind.field(0).type, strict=True)
        members = [conform(stored, member.type) for stored, member in entries]
        items = pa.StructArray.from_arrays(members, fields=list(kind.field(0).type))
        return with_items(array, items, kind)
    if kind.num_fields:
        lists = array if pa.types.is_fixed_size_list(kind) else ragged(array)
        return with_items(lists, conform(items_of(lists), kind.value_type), kind)
    is_exact = pa.types.is_decimal(array.type) or pa.types.is_integer(array.type)
    if is_exact and pa.types.is_decimal(kind):
        return array.cast(kind)
    return cast(array, kind).cast(kind)


def _as_lists(array: pa.Array) -> pa.Array:
    if not pa.types.is_map(array.type):
        return array
    key, value = array.values.type  # They may be stored under any names.
    entry = pa.struct([key.with_name("key"), value.with_name("value")])
    return array.view(pa.list_(pa.field("entries", entry, nullable=False)))
