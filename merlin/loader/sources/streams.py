"""Rows that can be read only once: a Polars lazy frame, a DuckDB relation or any Arrow stream.

Few rows stay in memory, and more go to the cache. Either way they have the groups and the identity
of the same rows in a table, so no saved state depends on where they lie.
"""

import hashlib
import os
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa

from merlin.loader.arrow.nested import conform, retyped
from merlin.loader.sources.frames import from_polars
from merlin.loader.sources.ipc import IpcSource
from merlin.loader.sources.memory import MemorySource
from merlin.loader.sources.parquet.writer import GROUP_ROWS, by_decoded_size
from merlin.loader.storage.cache import convert_once
from merlin.loader.storage.drafts import draft_folder
from merlin.loader.storage.file import File, Location
from merlin.loader.storage.room import Cache

_HELD_BYTES = 2**28
_KIND, _FILE = "streams", "rows.arrow"


def open_stream(data: Any, cache_dir: Location | None) -> MemorySource:
    """For anything with `__arrow_c_stream__`."""
    with pa.RecordBatchReader.from_stream(data) as reader:
        tables = (pa.Table.from_batches([batch]) for batch in reader)
        return _gathered(tables, reader.schema, {}, cache_dir)


def open_lazy_frame(frame: Any, cache_dir: Location | None) -> MemorySource:
    streams = hasattr(frame, "collect_batches")  # Older versions of Polars can only collect.
    frames = iter(frame.collect_batches(chunk_size=GROUP_ROWS) if streams else [frame.collect()])
    first = next(frames, None)
    table, problems = from_polars(frame.clear().collect() if first is None else first)
    tables = chain([table], (from_polars(each)[0] for each in frames))
    return _gathered(tables, table.schema, problems, cache_dir)


def _gathered(
    tables: Iterator[pa.Table],
    schema: pa.Schema,
    problems: Mapping[str, str],
    cache_dir: Location | None,
) -> MemorySource:
    held, size = deque[pa.Table](), 0
    for table in tables:
        held.append(table)
        if (size := size + table.nbytes) > _HELD_BYTES:
            drained = (held.popleft() for _ in range(len(held)))
            return _Cached(_stored(chain(drained, tables), schema, cache_dir), problems)
    return MemorySource(pa.concat_tables(held or [schema.empty_table()]), problems)


def _stored(tables: Iterator[pa.Table], schema: pa.Schema, cache_dir: Location | None) -> Path:
    """A stream has no version, so its entry is named by what it gave."""
    # A file has one dictionary for a column, and a stream may have one for each batch.
    plain = pa.schema([one.with_type(retyped(one.type)) for one in schema], schema.metadata)
    batches = (batch for table in tables for batch in table.to_batches())
    decoded = (pa.table([*map(conform, one.columns, plain.types)], schema=plain) for one in batches)
    with draft_folder(Cache.of(cache_dir).folder / _KIND / "stream") as draft:
        with pa.ipc.new_file(str(path := draft / _FILE), plain) as writer:
            for group in by_decoded_size(decoded):
                writer.write_table(group.combine_chunks())
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return convert_once(_KIND, digest, lambda entry: os.rename(path, entry / _FILE), cache_dir)


class _Slices:
    """A file's rows as `MemorySource` takes them: each slice is read when it is asked for."""

    def __init__(self, file: IpcSource) -> None:
        self._file, self._starts = file, list(accumulate(file.group_rows, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, rows: slice) -> pa.Table:
        return self.read(rows, list(self._file.fields))

    def read(self, rows: slice, names: Sequence[str]) -> pa.Table:
        (start, stop, _), starts = rows.indices(len(self)), self._starts
        first = bisect_right(starts, start) - 1
        groups = range(first, max(first + 1, bisect_right(starts, stop - 1)))
        table = pa.concat_tables(self._file.read_stored(group, names) for group in groups)
        return table[start - starts[first] : stop - starts[first]]


class _Cached(MemorySource):
    def __init__(self, entry: Path, problems: Mapping[str, str]) -> None:
        self._entry = entry
        file = File.at(fsspec.filesystem("file"), str(entry / _FILE))
        super().__init__(_Slices(IpcSource(file)), problems)

    def read_stored(self, group: int, names: Sequence[str]) -> pa.Table:
        start = group * self.rows_per_group
        return self._table.read(slice(start, start + self.rows_per_group), names)

    def version(self, names: Sequence[str]) -> Any:
        return [self._entry.name, list(names)]
