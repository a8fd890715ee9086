"""Reads a `Source` into batches of the types and shapes that a schema declares."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.encoded import Encoded, Spans, Unmixed
from merlin.loader.columns.rows import concatenate, slice_batch
from merlin.loader.dataset.to_column import decode, empty_column, view
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.parquet.group import Destination
from merlin.loader.limits import memory_limit
from merlin.loader.schema import Schema
from merlin.loader.sources.parquet.dictionaries import DictionaryStore
from merlin.loader.sources.parquet.pages import PageReader
from merlin.loader.sources.source import Source, check_rows, located
from merlin.loader.sources.specs import ColumnSpec


@dataclass
class Shared:
    """What all the readers of one data set have in common."""

    cache: dict[ColumnSpec, dict[int, Column]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, (None if self.cache is None else {},)


class Reader:
    """The columns of `schema`, in groups whose sizes are known up front and may be 0.

    Every batch has exactly the columns, dtypes and dense shapes of `schema`, in its order.
    Its arrays may be read-only and shared: the pipeline copies before it hands anything over.
    Methods are called from several threads at once, and their errors say where they were.
    """

    on_device = False

    def __init__(
        self, source: Source, specs: Sequence[ColumnSpec], schema: Schema, shared: Shared
    ) -> None:
        self._source, self._specs, self._shared = source, specs, shared
        self.schema = Schema(map(ColumnSpec.describe, self._specs, schema))
        self.group_rows = source.group_rows
        self.concurrency, self.is_by_key = source.concurrency, source.sorted_by is not None
        self._varying = [one.name for one in self._specs if one.stored.varies_in_size]
        fixed = (one for one in self._specs if not one.stored.varies_in_size)
        self._fixed_bytes = sum(one.dense_bytes for one in fixed)
        self.dictionaries = DictionaryStore()
        self._pages = PageReader(source, self._specs, self.dictionaries)
        self._has_pools = any(leaf.has_pools for leaf in source.innermost_leaves())

    @cached_property
    def row_bytes(self) -> int:
        """The estimated size of a decoded row. It sizes windows, so it decides the order of rows,
        and must depend on the data alone."""
        return max(1, self._fixed_bytes + math.ceil(self.bytes_of(self._varying)))

    def bytes_of(self, names: Sequence[str]) -> float:
        """The part of `row_bytes` that these lists or strings have."""
        return self._source.row_bytes(names) if names else 0

    @cached_property
    def row_bytes_by_group(self) -> HostArray:
        """What is known without decoding anything, and so never too much."""
        if not self._varying:
            return np.full(len(self.group_rows), float(self._fixed_bytes))
        return self._source.row_bytes_by_group(self._varying) + self._fixed_bytes

    def check_fits(self, rows: float = math.inf, extra_bytes: int = 0) -> None:
        """Refuse groups of which `rows`, each with `extra_bytes`, could not be held at once."""
        held = np.minimum(self.group_rows, math.inf if self.is_cached else rows)
        sizes, limit = held * (self.row_bytes_by_group + extra_bytes), memory_limit()
        if sizes.max(initial=0) > limit:
            raise MemoryError(
                f"Reading {self._source.locate(int(sizes.argmax()))} takes at least "
                f"{sizes.max() / 1e9:,.1f} GB, and this process may use {limit / 1e9:,.1f} GB. "
                "Choose fewer columns, or write smaller row groups with Dataset.to_parquet."
            )

    def overlap(self, name: str) -> float:
        """About how many rows list each event of a history, or 0 if it is read as plain lists."""
        leaves = self._source.innermost_leaves()
        least = 0 if self.is_cached else self._source.overlap(name)
        return least * sum(self.group_rows) / max(1, sum(sum(one.group_rows) for one in leaves))

    @property
    def joins_groups(self) -> bool:
        """Whether small groups are better read together. Slow reads are better side by side."""
        return self._pages.is_useful and not self.concurrency

    @property
    def is_cached(self) -> bool:
        return self._shared.cache is not None

    @property
    def seeks(self) -> bool:
        """Whether to use `read_run` for a part of a group, rather than read all of it."""
        return self._source.seeks and not self.is_cached

    def decoded_rows(self, group: int) -> int:
        """The rows that are decoded to read a group, with those that a filter or split drops."""
        return self._source.stored_rows(group)

    def read(self, group: int) -> Batch:
        rows, cache = self.group_rows[group], self._shared.cache
        if rows == 0:
            return self.empty()
        if cache is None:
            return Batch.unchecked(self._read(group, self._specs), rows)
        kept = {one.name: cache.setdefault(one, {}) for one in self._specs}
        missing = [one for one in self._specs if group not in kept[one.name]]
        for name, column in self._read(group, missing).items():
            kept[name][group] = column
        return Batch.unchecked({name: columns[group] for name, columns in kept.items()}, rows)

    def read_into(
        self, groups: Sequence[int], destination: Destination | None, span: range | None = None
    ) -> Unmixed:
        """`groups` end to end, or the rows `span` of one, with what repeats still encoded.

        What can be decoded straight to `destination` goes there.
        """
        if self.on_device or self.is_cached:
            return Unmixed.of(concatenate([self.read(group) for group in groups]))
        return self._read_pages(groups, self._pages, destination, span)

    def read_run(self, group: int, span: range) -> Batch:
        """Consecutive rows of one group."""
        return self._read_pages([group], self._pages, None, span).expanded()

    def in_epoch(self, epoch: int) -> Self:
        """The reader for a shuffled epoch, in which a sample may draw other rows."""
        if not (epoch and self._source.redraws):
            return self
        reader = self.uncached()  # The cache holds the first draw.
        reader._source = self._source.redrawn(epoch)
        reader._pages = PageReader(reader._source, self._specs, self.dictionaries)
        return reader

    def uncached(self) -> Self:
        """A reader that neither uses nor fills the data set's memory cache."""
        reader = copy.copy(self)
        reader._shared = Shared()
        return reader

    def stream(self, group: int, rows: int) -> Iterator[Batch]:
        """One group from its start, in batches of at most `rows`, without holding all of it."""
        total = self.group_rows[group]
        if total <= rows or self.is_cached or not self._specs:
            yield from self._read_and_slice(group, rows)
            return
        seen = 0
        with located(self._source, group):
            for table in self._source.stream(group, self.schema.column_names, rows):
                if seen + table.num_rows > total:
                    check_rows(seen + table.num_rows, total)
                if table.num_rows:
                    yield Batch.unchecked(self._decode(table, self._specs, seen), table.num_rows)
                seen += table.num_rows
            check_rows(seen, total)

    def stream_encoded(self, group: int, rows: int) -> Iterator[Unmixed]:
        """As `stream`, but strings stay in their dictionaries where that costs no more.

        The batches have the same rows either way, since a fit's last bits depend on that.
        """
        has_text = any(one.dtype == object for one in self._specs)
        is_encoded = has_text and not (self.on_device or self.is_cached)
        if is_encoded and self.group_rows[group] <= rows:
            yield self._read_pages([group], self._pages)
        elif is_encoded and self.seeks and (runs := self._pages.runs(group, rows)):
            yield from (self._read_pages([group], self._pages, None, run) for run in runs)
        else:
            yield from map(Unmixed.of, self.stream(group, rows))

    def empty(self) -> Batch:
        """A batch of no rows, made without reading."""
        return Batch.unchecked({one.name: empty_column(one) for one in self._specs}, 0)

    def _read_and_slice(self, group: int, rows: int) -> Iterator[Batch]:
        whole = self.read(group)
        for start in range(0, whole.num_rows, rows):
            yield slice_batch(whole, start, min(start + rows, whole.num_rows))

    def _read(self, group: int, specs: Sequence[ColumnSpec]) -> dict[str, Column]:
        if not specs:
            return {}
        wants_all = len(specs) == len(self._specs)
        pages = self._pages if wants_all else PageReader(self._source, specs, self.dictionaries)
        columns = self._read_pages([group], pages).expanded()
        return {one.name: columns[one.name] for one in specs}

    def _read_pages(
        self,
        groups: Sequence[int],
        pages: PageReader,
        destination: Destination | None = None,
        span: range | None = None,
    ) -> Unmixed:
        """What our own decoder leaves is read as Arrow, which also finds the words for a fault."""
        decoded, valid, left, constants = pages.read(groups, destination, span)
        columns: dict[str, Column | Encoded] = {**decoded}
        if destination is not None and self._has_pools and len(groups) == 1:
            columns |= self._read_spans(groups[0], left, span)
            left = [one for one in left if one.name not in columns]
        if left:
            rest = [self._read_arrow(one, left, constants.get(one, {}), span) for one in groups]
            columns |= concatenate(rest).by_name
        rows = len(span) if span else sum(self.group_rows[group] for group in groups)
        return Unmixed(columns, valid, rows)

    def _read_spans(
        self, group: int, specs: Sequence[ColumnSpec], span: range | None
    ) -> dict[str, Spans]:
        """For a window, which can cut a batch's lists straight from the events."""
        if not (ragged := {one.name: one for one in specs if one.shape[1:2] == (None,)}):
            return {}
        with located(self._source, group):
            found = self._source.resolve(group).innermost()
            found = found.take(np.arange(span.start, span.stop)) if span else found
            columns = {}
            for name, (items, bounds) in found.pooled(list(ragged)).items():
                whole = pa.table({name: pa.LargeListArray.from_arrays([0, len(items)], items)})
                if length := ragged[name].length:  # It limits each row, and not the whole pool.
                    bounds = np.maximum(bounds, bounds[:, 1:] - length)
                pool = self._decode(whole, [replace(ragged[name], length=None)])[name]
                columns[name] = Spans.of(pool, bounds)
            return columns

    def _read_arrow(
        self,
        group: int,
        specs: Sequence[ColumnSpec],
        constants: Mapping[str, Any],
        span: range | None,
    ) -> Batch:
        names, rows = [one.name for one in specs], len(span) if span else self.group_rows[group]
        with located(self._source, group):
            # For the constants alone, the source would work out its filters again.
            arrays = {name: _repeated(constants[name], rows) for name in constants.keys() & names}
            if stored := [name for name in names if name not in arrays]:
                if span:
                    table = self._source.take(group, stored, np.arange(span.start, span.stop))
                else:
                    table = self._source.read(group, stored)
                check_rows(table.num_rows, rows)
            if arrays:
                table = pa.table(
                    [arrays[one] if one in arrays else table[one] for one in names], names
                )
            return Batch.unchecked(self._decode(table, specs, span.start if span else 0), rows)

    def _decode(
        self, table: pa.Table, specs: Sequence[ColumnSpec], first_row: int = 0
    ) -> dict[str, Column]:
        columns = {}
        for spec, array in zip(specs, table.itercolumns(), strict=True):
            if (column := view(spec, array)) is not None:
                columns[spec.name] = column
                continue
            try:
                columns[spec.name] = decode(spec, array)
            except Exception as error:
                counting = f", counting rows from row {first_row}" if first_row else ""
                error.add_note(f"In column {spec.name!r}{counting}.")
                raise
        return columns


def _repeated(value: pa.Scalar | pa.Array, rows: int) -> pa.Array:
    return pa.repeat(value, rows) if isinstance(value, pa.Scalar) else value
