"""A loader's settled arguments: what it reads, in how large windows, and how far ahead."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from merlin.loader.errors import PerformanceWarning
from merlin.loader.graph.narrowing import Lineage
from merlin.loader.graph.program import Program
from merlin.loader.graph.samples import samplers, typed_schema
from merlin.loader.io.dataset import Dataset, contents_of
from merlin.loader.io.reader import Reader
from merlin.loader.pipeline.batch_format import BatchFormat, Bundle
from merlin.loader.plan import Deal, Plan
from merlin.loader.schema import Schema
from merlin.loader.workflow.loading import FittedTransforms

_BUNDLE_BYTES = 16 << 20
_BUNDLE_STEPS = 128
_APART_STEPS, _APART_ROWS = 32, 1 << 14
"""For a graph with a user's operator, whose extras may be of any size."""
_ASSUMED_LIST_LENGTH = 16
_MAX_WINDOW_ROWS = 1 << 30
"""With groups under the same limit, places in a window fit in 32 bits."""
_INDEX_BYTES = 4
_LARGE_GROUP_ROWS, _LARGE_GROUP_BYTES = 1 << 16, 1 << 25
LEAST_STREAMED_ROWS = 1024


@dataclass(frozen=True)
class LoaderConfig:
    """What a pass needs. It does not refer to the loader, so that no cycle keeps threads alive."""

    reader: Reader
    program: Program
    plan: Plan
    format: BatchFormat
    transfer: Callable[[Bundle], Bundle]  # Called on a worker thread, before the format.
    batch_size: int
    world_size: int
    rank: int
    check_ranks: Callable[[], None]  # Called before each pass.
    pad_last: bool
    add_mask: bool
    buffer_bytes: int
    num_threads: int
    progress: bool

    @cached_property
    def steps_per_bundle(self) -> int:
        """Batches that one task prepares together, to spread the cost of Python and the GIL."""
        most = _BUNDLE_STEPS
        if not self.program.rowwise:
            most = 1 if self.program.defers else min(_APART_STEPS, _APART_ROWS // self.batch_size)
        bundle_bytes = min(_BUNDLE_BYTES, self._bytes_ahead // (self.num_threads + 1))
        return max(1, min(most, bundle_bytes // self._batch_bytes))

    @cached_property
    def bundles_ahead(self) -> int:
        affordable = self._bytes_ahead // (self.steps_per_bundle * self._batch_bytes)
        return max(2, min(2 * self.num_threads + 2, affordable))

    @property
    def _bytes_ahead(self) -> int:
        return self.buffer_bytes // 4

    @property
    def _heaviest_row(self) -> int:
        return 0 if self.plan.shuffle else _heaviest_row(self.reader)

    @cached_property
    def _batch_bytes(self) -> int:
        """A rough size, which decides how far ahead work runs but never the order of rows."""
        output = sum(
            math.prod(_ASSUMED_LIST_LENGTH if size is None else size for size in column.shape[1:])
            * (8 if column.dtype is None else column.dtype.itemsize)
            for column in self.program.output_schema
        )
        return self.batch_size * max(output, self.reader.row_bytes, self._heaviest_row, 1)


def bind(dataset: Dataset, schema: Schema, transforms: Any) -> tuple[Program, Reader]:
    """The graph, bound to `schema`, and a reader of only the columns that it needs."""
    if isinstance(transforms, FittedTransforms):
        program, dataset = transforms.bind(dataset, schema)
    else:
        schema = typed_schema(dataset, schema)
        program = Program.bind(transforms, schema, *samplers(dataset, schema))
    reader = contents_of(dataset).reader(program.input_schema)
    reader.handled_nulls = Lineage(program).handled_nulls()
    return program, reader


def window_rows(reader: Reader, buffer_bytes: int, shuffle: bool) -> int:
    """A shuffled window draws from all over the data. One in order may hold only heavy rows."""
    reader.check_fits(LEAST_STREAMED_ROWS)
    size = reader.row_bytes if shuffle else max(reader.row_bytes, _heaviest_row(reader))
    return max(1, min(buffer_bytes // (size + _INDEX_BYTES), _MAX_WINDOW_ROWS))


def _heaviest_row(reader: Reader) -> int:
    """The mean in the heaviest group. One of a few rows is no danger, however long they are."""
    shares = np.minimum(reader.group_rows, LEAST_STREAMED_ROWS) / LEAST_STREAMED_ROWS
    return int((reader.row_bytes_by_group * shares).max(initial=0))


def check_groups(reader: Reader, buffer_bytes: int, parts_per_chunk: int) -> None:
    """A shuffle holds whole groups, so say when they are too large for that."""
    largest = max(reader.group_rows, default=0)
    remedy = "Rewrite the data in smaller row groups with `merlin-loader convert SRC DST`."
    together = sum(sorted(reader.group_rows, reverse=True)[: 2 * parts_per_chunk])
    if together > 2 * _MAX_WINDOW_ROWS or largest > _MAX_WINDOW_ROWS:
        raise ValueError(f"{together:,} rows are too many to shuffle in one window. {remedy}")
    reader.check_fits(extra_bytes=2 * _INDEX_BYTES)  # A row's place in its group and its window.
    sizes = np.maximum(reader.row_bytes_by_group, reader.row_bytes) * reader.group_rows
    size, rows = max(zip(sizes, reader.group_rows, strict=True), default=(0, 0))
    if size > buffer_bytes and (rows > _LARGE_GROUP_ROWS or size > _LARGE_GROUP_BYTES):
        warnings.warn(
            f"A row group has {rows:,} rows (about {size / 1e6:,.0f} MB), "
            "more than buffer_size. Shuffling holds it whole and cannot mix it with others. "
            + remedy,
            PerformanceWarning,
            stacklevel=4,
        )


def check_deal(deal: Deal) -> None:
    if deal.has_empty_batch:
        raise ValueError(
            f"{deal.rows} rows on {deal.world_size} ranks in batches of {deal.batch_size} would "
            "leave a rank with an empty batch. Pass pad_last=True or drop_last=True."
        )
    if deal.rows and not deal.steps:
        raise ValueError(
            f"drop_last would drop all {deal.rows} rows, which do not fill a batch of "
            f"{deal.batch_size} on every rank. Use a smaller batch_size, or pad_last=True instead."
        )
