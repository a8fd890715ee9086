"""Works out a data set's schema from the data and from what the user says about it."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.cast import declared_kind
from merlin.loader.arrow.fields import Field
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.column_schema import value_dtype
from merlin.loader.schema.schema import (
    Names,
    UnknownColumnError,
    each_name,
    target_names,
)
from merlin.loader.sources.source import Source
from merlin.loader.sources.specs import ColumnSpec, known_field
from merlin.loader.sources.text import CellRules

DTypes = Mapping[str, np.dtype[Any]]


def expand(fields: Mapping[str, Field], names: Names) -> list[str]:
    """The columns that `names` stand for: the name of a struct or a map means all its members."""
    found = []
    for name in each_name(names):
        members = [] if name in fields else [one for one in fields if one.startswith(f"{name}.")]
        if not members:
            known_field(fields, name)
        found += members or [name]
    return each_name(found)


def parse_dtypes(dtypes: Mapping[str, Any] | None) -> DTypes:
    if not isinstance(dtypes, Mapping | None):
        raise TypeError(f"dtypes is a dict such as {{'price': 'float32'}}, got {dtypes!r}.")
    parsed = {}
    for name, given in (dtypes or {}).items():
        with contextlib.suppress(TypeError):
            if given is not bytes:
                parsed[name] = value_dtype(given)
        if name not in parsed and not is_hex(given):
            raise TypeError(f"dtypes[{name!r}] must be a NumPy type or str, got {given!r}.")
    return parsed


def is_hex(dtype: object) -> bool:
    """Whether this is Merlin's name for integers that a text file writes in hexadecimal."""
    return isinstance(dtype, str) and dtype == "hex"


def opened_specs(
    fields: Mapping[str, Field],
    dtypes: DTypes,
    fill_null: Any,
    cells: Callable[[str], CellRules | None],
) -> dict[str, ColumnSpec]:
    """Every column of a source, as `dtypes` and `fill_null` say to read it."""
    if isinstance(fill_null, Mapping):
        for name in fill_null:
            known_field(fields, name)
    elif not isinstance(fill_null, int | float | str | bytes | np.generic | None):
        raise TypeError(f"fill_null is a number, a string or a dict of them, got {fill_null!r}.")
    specs = {
        name: ColumnSpec.as_stored(name, field, fill_null, cells(name))
        for name, field in fields.items()
    }
    for name, dtype in dtypes.items():
        field = known_field(fields, name)
        # The field keeps what a schema cannot say: a unit of time, or that bytes are text and
        # decimals are floats.
        if dtype.kind in "mM":
            field = replace(field, arrow_type=declared_kind(name, field, dtype), conflict=None)
            dtype = field.dtype
        elif dtype.kind == "O" and field.arrow_type == pa.large_binary():
            field = replace(field, arrow_type=pa.large_string())
        elif dtype == np.float64 and pa.types.is_decimal(field.arrow_type):
            field = replace(field, arrow_type=pa.float64())
        kind = declared_kind(name, field, dtype)
        specs[name] = replace(specs[name], stored=field, kind=kind, is_declared=True)
    return specs


def complete_schema(
    specs: Mapping[str, ColumnSpec],
    names: Iterable[str],
    declared: Schema,
    targets: list[str] | None = None,
) -> Schema:
    """The complete schema of `names` and `targets`, which replace any that were declared."""
    columns = []
    for name in each_name([*names, *(targets or [])]):
        if name not in specs:
            raise UnknownColumnError(name, specs)
        column = declared[name] if name in declared else ColumnSchema(name)
        if targets is not None:
            tags = column.tags | {Tags.TARGET} if name in targets else column.tags - {Tags.TARGET}
            column = replace(column, tags=tags)
        columns.append(specs[name].declared(column).describe(column))
    return Schema(columns)


def first_schema(
    source: Source,
    specs: Mapping[str, ColumnSpec],
    declared: Schema | None,
    columns: list[str] | None,
    targets: list[str] | None,
) -> Schema:
    """The schema that a data set starts with."""
    labels = None if targets is None else expand(source.fields, targets)
    if columns is not None:
        names = expand(source.fields, columns)
    else:
        names = list(source.fields) if declared is None else declared.column_names
        if declared and labels is not None:  # A target that gives way to others is no feature.
            displaced = {*target_names(declared)} - {*labels}
            names = [name for name in names if name not in displaced]
        _refuse_later_columns(source, names)
    typed = {name for name, spec in specs.items() if spec.is_declared}  # `dtypes=` comes first.
    declared = Schema(one.with_dtype(None) if one.name in typed else one for one in declared or ())
    return complete_schema(specs, names, declared, labels)


def _refuse_later_columns(source: Source, names: list[str]) -> None:
    if later := [name for name in source.later_names if name in names]:
        raise ValueError(
            f"Not every file has the columns {later[:10]}. For {later[0]!r}, "
            f"{source.fields[later[0]].absence}. Choose the other columns with columns=, or if "
            "the files are different tables, open each as its own Dataset."
        )
