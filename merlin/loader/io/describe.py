"""Works out a data set's schema from the data and from what the user says about it."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.errors import IgnoredDataWarning, PandasIndexWarning
from merlin.loader.io.decoder import decode
from merlin.loader.io.source import Source, located
from merlin.loader.io.specs import ColumnSpec, complete_field, known_field
from merlin.loader.io.text import CellRules
from merlin.loader.io.types.cast import declared_kind
from merlin.loader.io.types.fields import Field, pandas_notes
from merlin.loader.io.types.sizes import spread
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.column_schema import value_dtype
from merlin.loader.schema.schema import (
    Names,
    UnknownColumnError,
    each_name,
    find_schema,
    target_names,
)
from merlin.loader.storage.listing import Listing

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


def default_names(source: Source) -> list[str]:
    """The columns of the first file that has rows."""
    if later := source.later_names:
        warnings.warn(
            f"The columns {later[:10]} are left out, because not every file has them. For "
            f"{later[0]!r}, {source.fields[later[0]].absence}. Choose columns with columns=.",
            IgnoredDataWarning,
            stacklevel=4,
        )
    files = source.files()
    indexes = pandas_notes(files[0].stored_schema).get("index_columns", ()) if files else ()
    ranges = [index.get("name") for index in indexes if isinstance(index, dict)]
    for name in (name for name in ranges if name and name not in source.fields):
        warnings.warn(
            f"pandas stored the index {name!r} as a range and not as a column, so it is left out. "
            "To keep it, write the frame with to_parquet(index=True) or after reset_index().",
            PandasIndexWarning,
            stacklevel=4,
        )
    return [name for name in source.fields if name not in later]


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


def describe(
    fields: Mapping[str, Field], names: Iterable[str], declared: Schema, *_: object
) -> Schema:
    return complete_schema(opened_specs(fields, {}, None, lambda _: None), names, declared)


def first_schema(
    source: Source,
    listing: Listing | None,
    specs: Mapping[str, ColumnSpec],
    declared: Schema | None,
    columns: list[str] | None,
    targets: list[str] | None,
) -> tuple[Schema, frozenset[str] | None]:
    """The schema that a data set starts with, and its columns if a schema file chose them."""
    by_file = None
    if declared is None and listing is not None and listing.files:
        declared = schema_beside(listing, source, selects=columns is None)
        if declared is not None and columns is None:
            by_file = frozenset(declared.column_names)
    labels = None if targets is None else expand(source.fields, targets)
    if columns is not None:
        names = expand(source.fields, columns)
    elif declared is None:
        names = default_names(source)
    else:  # A target that gives way to others is still an answer, and no feature.
        displaced = set() if labels is None else {*target_names(declared)} - {*labels}
        names = [name for name in declared.column_names if name not in displaced]
    typed = {name for name, spec in specs.items() if spec.is_declared}  # `dtypes=` comes first.
    declared = Schema(one.with_dtype(None) if one.name in typed else one for one in declared or ())
    return complete_schema(specs, names, declared, labels), by_file


def schema_beside(listing: Listing, source: Source, selects: bool) -> Schema | None:
    """What to take from a schema file that lies beside the data, and may be out of date.

    The data keeps its own types, and a dense shape must agree with a sample of the rows.
    """
    try:
        found = find_schema(listing.files[0].filesystem, listing.root or "/") or Schema()
    except (ImportError, ValueError, PermissionError) as error:
        warnings.warn(f"{error} The data is read without it.", IgnoredDataWarning, stacklevel=4)
        return None
    columns = [
        replace(column, dtype=None, shape=column.shape if _fits(column, source) else (None,))
        for column in found
        if column.name in source.fields
    ]
    lacking = [column.name for column in found if column.name not in source.fields]
    omitted = [name for name in source.fields if name not in found]
    if columns and lacking and omitted and selects:
        warnings.warn(
            f"The schema file in {listing.root} may be for other data: it names {lacking[:5]}, "
            f"which the data lacks, and leaves out {omitted[:5]}, which are therefore not read. "
            "Choose the columns with columns=, or correct or remove that file.",
            IgnoredDataWarning,
            stacklevel=4,
        )
    return Schema(columns) if columns else None


def _fits(column: ColumnSchema, source: Source) -> bool:
    field = source.fields[column.name]
    if len(column.shape) != len(field.shape) or not field.is_readable:
        return False
    if column.shape.count(None) >= field.shape.count(None):
        return False
    spec = ColumnSpec.of(replace(column, dtype=None), field)
    filled = [group for group, rows in enumerate(source.group_rows) if rows]
    for position in spread(len(filled), 3):
        with located(source, filled[position]):
            sample = next(source.stream(filled[position], [column.name], 65_536))
        try:
            decode(spec, sample.column(0))
        except ValueError:
            return False
    return True


def comparable_kinds(fields: Mapping[str, Field], names: Iterable[str]) -> dict[str, pa.DataType]:
    """The types in which filters see these columns."""
    kinds = {}
    for name in names:
        field = complete_field(fields, name)
        if len(field.shape) > 1:
            raise TypeError(f"filters compare single values, but column {name!r} holds lists.")
        kind = ColumnSpec.of(ColumnSchema(name), field).kind
        kinds[name] = pa.from_numpy_dtype(field.dtype) if pa.types.is_decimal(kind) else kind
    return kinds
