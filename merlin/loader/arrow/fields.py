"""The columns that an Arrow schema stands for, once structs and maps are flattened."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from merlin.loader.arrays.strings import LARGE_TEXT
from merlin.loader.arrow.packed_vectors import is_spark_vector, ray_shape
from merlin.loader.columns.arrow import NUMBERS
from merlin.loader.columns.nesting import MAX_NESTING
from merlin.loader.schema.column_schema import TIME_KIND, TIME_UNIT, TIME_ZONE, ColumnSchema
from merlin.loader.schema.shapes import Shape, held_shape

MAX_COLUMNS = 20_000
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


@dataclass(frozen=True)
class Field:
    """One column as a source holds it.

    `arrow_type` is that of the innermost values. `path` names the stored column and then the
    members to follow, which a `plain` one has no need of. The rest are messages, raised only if
    the column is wanted: it cannot be read at all (`problem`), needs a declared dtype
    (`conflict`), or some file lacks it (`absence`). `packing` marks what is not stored as it is
    read: a list of Spark's "vector", made from all its members, or one of Ray's flat "tensor"s.
    `spells_times` is for the names of folders, if all are ISO dates or times.
    """

    arrow_type: pa.DataType
    shape: Shape = (None,)
    path: tuple[str, ...] = ()
    problem: str | None = None
    conflict: str | None = None
    absence: str | None = None
    plain: bool = True
    packing: Literal["vector", "tensor"] | None = None
    spells_times: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.arrow_type)

    @property
    def is_readable(self) -> bool:
        """Whether it can be read as it is, with no declared dtype."""
        return not (self.problem or self.conflict or self.absence)

    @property
    def varies_in_size(self) -> bool:
        return None in self.shape[1:] or self.dtype == object

    def column_type(self) -> pa.DataType:
        kind = self.arrow_type
        for size in reversed(self.shape[1:]):
            kind = pa.large_list(kind) if size is None else pa.list_(kind, size)
        return kind


def fields_of(schema: pa.Schema) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    for field in leaves(schema):
        name = ".".join(field.path)
        if name in fields:
            field = replace(field, problem="two columns have this name; rename one of them")
        if not _PANDAS_INDEX.fullmatch(name):
            fields[name] = field
        if len(fields) > MAX_COLUMNS:
            raise ValueError(
                f"The data has more than {MAX_COLUMNS:,} columns, which is the limit. "
                "Store wide features as one list column."
            )
    return fields


def leaves(schema: pa.Schema) -> Iterator[Field]:
    """Every innermost column, in the order in which Parquet stores them."""
    for column in schema:
        kind, shape = column.type, ray_shape(column)
        if kind.id in NUMBERS:  # The usual case, of which there can be thousands.
            yield Field(kind, path=(column.name,))
            continue
        plain = is_plain(kind)
        for field in _walk(kind, (column.name,), (None,)):
            if shape and len(field.shape) == 2:
                yield replace(field, shape=(None, *shape), plain=False, packing="tensor")
            else:
                yield field if plain else replace(field, plain=False)


def pandas_notes(schema: pa.Schema) -> dict[str, Any]:
    """What pandas says of the frame that it wrote. No row depends on it, so damage is ignored."""
    try:
        return dict(json.loads((schema.metadata or {}).get(b"pandas", b"{}")))
    except (TypeError, ValueError):
        return {}


def named_range(schema: pa.Schema) -> tuple[str, range] | None:
    """The name and values of an index that pandas stored as its ends, and not as a column."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        [index] = pandas_notes(schema)["index_columns"]
        if index["name"] is not None:
            return str(index["name"]), range(index["start"], index["stop"], index["step"])
    return None


def numpy_dtype(kind: pa.DataType) -> np.dtype[Any]:
    """The dtype that values of an innermost type have in a batch."""
    if (dtype := NUMBERS.get(kind.id)) is not None:
        return dtype
    if is_text(kind):
        return np.dtype(object)
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    if pa.types.is_decimal(kind):
        return np.dtype(np.float64 if kind.scale > 0 else np.int64)
    if pa.types.is_null(kind):
        return np.dtype(np.int64)
    return np.dtype(f"i{kind.bit_width // 8}")


