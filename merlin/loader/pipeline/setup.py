"""Settles what a loader reads, and in how large windows."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from merlin.loader.columns import Batch
from merlin.loader.columns.batch import Randomness
from merlin.loader.columns.parts import concatenate
from merlin.loader.graph.program import Program
from merlin.loader.io import Dataset
from merlin.loader.io.source import Reader
from merlin.loader.plan.deal import Deal
from merlin.loader.schema import Schema

_SAMPLE_ROWS = (61, 3)
"""Unlike each other and any likely width, so that an axis that depends on the rows shows it."""
_MAX_WINDOW_ROWS = 1 << 30
"""With groups under the same limit, places in a window fit in 32 bits."""
_INDEX_BYTES = 4
_LARGE_GROUP_ROWS = 1 << 16


def bind(dataset: Dataset, schema: Schema, transforms: Any) -> tuple[Program, Reader]:
    """The graph, bound to `schema`, and a reader of only the columns that it needs."""
    if any(column.dtype is None for column in schema):
        schema = dataset._reader(schema).schema
    samples, blanks = partial(_samples, dataset, schema), partial(_blanks, dataset, schema)
    program = Program.bind(transforms, schema, samples, blanks)
    return program, dataset._reader(program.input_schema)


def window_rows(reader: Reader, buffer_bytes: int) -> int:
    return max(1, min(buffer_bytes // (reader.row_bytes + _INDEX_BYTES), _MAX_WINDOW_ROWS))


def check_groups(reader: Reader, buffer_bytes: int, parts_per_chunk: int) -> None:
    """A shuffle holds whole groups, so say when they are too large for that."""
    largest = max(reader.group_rows, default=0)
    remedy = "Rewrite the data in smaller row groups with `merlin-loader convert SRC DST`."
    together = sum(sorted(reader.group_rows, reverse=True)[: 2 * parts_per_chunk])
    if together > 2 * _MAX_WINDOW_ROWS or largest > _MAX_WINDOW_ROWS:
        raise ValueError(f"{together:,} rows are too many to shuffle in one window. {remedy}")
    if largest > _LARGE_GROUP_ROWS and largest * reader.row_bytes > buffer_bytes:
        warnings.warn(
            f"A row group has {largest:,} rows (about {largest * reader.row_bytes / 1e6:,.0f} MB), "
            "more than buffer_size. Shuffling holds it whole and cannot mix it with others. "
            + remedy,
            stacklevel=4,
        )


def check_deal(deal: Deal) -> None:
    if deal.has_empty_batch:
        raise ValueError(
            f"{deal.rows} rows on {deal.world_size} ranks in batches of {deal.batch_size} would "
            "leave a rank with an empty batch. Pass pad_last=True or drop_last=True."
        )
    if deal.rows and not deal.steps:
        warnings.warn(
            f"drop_last drops all {deal.rows} rows, which do not fill a batch of {deal.batch_size} "
            "on every rank. Use a smaller batch_size, or pad_last=True.",
            stacklevel=3,
        )


def _blanks(dataset: Dataset, schema: Schema, names: list[str]) -> list[Batch]:
    return [dataset._reader(schema.select_by_name(names)).empty()]


def _samples(dataset: Dataset, schema: Schema, names: list[str]) -> list[Batch]:
    """Two batches from the first rows, which are repeated if there are too few."""
    reader = dataset._reader(schema.select_by_name(names))
    wanted, parts = sum(_SAMPLE_ROWS), [reader.empty()]
    for group, rows in enumerate(reader.group_rows):
        if rows:
            parts.append(next(filter(lambda part: part.num_rows, reader.stream(group, wanted))))
            if len(parts) > 4 or sum(part.num_rows for part in parts) >= wanted:
                break
    head = concatenate(parts)
    order = np.arange(wanted) % head.num_rows if head.num_rows else np.arange(0)
    return [
        Batch._of({name: head[name]._take(rows) for name in head}, len(rows), Randomness((0,)))
        for rows in np.split(order, _SAMPLE_ROWS[:1])
    ]
