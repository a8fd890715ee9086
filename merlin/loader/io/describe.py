"""Works out a data set's schema from the data and from what the user says about it."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.errors import IgnoredDataWarning, PandasIndexWarning
from merlin.loader.io.decoder import Decoder
from merlin.loader.io.reader import complete_field, known_field
from merlin.loader.io.source import Source, located
from merlin.loader.io.types.cast import declared_kind
from merlin.loader.io.types.fields import Field, pandas_notes
from merlin.loader.io.types.sizes import spread
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.column_schema import value_dtype
from merlin.loader.schema.schema import Names, each_name, find_schema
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


def with_declared_kinds(fields: Mapping[str, Field], dtypes: DTypes) -> dict[str, Field]:
    """Keeps in the fields what a schema cannot say: units of time, and that bytes are text."""
    result = dict(fields)
    for name, dtype in dtypes.items():
        field = known_field(fields, name)
        if dtype.kind in "mM":
            result[name] = replace(
                field, arrow_type=declared_kind(name, field, dtype), conflict=None
            )
        elif dtype.kind == "O" and field.arrow_type == pa.large_binary():
            result[name] = replace(field, arrow_type=pa.large_string())
    return result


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


def describe(
    fields: Mapping[str, Field],
    names: Iterable[str],
    declared: Schema,
    targets: list[str] | None,
    dtypes: DTypes,
) -> Schema:
    """The complete schema of `names` and `targets`, which replace any that were declared."""
    columns = []
    for name in each_name([*names, *(targets or [])]):
        field = known_field(fields, name)
        column = declared[name] if name in declared else ColumnSchema(name)
        if name in dtypes:
            column = column.with_dtype(field.dtype if dtypes[name].kind in "mM" else dtypes[name])
        if targets is not None:
            tags = column.tags | {Tags.TARGET} if name in targets else column.tags - {Tags.TARGET}
            column = replace(column, tags=tags)
        columns.append(Decoder.of(column, field).describe(column))
    return Schema(columns)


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
    decoder = Decoder.of(replace(column, dtype=None), field)
    filled = [group for group, rows in enumerate(source.group_rows) if rows]
    for position in spread(len(filled), 3):
        with located(source, filled[position]):
            sample = next(source.stream(filled[position], [column.name], 65_536))
        try:
            decoder(sample.column(0))
        except ValueError:
            return False
    return True


def comparable_kinds(
    fields: Mapping[str, Field], names: Iterable[str], dtypes: DTypes
) -> dict[str, pa.DataType]:
    """The types in which filters see these columns."""
    kinds = {}
    for name in names:
        field = complete_field(fields, name)
        if len(field.shape) > 1:
            raise TypeError(f"filters compare single values, but column {name!r} holds lists.")
        kind = Decoder.of(ColumnSchema(name, dtype=dtypes.get(name)), field).arrow_type
        kinds[name] = pa.from_numpy_dtype(field.dtype) if pa.types.is_decimal(kind) else kind
    return kinds
