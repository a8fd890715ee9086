"""merlin-core's schemas as ours, and ours as its."""

from typing import Any

import numpy as np

from merlin.loader.arrays.libraries import is_instance
from merlin.loader.schema.column_schema import ColumnSchema
from merlin.loader.schema.encode import merlin_dims, tag_names
from merlin.loader.schema.schema import Schema
from merlin.loader.schema.tags import of_one_kind


def adopt_schema(schema: Any) -> Any:
    """Ours in place of merlin-core's. Anything else is returned as it is."""
    return from_merlin(schema) if is_instance(schema, "merlin.schema", "Schema") else schema


def from_merlin(schema: Any) -> Schema:
    return Schema(map(_our_column, schema))


def to_merlin(schema: Schema) -> Any:
    import merlin.schema

    return merlin.schema.Schema([_merlin_column(column) for column in schema])


def _our_column(column: Any) -> ColumnSchema:
    # Merlin repeats the shape in this property, even where it says nothing.
    properties = {key: value for key, value in column.properties.items() if key != "value_count"}
    shape = column.shape.dims or None
    return ColumnSchema(column.name, column.tags, properties, _our_dtype(column.dtype), shape)


def _our_dtype(dtype: Any) -> np.dtype[Any] | None:
    """Merlin's other types, such as objects and times, do not say what a batch will hold."""
    kind = dtype.element_type.value
    if kind == "string":
        return np.dtype(object)
    return np.dtype(dtype.name) if kind in ("bool", "int", "uint", "float") else None


def _merlin_column(column: ColumnSchema) -> Any:
    import merlin.dtypes
    import merlin.schema

    properties = {key: value for key, value in column.properties.items() if key != "value_count"}
    if column.dtype is None:
        dtype = merlin.dtypes.unknown
    else:
        dtype = merlin.dtypes.string if column.dtype.kind == "O" else column.dtype
    tags, dims = tag_names(of_one_kind(column.tags)), tuple(merlin_dims(column))
    return merlin.schema.ColumnSchema(column.name, tags, properties, dtype, dims=dims)
