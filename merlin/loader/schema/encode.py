"""The JSON form of a schema: Merlin's fields, and one of ours for what they cannot say."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from merlin.loader.schema.column_schema import ColumnSchema
from merlin.loader.schema.decode import (
    LAYOUT_KEYS,
    OWN_KEY,
    VERSION,
    Json,
    decode_column,
    plain_properties,
)
from merlin.loader.schema.tags import Tag, Tags, of_one_kind

_RESERVED = {*LAYOUT_KEYS, "domain", "value_count", "@type"}
_TYPES = {"i": "INT", "u": "INT", "f": "FLOAT", "O": "BYTES"}


def encode_columns(columns: Iterable[ColumnSchema]) -> Json:
    features = []
    for column in columns:
        try:
            features.append(_exact_feature(column))
        except (TypeError, ValueError) as error:
            raise ValueError(f"Cannot save column {column.name!r}: {error}.") from None
    return {OWN_KEY: {"version": VERSION}, "feature": features}


def merlin_dims(column: ColumnSchema) -> list[Any]:
    """The shape as Merlin states it, with a range for each size that varies."""
    dims: list[Any] = [(0, None) if size is None else size for size in column.shape]
    if column.shape[1:2] == (None,) and (count := column.value_count):
        least, most = int(count.min or 0), int(count.max or 0) or None
        dims[1] = (least if least != most else 0, most)  # Equal ends would mean a dense column.
    return dims


def tag_names(tags: Iterable[Tag]) -> list[str]:
    return sorted(tag.value if isinstance(tag, Tags) else tag for tag in tags)


def _exact_feature(column: ColumnSchema) -> Json:
    """Our field holds only what reading the others gets wrong, so that edits to those count."""
    properties = plain_properties(column.properties)
    feature = _merlin_feature(column, properties)
    read = decode_column(feature)
    exact: Json = {}
    if str(read.dtype) != str(column.dtype):
        exact["dtype"] = None if column.dtype is None else str(column.dtype)
    if missed := column.tags - read.tags:
        exact["tags"] = tag_names(missed)
    if differing := {
        key: value
        for key, value in properties.items()
        if key in _RESERVED and (key not in read.properties or read.properties[key] != value)
    }:
        exact["properties"] = differing
    if exact:
        feature[OWN_KEY] = exact
        decode_column(feature)  # Refuse now what could not be loaded later.
    return feature


def _merlin_feature(column: ColumnSchema, properties: Json) -> Json:
    tags, dims = of_one_kind(column.tags), merlin_dims(column)
    extra = {key: value for key, value in properties.items() if key not in _RESERVED}
    extra |= {"_dims": [list(axis) if isinstance(axis, tuple) else axis for axis in dims]}
    extra |= {"is_list": column.is_list, "is_ragged": column.is_ragged}

    feature: Json = {"name": column.name}
    if column.dtype is None:
        kind = "INT" if column.int_domain else "FLOAT" if column.float_domain else None
    else:
        kind = _TYPES.get(column.dtype.kind)
        if kind in ("INT", "FLOAT"):
            extra["dtype_item_size"] = 8 * column.dtype.itemsize
    if kind:
        feature["type"] = kind
    if kind == "FLOAT" and column.float_domain:
        feature["floatDomain"] = _domain(column.float_domain._asdict(), float)
    if kind == "INT" and column.int_domain:
        categorical = {"isCategorical": Tags.CATEGORICAL in tags}
        feature["intDomain"] = _domain(column.int_domain._asdict(), _int64) | categorical
    if count := column.value_count:
        feature["valueCount"] = _domain(count._asdict(), _int64)
    return feature | {"annotation": {"tag": tag_names(tags), "extraMetadata": [extra]}}


def _domain(domain: Json, number: Any) -> Json:
    ends = {end: number(domain[end]) for end in ("min", "max") if domain[end] is not None}
    return ({"name": domain["name"]} if domain["name"] else {}) | ends


def _int64(value: Any) -> str:
    limits = np.iinfo(np.int64)
    return str(int(min(max(value, limits.min), limits.max)))
