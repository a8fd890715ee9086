"""Changes the innermost types of a nested Arrow column, and keeps its nesting and its nulls."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from merlin.loader.columns.arrow import LARGE_TEXT
from merlin.loader.io.cast import cast
from merlin.loader.io.fields import Field, is_list, is_plain, is_text


def retyped(kind: pa.DataType, name: str, fields: Mapping[str, Field]) -> pa.DataType:
    """The stored type of column `name`, cut down to the members in `fields` and given their kinds.

    Encodings that Parquet or `take` lacks (runs, views, dictionaries) give way to plain values.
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
        members = {f"{name}.{member.name}": member for member in kind}
        return pa.struct(
            member.with_type(retyped(member.type, path, fields))
            for path, member in members.items()
            if path in fields or any(one.startswith(f"{path}.") for one in fields)
        )
    wanted = fields[name].kind if name in fields else kind
    return kind if is_plain(kind) and LARGE_TEXT.get(kind.id) == wanted else wanted


def conform(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """`array` as `kind`, or a ValueError if a value would change."""
    stored = array.type
    if stored == kind:
        return array
    if pa.types.is_null(stored):
        return pa.nulls(len(array), kind)
    if isinstance(stored, pa.BaseExtensionType):
        return conform(array.storage, kind)
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, conform(array, kind.storage_type))
    if pa.types.is_dictionary(stored):
        values = array.dictionary
        values = values.cast(LARGE_TEXT[values.type.id]) if is_text(values.type) else values
        return conform(values.take(array.indices), kind)
    if pa.types.is_run_end_encoded(stored):
        rows = np.arange(array.offset, array.offset + len(array))
        runs = np.searchsorted(array.run_ends.to_numpy(), rows, side="right")
        return conform(array.values, kind).take(runs)
    if pa.types.is_struct(kind):
        members = [conform(array.field(member.name), member.type) for member in kind]
        # Some versions of Arrow abort if a map's entries have a mask, even one with no nulls.
        mask = array.is_null() if array.null_count else None
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=mask)
    if kind.num_fields:
        return _conform_lists(array, kind)
    if pa.types.is_decimal(stored) and pa.types.is_decimal(kind):
        return array.cast(kind)
    return cast(array, kind).cast(kind)


def _conform_lists(array: pa.Array, kind: pa.DataType) -> pa.Array:
    item = kind.field(0).type
    present = array.is_valid().buffers()[1] if array.null_count else None
    if pa.types.is_fixed_size_list(kind):
        items = array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size)
        return pa.Array.from_buffers(kind, len(array), [present], children=[conform(items, item)])
    if pa.types.is_map(array.type):
        members = [
            one.with_type(old.type) for one, old in zip(item, array.values.type, strict=True)
        ]
        array = array.view(pa.list_(pa.field("entries", pa.struct(members), nullable=False)))
    ends = np.cumsum(array.value_lengths().fill_null(0).to_numpy(), dtype=np.int64)
    width = pa.int64() if pa.types.is_large_list(kind) else pa.int32()
    offsets = pa.array(np.concatenate([[0], ends]), width)
    buffers = [present, offsets.buffers()[1]]
    return pa.Array.from_buffers(
        kind, len(array), buffers, children=[conform(array.flatten(), item)]
    )
