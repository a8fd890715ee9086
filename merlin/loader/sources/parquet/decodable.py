"""Which columns our own page decoder takes: numbers, strings and lists of them, as they are."""

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import is_text
from merlin.loader.columns.convert import holds
from merlin.loader.kernels.parquet.format import TYPES
from merlin.loader.sources.parquet.footers import ColumnMap
from merlin.loader.sources.specs import ColumnSpec

PICK = np.dtype(np.uint32)
"""What a string is decoded as: its place in a pool."""
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "FLOAT": 4, "DOUBLE": 8}


def describe_column(columns: ColumnMap, name: str, spec: ColumnSpec) -> dict[str, int]:
    """The fields of the `COLUMN` that is stored as `name`, or none if it is for pyarrow."""
    field, kind = columns.fields.get(name), spec.kind
    if not (field and field.plain and field.arrow_type == kind and _is_stored_as_is(kind)):
        return {}
    if spec.length is not None:
        return {}
    stored = columns.stored[columns.positions[name]]
    width = spec.dtype.itemsize
    stored_width = stored.length if kind == pa.float16() else _WIDTHS.get(stored.physical_type, 0)
    if is_text(kind):
        width, stored_width = PICK.itemsize, PICK.itemsize * (stored.physical_type == "BYTE_ARRAY")
    if width != stored_width and not (pa.types.is_integer(kind) and width < stored_width == 4):
        return {}

    depth, lengths = stored.max_repetition_level, {*field.shape[1:], *spec.shape[1:]} - {None}
    if not len(field.shape) == len(spec.shape) == depth + 1 <= 2:
        return {}
    if len(lengths) > (0 if is_text(kind) else 1) or 0 in lengths:
        return {}
    if (position := columns.schema.get_field_index(name)) < 0:
        return {}
    # Each list, and each thing that may be null, adds one to the definition level.
    outer = columns.schema.field(position)
    item_level, inner = (outer.nullable + 1, outer.type.value_field) if depth else (0, outer)
    if stored.max_definition_level != item_level + inner.nullable:
        return {}

    fill = spec.fill
    if fill is None:
        fill = np.nan if spec.dtype.kind == "f" else 0
    can_fill = spec.fill is None or holds(spec.dtype, fill)
    return {
        "type": TYPES[stored.physical_type],
        "stored_width": stored_width,
        "value_level": stored.max_definition_level,
        "item_level": item_level,
        "width": width,
        "length": next(iter(lengths), 0) or 0,
        "can_fill": can_fill,
        "fill": spec.dtype.type(fill).view(f"i{width}") if can_fill and not is_text(kind) else 0,
    }


def _is_stored_as_is(kind: pa.DataType) -> bool:
    """Whether Arrow gives the stored numbers themselves. Parquet has no unit of seconds."""
    if pa.types.is_temporal(kind):
        return getattr(kind, "unit", None) != "s"
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return bool(is_number or kind == pa.bool_() or is_text(kind))
