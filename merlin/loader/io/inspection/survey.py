"""What a data set holds, as plain values that `inspect` prints."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from merlin.loader.io.dataset import Dataset, contents_of
from merlin.loader.io.source import Source, located
from merlin.loader.io.types.fields import Field, is_list
from merlin.loader.io.types.nested import conform
from merlin.loader.io.types.sizes import innermost, spread
from merlin.loader.schema.encode import tag_names

SAMPLE_ROWS = 1_000_000
_SAMPLE_BYTES = 2**28
_SAMPLE_GROUPS = 16
_PIECE_BYTES = 2**23
_FIRST_ROWS = 5


def survey(dataset: Dataset) -> dict[str, Any]:
    contents = contents_of(dataset)
    schema, source = dataset.schema, contents.source
    # A column that some file lacks cannot be read. The advice says so.
    readable = [name for name in schema.column_names if not source.fields[name].absence]
    fields = {name: contents.specs[name].final for name in readable}
    row_bytes = contents.reader(schema.select_by_name(readable)).row_bytes
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    sampled = 0
    for arrays in _sample(source, fields, row_bytes):
        sampled += len(next(iter(arrays.values())))
        for name, array in arrays.items():
            tallies[name].add(array)
    types = {name: field.arrow_type for name, field in {**source.fields, **fields}.items()}
    return {
        "rows": dataset.num_rows,
        "files": len(source.files()),
        "row_groups": len(source.group_rows),
        "largest_row_group": max(source.group_rows, default=0),
        "row_bytes": row_bytes,
        "sampled_rows": sampled,
        "columns": [
            {
                "name": column.name,
                "type": str(types[column.name]).removeprefix("large_"),
                "dtype": str(column.dtype),
                "shape": list(column.shape),
                "tags": tag_names(column.tags),
                "nulls": tallies[column.name].nulls if column.name in fields else None,
                "list_lengths": tallies[column.name].lengths(),
            }
            for column in schema
        ],
        "first_rows": _first_rows(source, fields),
    }


@dataclass
class _Tally:
    nulls: int = 0
    lists: int = 0
    items: int = 0
    shortest: float = math.inf
    longest: int = 0

    def add(self, array: pa.Array) -> None:
        self.nulls += array.null_count
        if is_list(array.type) and len(array):
            self.nulls += innermost(array).null_count
            lengths = array.value_lengths().fill_null(0).to_numpy()
            self.lists, self.items = self.lists + len(lengths), self.items + int(lengths.sum())
            self.shortest = min(self.shortest, int(lengths.min()))
            self.longest = max(self.longest, int(lengths.max()))

    def lengths(self) -> dict[str, float] | None:
        if not self.lists:
            return None
        return {"min": self.shortest, "mean": self.items / self.lists, "max": self.longest}


def _sample(
    source: Source, fields: Mapping[str, Field], row_bytes: int
) -> Iterator[dict[str, pa.Array]]:
    """Every row of a small data set. Of a large one, the first rows of groups all through it."""
    sizes = source.group_rows
    groups = [group for group, rows in enumerate(sizes) if rows]
    quota = max(1, min(SAMPLE_ROWS, _SAMPLE_BYTES // row_bytes))
    if sum(sizes) > quota:
        enough = max(_SAMPLE_GROUPS, quota * len(groups) // sum(sizes))
        groups = [groups[position] for position in spread(len(groups), min(enough, quota))]
        quota //= len(groups)
    for group in groups:
        yield from _read(source, fields, group, quota, max(1, _PIECE_BYTES // row_bytes))


def _read(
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


def _first_rows(source: Source, fields: Mapping[str, Field]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for group, count in enumerate(source.group_rows):
        if count and len(rows) < _FIRST_ROWS:
            for arrays in _read(source, fields, group, _FIRST_ROWS - len(rows), _FIRST_ROWS):
                columns = [_values(array, fields[name]) for name, array in arrays.items()]
                rows += [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]
    return rows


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
