"""One set of columns for files whose schemas differ."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import Field, is_text, numpy_dtype
from merlin.loader.schema.shapes import held_shape

_UNITS = ["s", "ms", "us", "ns"]


def merge_fields(parts: Iterable[tuple[str, Mapping[str, Field]]]) -> dict[str, Field]:
    """Match by name the columns of several (label, fields), and widen their types."""
    distinct: dict[int, tuple[str, Mapping[str, Field]]] = {}
    for label, fields in parts:  # Files with one schema share one mapping.
        distinct.setdefault(id(fields), (label, fields))
    merged: dict[str, Field] = {}
    origins: dict[str, str] = {}
    for label, fields in distinct.values():
        for name, field in fields.items():
            earlier = merged.get(name)
            merged[name] = _merge(earlier, origins[name], field, label) if earlier else field
            if not earlier or (merged[name].arrow_type != earlier.arrow_type):
                origins[name] = label
    for label, fields in distinct.values():
        for name in merged.keys() - fields.keys():
            absence = merged[name].absence or f"it is in {origins[name]} but not in {label}"
            merged[name] = replace(merged[name], absence=absence)
    return merged


def _merge(first: Field, first_label: str, second: Field, second_label: str) -> Field:
    if first.problem or (first.arrow_type == second.arrow_type and first.shape == second.shape):
        return replace(first, problem=first.problem or second.problem)
    if second.problem:
        return second
    for blank, other in (second, first), (first, second):
        if pa.types.is_null(blank.arrow_type) and len(blank.shape) < len(other.shape):
            return other
    difference = f"it is {_words(first)} in {first_label} but {_words(second)} in {second_label}"
    if len(first.shape) != len(second.shape):
        return replace(first, problem=difference)
    sizes = zip(first.shape, second.shape, strict=True)
    shape = held_shape(tuple(one if one == other else None for one, other in sizes))
    kind = _wider(first.arrow_type, second.arrow_type)
    if kind is None:
        return replace(first, shape=shape, conflict=first.conflict or difference)
    return replace(first, shape=shape, arrow_type=kind)


def _wider(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """A type that holds every value of both, if there is one."""
    kinds = (first, second)
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if any(map(pa.types.is_temporal, kinds)):
        return _finer(first, second)
    if any(map(is_text, kinds)) or any(map(pa.types.is_boolean, kinds)):
        return None
    if all(map(pa.types.is_decimal, kinds)):
        return max(kinds, key=lambda kind: (kind.scale, kind.precision))
    dtypes = [numpy_dtype(kind) for kind in kinds]
    common = np.promote_types(*dtypes)
    if common.kind == "f" and any(one.kind in "iu" and one.itemsize == 8 for one in dtypes):
        return None
    return pa.from_numpy_dtype(common)


def _finer(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    for same in pa.types.is_timestamp, pa.types.is_duration, pa.types.is_time:
        if same(first) and same(second):
            if bool(getattr(first, "tz", None)) != bool(getattr(second, "tz", None)):
                return None  # Instants and wall-clock times do not compare.
            return max(first, second, key=lambda kind: _UNITS.index(kind.unit))
    return pa.date64() if pa.types.is_date(first) and pa.types.is_date(second) else None


def _words(field: Field) -> str:
    return "a list of " * (len(field.shape) - 1) + str(field.arrow_type).removeprefix("large_")
