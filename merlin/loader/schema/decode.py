"""Columns from the JSON form of a schema, which docs/formats.md describes."""

import re
import reprlib
from dataclasses import replace
from typing import Any

import numpy as np

from merlin.loader.schema.column_schema import ColumnSchema
from merlin.loader.schema.tags import Tags

OWN_KEY = "merlinLoader"
VERSION = 1
MAX_PROPERTY_DEPTH = 24  # Protobuf, which merlin-core reads with, gives up a little deeper.
LAYOUT_KEYS = ("_dims", "is_list", "is_ragged", "dtype_item_size")

_TYPES = ("TYPE_UNKNOWN", "BYTES", "INT", "FLOAT", "STRUCT")
_WIDTHS = {"INT": (8, 16, 32, 64), "FLOAT": (16, 32, 64)}

Json = dict[str, Any]


class NotASchemaError(ValueError):
    """A sound file that describes something else."""


def decode_columns(document: Any) -> list[ColumnSchema]:
    if not isinstance(document, dict) or "feature" not in document:
        raise NotASchemaError('it has no "feature" list')
    version = _integer(_field(document, OWN_KEY, dict).get("version", 1))
    if version > VERSION:
        raise ValueError(f"it has format version {version}, which needs a newer merlin-loader")
    columns: dict[str, ColumnSchema] = {}
    for number, feature in enumerate(_field(document, "feature", list), 1):
        name = feature.get("name") if isinstance(feature, dict) else None
        if not isinstance(name, str):
            raise ValueError(f'feature {number} needs a "name" that is a string')
        try:
            column = decode_column(feature)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"in column {name!r}, {error}") from None
        if columns.setdefault(name, column) != column:
            raise ValueError(f"column {name!r} is described twice, in different ways")
    return list(columns.values())


def decode_column(feature: Json) -> ColumnSchema:
    annotation = _field(feature, "annotation", dict)
    tags = _field(annotation, "tag", list)
    if _field(_field(feature, "intDomain", dict), "isCategorical", bool):
        tags = [*tags, Tags.CATEGORICAL]
    extra = _extra_metadata(annotation)
    properties = {key: value for key, value in extra.items() if key not in LAYOUT_KEYS}
    if domain := _domain(feature, "intDomain") or _domain(feature, "floatDomain"):
        properties["domain"] = domain
    dtype = _dtype(feature, extra.get("dtype_item_size"), domain)
    column = ColumnSchema(feature["name"], tags, properties, dtype, _dims(feature, extra))

    exact = _field(feature, OWN_KEY, dict)
    properties = {**column.properties, **_field(exact, "properties", dict)}
    return replace(
        column,
        tags=column.tags | set(_field(exact, "tags", list)),
        properties=plain_properties(properties),
        dtype=_named_dtype(_field(exact, "dtype", str)) if "dtype" in exact else dtype,
    )


def plain_properties(properties: Any) -> Json:
    """`properties` in JSON's types, or an error if that would lose something."""
    for key in ("domain", "value_count"):
        if not isinstance(properties.get(key) or {}, dict):
            raise ValueError(f"the property {key!r} must map 'min' and 'max' to numbers")
    plain: Json = _plain(properties, MAX_PROPERTY_DEPTH)
    return plain


def _plain(value: Any, room: int) -> Any:
    if room < 0:
        raise ValueError(f"properties are nested more than {MAX_PROPERTY_DEPTH} deep")
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item, room - 1) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _plain(item, room - 1) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(
        "properties can hold only numbers, strings, None, lists, and dicts with string keys; "
        f"got {reprlib.repr(value)}"
    )


def _field(message: Json, key: str, kind: type) -> Any:
    """A field under either of protobuf's spellings; an absent one is the empty `kind`."""
    value = message.get(key, message.get(re.sub("([A-Z])", r"_\1", key).lower()))
    if value is not None and not isinstance(value, kind):
        raise ValueError(f'"{key}" must be of type {kind.__name__}, got {reprlib.repr(value)}')
    return kind() if value is None else value


def _extra_metadata(annotation: Json) -> Json:
    merged: Json = {}
    for entry in _field(annotation, "extraMetadata", list):
        if not isinstance(entry, dict):
            raise ValueError(f'"extraMetadata" must list objects, got {reprlib.repr(entry)}')
        merged |= _field(entry, "value", dict) if "@type" in entry else entry
    return merged


def _domain(feature: Json, key: str) -> Json:
    stated = _field(feature, key, dict)
    number = _integer if key == "intDomain" else float
    ends = [end for end in ("min", "max") if stated.get(end) is not None]
    domain: Json = {end: number(stated[end]) for end in ends}
    if domain.get("max", -1) >= 0:
        domain = {"min": number(0)} | domain  # Merlin leaves zeros out.
    return domain | ({"name": name} if (name := _field(stated, "name", str)) else {})


def _dtype(feature: Json, bits: Any, domain: Json) -> np.dtype[Any] | None:
    kind = feature.get("type") or 0
    kind = _TYPES[kind] if isinstance(kind, int) and 0 <= kind < len(_TYPES) else kind
    if kind not in _TYPES:
        raise ValueError(f'"type" must be INT, FLOAT or BYTES, got {reprlib.repr(kind)}')
    if kind == "BYTES":
        return np.dtype(object)
    if bits not in _WIDTHS.get(kind, ()):
        return None
    # Merlin writes unsigned integers as INT too; only their range gives them away.
    if kind == "INT" and domain.get("max", 0) >= 2 ** (bits - 1):
        fits = domain["min"] >= 0 and domain["max"] < 2**bits
        return np.dtype(f"uint{bits:.0f}") if fits else None
    return np.dtype(f"{kind.lower()}{bits:.0f}")


def _named_dtype(name: str) -> np.dtype[Any] | None:
    if name and not re.fullmatch(r"[a-z]+\d*(\[\w+\])?", name):
        raise ValueError(f"{name!r} is not the name of a NumPy type")
    return np.dtype(name) if name else None


def _dims(feature: Json, extra: Json) -> list[Any]:
    if dims := _field(extra, "_dims", list):
        return [[*map(_size, axis)] if isinstance(axis, list) else _size(axis) for axis in dims]
    count = _field(feature, "valueCount", dict)
    least, most = (_size(count.get(end)) for end in ("min", "max"))
    if least or most or _field(extra, "is_list", bool):
        return [None, (least or 0, most or None)]
    return [None]


def _size(value: Any) -> int | None:
    return None if value is None else _integer(value)


def _integer(value: Any) -> int:
    """Protobuf's JSON holds an integer as a string, and a Struct holds it as a float."""
    whole = isinstance(value, float) and value.is_integer()
    if not (whole or re.fullmatch(r"\s*-?\d+\s*", str(value))):
        raise ValueError(f"expected a whole number, got {reprlib.repr(value)}")
    return int(value)
