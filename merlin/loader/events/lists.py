"""Lists that are cut from sorted events when they are read.

All that is stored for a row is its *span*: the events `first:stop` that it may list. It lists the
last `length` of them, so nothing in the cache depends on `length`.
"""

import json
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import Field
from merlin.loader.arrow.nested import whole_array
from merlin.loader.arrow.sizes import OFFSET_BYTES
from merlin.loader.events.cached_files import open_groups, write_groups
from merlin.loader.events.cached_rows import bits_of, is_bare_numbers, of_bits
from merlin.loader.kernels.gather import expand_spans, gather_spans, pool_spans
from merlin.loader.kernels.memory import HostArray, address
from merlin.loader.sources.source import FileSource, Pooled, Source
from merlin.loader.sources.views.typed import Computed

# Saved loader states and splits depend on where groups are cut, so this never changes.
_GROUP_BYTES = 2**25
_SCHEMA = pa.schema(pa.field(name, pa.int64(), nullable=False) for name in ("first", "stop"))
_BLOCKS = "blocks.json"

Block = tuple[int, HostArray, HostArray]
"""The spans that go with one group of the sorted rows: its number, the firsts and the stops.
Both rise, from row to row and from block to block."""


def write_spans(blocks: Iterable[Block], folder: Path) -> None:
    summary = []

    def tables() -> Iterator[pa.Table]:
        for group, firsts, stops in blocks:
            if len(stops):
                summary.append([group, int((stops - firsts).sum())])
                yield pa.table([firsts, stops], schema=_SCHEMA)

    write_groups(folder / "spans.parquet", _SCHEMA, tables())
    (folder / _BLOCKS).write_text(json.dumps(summary))


class Lists(Computed):
    """Rows with the fields `others`, and with `lists`: each new name and its column of `events`.

    A block of spans is one group, or several if its lists would make it too large to shuffle well.
    """

    takes_rows = seeks = has_pools = True

    def __init__(
        self,
        others: Mapping[str, Field],
        lists: Mapping[str, str],
        events: Source,
        folder: Path,
        length: int,
    ) -> None:
        listed = {name: events.fields[column] for name, column in lists.items()}
        fields = {name: Field(one.arrow_type, (None, *one.shape)) for name, one in listed.items()}
        super().__init__({**others, **fields})
        self._lists, self._events, self._length = lists, events, min(length, 2**62)
        self._folder, self._spans = folder, open_groups(folder)
        self._event_starts = np.cumsum([0, *events.group_rows])
        self._pieces: list[tuple[int, int, int, int]] = []  # Block, its group, start and stop.
        item_bytes, total = self._item_bytes(list(lists)), 0
        for block, (group, spanned) in enumerate(json.loads((folder / _BLOCKS).read_text())):
            rows = self._spans.group_rows[block]
            total += (items := min(spanned, rows * length))  # At most.
            count = min(rows, max(1, math.ceil(items * item_bytes / _GROUP_BYTES)))
            cuts = [rows * piece // count for piece in range(count + 1)]
            self._pieces += [(block, group, start, stop) for start, stop in pairwise(cuts)]
        self.group_rows = [stop - start for _, _, start, stop in self._pieces]
        self._overlap = total / max(1, self._event_starts[-1])
        self._items_per_row = total / max(1, sum(self.group_rows))

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        return self.take(group, names, np.arange(self.group_rows[group]))

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        return next(self._tables(group, names, rows, len(rows)))

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        return self._tables(group, names, np.arange(self.group_rows[group]), rows)

    def take_pooled(self, group: int, names: Sequence[str], rows: HostArray) -> dict[str, Pooled]:
        """Lists overlap, so each event that any needs is fetched once."""
        if not (lists := [name for name in names if name in self._lists]):
            return {}
        firsts, stops = self._spans_of(group, rows + self._pieces[group][2])
        positions, bounds = pool_spans(firsts, stops, self._length)
        pool = self._fetch([self._lists[name] for name in lists], positions)
        return {
            name: Pooled(whole_array(column), bounds)
            for name, column in zip(lists, pool.columns, strict=True)
        }

    def overlap(self, name: str) -> float:
        return self._overlap if name in self._lists else 0

    def list_lengths(self, group: int, name: str) -> HostArray | None:
        if name not in self._lists:
            return None
        firsts, stops = self._spans_of(group, np.arange(*self._pieces[group][2:]))
        return np.asarray(np.minimum(stops - firsts, self._length))

    def files(self) -> Sequence[FileSource]:
        return self._spans.files()

    def row_bytes(self, names: Sequence[str]) -> float:
        lists = [name for name in names if name in self._lists]
        return OFFSET_BYTES * len(lists) + self._items_per_row * self._item_bytes(lists)

    def version(self, names: Sequence[str]) -> Any:
        columns = [self._lists[name] for name in names if name in self._lists]
        values = self._events.version(columns) if columns else None
        return [self._folder.name, list(names), self._length if columns else None, values]

    def checksums(self, *, reads: bool = True) -> list[int]:
        return self._events.checksums(reads=reads)

    def locate(self, group: int) -> str:
        return f"the lists for {self._spans.locate(self._pieces[group][0])}"

    @abstractmethod
    def _others(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        """The columns that are not cut, for these rows of the group's block."""

    def _item_bytes(self, lists: Sequence[str]) -> float:
        return self._events.row_bytes([self._lists[name] for name in lists]) if lists else 0

    def _spans_of(self, group: int, rows: HostArray) -> tuple[HostArray, HostArray]:
        spans = self._spans.take(self._pieces[group][0], _SCHEMA.names, rows)
        return spans["first"].to_numpy(), spans["stop"].to_numpy()

    def _tables(
        self, group: int, names: Sequence[str], rows: HostArray, step: int
    ) -> Iterator[pa.Table]:
        """Lists are cut only `step` rows at a time, since all of them may be very large."""
        pools, columns = self.take_pooled(group, names, rows), {}
        if others := [name for name in names if name not in pools]:
            table = self._others(group, others, rows + self._pieces[group][2])
            columns = dict(zip(others, table.columns, strict=True))
        for part in (slice(start, start + step) for start in range(0, len(rows), step)):
            yield pa.table(
                {
                    one: _cut(pools[one], part) if one in pools else columns[one][part]
                    for one in names
                }
            )

    def _fetch(self, names: Sequence[str], positions: HostArray) -> pa.Table:
        """The events at these rising positions, read a group at a time."""
        events, starts = self._events, self._event_starts
        bounds = np.searchsorted(positions, starts)
        tables = [
            events.take(group, names, positions[bounds[group] : bounds[group + 1]] - starts[group])
            for group in np.flatnonzero(np.diff(bounds)).tolist()
        ]
        if tables:
            return pa.concat_tables(tables)
        return pa.table({name: pa.nulls(0, events.fields[name].column_type()) for name in names})


def _cut(pool: Pooled, rows: slice) -> pa.Array:
    starts, stops = np.ascontiguousarray(pool.bounds[rows].T)
    offsets = np.append(0, np.cumsum(stops - starts))
    return pa.LargeListArray.from_arrays(offsets, _gather(pool.items, starts, offsets))


def _gather(pool: pa.Array, starts: HostArray, offsets: HostArray) -> pa.Array:
    if not is_bare_numbers(pool):
        return pool.take(expand_spans(starts, offsets))
    values = bits_of(pool)
    return of_bits(gather_spans(np.array([address(values)]), values, starts, offsets), pool.type)
