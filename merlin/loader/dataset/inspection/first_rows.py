"""The first rows of a data set, as plain values to print."""

import html
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from merlin.loader.arrow.fields import Field
from merlin.loader.arrow.nested import conform
from merlin.loader.dataset.contents import Contents
from merlin.loader.schema import Tags
from merlin.loader.sources.source import Source, located

SHOWN_ROWS = 20
_SHOWN_COLUMNS, _NOTEBOOK_COLUMNS, _CELL_WIDTH = 12, 50, 32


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


def table_lines(rows: Contents, most: int = SHOWN_ROWS, *, typed: bool = False) -> list[str]:
    """The first rows and columns, under their names, and their types if `typed`."""
    names, kinds, cells = _shown(rows, most, _SHOWN_COLUMNS)
    if not (names and (cells or typed)):
        return []
    table = [names, *[kinds] * typed, *cells]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.rjust, line, widths)) for line in table]
    lines += ["..."] * (len(cells) < sum(rows.source.group_rows))
    return lines + _other_columns(rows, _SHOWN_COLUMNS) * typed


def table_html(rows: Contents, most: int) -> str:
    """The same for a notebook, which scrolls, and so has room for more columns."""
    names, kinds, cells = _shown(rows, most, _NOTEBOOK_COLUMNS)

    def line(tag: str, texts: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(text)}</{tag}>' for text in texts)}</tr>"

    head, body = line("th", names) + line("td", kinds), "".join(line("td", one) for one in cells)
    size = f"Dataset of {sum(rows.source.group_rows):,} rows and {len(rows.schema):,} columns"
    notes = " ".join([size, *_other_columns(rows, _NOTEBOOK_COLUMNS)])
    table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
    return f"<div><small>{html.escape(notes)}</small>{table}</div>"


def _shown(rows: Contents, most: int, columns: int) -> tuple[list[str], list[str], list[list[str]]]:
    """As text: the names, the types, and each row's cells."""
    fields = dict(list(readable_fields(rows).items())[:columns])
    kinds = [_kind(field, Tags.TARGET in rows.schema[name].tags) for name, field in fields.items()]
    cells = [list(map(_cell, row.values())) for row in first_rows(rows.source, fields, most)]
    return [repr(name)[1:-1] for name in fields], kinds, cells


def _kind(field: Field, is_target: bool) -> str:
    kind = field.arrow_type
    text = str(field.dtype if pa.types.is_floating(kind) else kind).removeprefix("large_")
    for size in reversed(field.shape[1:]):
        text = f"list[{text}]" if size is None else f"{text}[{size}]"
    return f"{text} (target)" if is_target else text


def _other_columns(rows: Contents, shown: int) -> list[str]:
    if not (names := list(readable_fields(rows))[shown:]):
        return []
    listed = ", ".join(map(repr, names[:_NOTEBOOK_COLUMNS]))
    return [f"({len(names):,} not shown: {listed}{', ...' * (len(names) > _NOTEBOOK_COLUMNS)})"]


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
