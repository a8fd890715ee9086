"""What a data set holds, as plain values that `inspect` prints."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from merlin.loader.arrow.fields import Field, is_list
from merlin.loader.arrow.sizes import innermost, spread
from merlin.loader.dataset.dataset import Dataset, contents_of
from merlin.loader.dataset.inspection.first_rows import first_rows, read_start, readable_fields
from merlin.loader.schema.encode import tag_names
from merlin.loader.sources.source import Source

SAMPLE_ROWS = 1_000_000
_SAMPLE_BYTES = 2**28
_SAMPLE_GROUPS = 16
_PIECE_BYTES = 2**23
_FIRST_ROWS = 5


def survey(dataset: Dataset) -> dict[str, Any]:
    contents = contents_of(dataset)
    schema, source = dataset.schema, contents.source
    fields = readable_fields(contents)  # The advice names the others.
    row_bytes = contents.reader(schema.select_by_name(list(fields))).row_bytes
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
        "first_rows": first_rows(source, fields, _FIRST_ROWS),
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
        yield from read_start(source, fields, group, quota, max(1, _PIECE_BYTES // row_bytes))
