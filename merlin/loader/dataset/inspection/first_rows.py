"""The first rows of a data set, as plain values to print."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from merlin.loader.arrow.fields import Field
from merlin.loader.arrow.nested import conform
from merlin.loader.dataset.contents import Contents
from merlin.loader.sources.source import Source, located

_SHOWN_ROWS, _SHOWN_COLUMNS, _CELL_WIDTH = 20, 12, 32


def readable_fields(rows: Contents) -> dict[str, Field]:
    """The schema's columns, less those that some file lacks."""
    fields = {name: rows.specs[name].final for name in rows.schema.column_names}
    return {name: field for name, field in fields.items() if not field.absence}


def first_rows(source: Source, fields: Mapping[str, Field], most: int) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for group, count in enumerate(source.group_rows):
        if count and len(rows) < most:
            for arrays in read_start(source, fields, group, most - len(rows), most):
                columns = [_values(array, fields[name]) for name, array in arrays.items()]
                rows += [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]
    return rows


def table_lines(rows: Contents) -> list[str]:
    """The first rows and columns, under their names."""
    fields = dict(list(readable_fields(rows).items())[:_SHOWN_COLUMNS])
    if not (shown := first_rows(rows.source, fields, _SHOWN_ROWS)):
        return []
    cells = [[repr(name)[1:-1] for name in fields], *(list(map(_cell, r.values())) for r in shown)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.rjust, line, widths)) for line in cells]
    return lines + ["..."] * (len(shown) < sum(rows.source.group_rows))


def _cell(value: Any) -> str:
    text = f"{value:.7g}" if isinstance(value, float) and value % 1 else repr(value)
    return text if len(text) <= _CELL_WIDTH else f"{text[: _CELL_WIDTH - 3]}..."


def read_start(
    source: Source, fields: Mapping[str, Field], group: int, rows: int, step: int
) -> Iterator[dict[str, pa.Array]]:
    """The first `rows` of a group, at most `step` at a time."""
    names = list(fields)
    with located(source, group):
        for table in source.stream(group, names, min(rows, step)) if names else ():
            for batch in table[:rows].to_batches():
                yield {name: conform(batch[name], fields[name].column_type()) for name in names}
            if (rows := rows - len(table)) <= 0:
                return


def _values(array: pa.Array, field: Field) -> Any:
    """Arrow prints times, since Python would round nanoseconds and refuse distant years."""
    if pa.types.is_temporal(field.arrow_type) or pa.types.is_decimal(field.arrow_type):
        array = conform(array, replace(field, arrow_type=pa.large_string()).column_type())
    return _for_json(array.to_pylist())


def _for_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, int | str | None):
        return value
    return float(value) if math.isfinite(value) else str(value)