def time_unit(kind: pa.DataType) -> str | None:
    """What the integers that stand for these times count, as NumPy names it."""
    if pa.types.is_date(kind):
        return "D" if kind == pa.date32() else "ms"
    return getattr(kind, "unit", None)


def with_times_of(column: ColumnSchema, kind: pa.DataType) -> ColumnSchema:
    """If `kind` is a time, `column` with the properties that say what its integers stand for."""
    if not (unit := time_unit(kind)):
        return column
    is_duration, is_clock = pa.types.is_duration(kind), pa.types.is_time(kind)
    stated = {
        TIME_UNIT: unit,
        TIME_ZONE: getattr(kind, "tz", None),
        TIME_KIND: "duration" if is_duration else "time of day" if is_clock else None,
    }
    others = {key: value for key, value in column.properties.items() if key not in stated}
    return replace(column, properties=others | {k: v for k, v in stated.items() if v})


def time_type(column: ColumnSchema) -> pa.DataType | None:
    """The type that `with_times_of` has stated."""
    unit, kind = column.properties.get(TIME_UNIT), column.properties.get(TIME_KIND)
    if unit not in ("s", "ms", "us", "ns"):
        return pa.date32() if unit == "D" else None
    if kind == "time of day":
        return pa.time32(unit) if unit in ("s", "ms") else pa.time64(unit)
    return pa.duration(unit) if kind else pa.timestamp(unit, column.properties.get(TIME_ZONE))


def innermost_type(kind: pa.DataType) -> pa.DataType:
    return innermost_type(kind.value_type) if is_list(kind) else kind


def is_text(kind: pa.DataType) -> bool:
    return kind.id in LARGE_TEXT


def is_list(kind: pa.DataType) -> bool:
    return kind.id in _LISTS


def is_plain(kind: pa.DataType) -> bool:
    """Whether a stored column is one column of a batch, in a layout that Arrow can filter."""
    while isinstance(kind, _PLAIN_LISTS) and not pa.types.is_map(kind):
        kind = kind.value_type
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return not (kind.num_fields or isinstance(kind, pa.BaseExtensionType) or kind.id in _VIEWS)


def _walk(kind: pa.DataType, path: tuple[str, ...], shape: Shape) -> Iterator[Field]:
    if len(path) + len(shape) - 2 > MAX_NESTING:
        raise ValueError(
            f"Column {path[0]!r} is nested more than {MAX_NESTING} levels deep, which is the "
            "limit. Flatten it or store the data without it."
        )
    if isinstance(kind, pa.FixedShapeTensorType):
        yield from _walk(kind.value_type, path, (*shape, *tensor_shape(kind)))
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _walk(kind.storage_type, path, shape)
    elif pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        yield from _walk(kind.value_type, path, shape)
    elif pa.types.is_map(kind):
        yield from _walk(kind.key_type, (*path, "key"), (*shape, None))
        yield from _walk(kind.item_type, (*path, "value"), (*shape, None))
    elif is_list(kind):
        yield from _walk(kind.value_type, path, (*shape, getattr(kind, "list_size", None)))
    elif pa.types.is_struct(kind):
        for member in kind:
            is_filled = member.name in ("indices", "values") and is_spark_vector(kind)
            for field in _walk(member.type, (*path, member.name), shape):
                yield replace(field, packing="vector") if is_filled else field
    elif is_text(kind):
        yield Field(LARGE_TEXT[kind.id], held_shape(shape), path)
    elif pa.types.is_union(kind) or pa.types.is_interval(kind):
        yield Field(pa.null(), shape, path, f"a batch cannot hold values of type {kind}")
    else:
        yield Field(kind, held_shape(shape), path)


def tensor_shape(kind: pa.FixedShapeTensorType) -> list[int]:
    return [kind.shape[axis] for axis in kind.permutation or range(len(kind.shape))]


_PLAIN_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_VIEWS = {pa.string_view().id, pa.binary_view().id}
_LISTS = {
    pa.list_(pa.null(), 1).id,
    *(make(pa.null()).id for make in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)),
}
