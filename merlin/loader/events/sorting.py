"""Sorts a log of any size by key and time.

The rows are dealt into parts by the leading bits of their key's hash, and each part is sorted by
that hash, the time and the row's origin. So any run of the result is a random sample of the keys,
and neither the threads nor the cluster that did the work leave a trace in it. A kernel sorts the
parts that fit in memory, and DuckDB the others.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrow.nested import conform, whole_array
from merlin.loader.arrow.sizes import decoded_bytes
from merlin.loader.events.cached_files import open_groups, write_groups
from merlin.loader.events.cached_rows import (
    bits_of,
    decode,
    encode,
    is_bare_numbers,
    of_bits,
)
from merlin.loader.events.engine import EventEngine, progress, require_duckdb, sort_batches
from merlin.loader.events.stopping import check_not_stopped, until_stopped
from merlin.loader.kernels.events import deal, sort_places
from merlin.loader.kernels.memory import HostArray, empty
from merlin.loader.sources.parquet.writer import by_text_size
from merlin.loader.sources.source import FileSource, Source, check_rows, located
from merlin.loader.sources.views.keys import Keys
from merlin.loader.sources.views.typed import Computed, Typed

# Saved loader states and splits depend on where groups are cut, so these never change.
_PART_ROWS = 2**19
_MOST_PARTS = 1024
_GROUP_ROWS = 2**16
_GROUP_BYTES = 2**25

_TASK_ROWS = 2**21
_READ_BYTES = 2**23
_PLACE_BYTES = 24  # With `_COPIES`, what sorting a row in memory takes besides its values.
_COPIES = 4
_SIZES = "row_bytes.json"
_NUMBER = "number"
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


class Sorted(Computed):
    """The columns `names` of `log`, as `write_sorted` left them in `folder`."""

    seeks = True

    def __init__(self, log: Typed, keys: Keys, names: Sequence[str], folder: Path) -> None:
        super().__init__({name: log.fields[name] for name in names})
        self._folder, self._files = folder, open_groups(folder)
        self._stored = {name: str(position) for position, name in enumerate(names)}
        self._row_bytes = dict(zip(names, json.loads((folder / _SIZES).read_text()), strict=True))
        self._identity = [log.identity(), list(log.group_rows), "sorted", keys.names]
        self.group_rows, self._checksums = self._files.group_rows, log.checksums()
        self.sorted_by, self.origin_limit = keys, log.origin_limit or sum(log.group_rows)

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        return self._decoded(self._files.read(group, [self._stored[one] for one in names]), names)

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        stored = [self._stored[name] for name in names]
        return self._decoded(self._files.take(group, stored, rows), names)

    def origins(self, group: int) -> HostArray:
        return np.asarray(self._files.read(group, [_NUMBER])[_NUMBER].to_numpy())

    def files(self) -> Sequence[FileSource]:
        return self._files.files()

    def row_bytes(self, names: Sequence[str]) -> float:
        return float(sum(self._row_bytes[name] for name in names))

    def identity(self) -> Any:
        return self._identity

    def version(self, names: Sequence[str]) -> Any:
        return [self._folder.name, list(names)]

    def checksums(self, *, reads: bool = True) -> list[int]:
        return self._checksums

    def locate(self, group: int) -> str:
        return f"the sorted events in {self._files.locate(group)}"

    def _decoded(self, table: pa.Table, names: Sequence[str]) -> pa.Table:
        arrays = [
            decode(whole_array(column), self.stored_schema.field(name).type)
            for name, column in zip(names, table.columns, strict=True)
        ]
        return pa.table(arrays, list(names))


def sorted_log(log: Typed, keys: Keys, names: Sequence[str], engine: EventEngine) -> Source:
    """The keys and the columns `names` in order: from the cache, or `log` itself if it is."""
    if log.sorted_by == keys:
        return log
    names = sorted({*names, *keys.names})
    settings = ["sorted", log.version(names), log.group_rows, names, keys.by, keys.order_by]
    folder = engine.once(settings, partial(_write_sorted, log, keys, names, engine, False))
    return Sorted(log, keys, names, folder)


def sorted_positions(
    log: Typed, keys: Keys, engine: EventEngine, scratch: Path
) -> Iterator[tuple[HostArray, HostArray]]:
    """In sorted order, a run at a time: the rows' hashes, and their positions in `log`."""
    if log.sorted_by == keys:
        start = 0
        for group, rows in enumerate(log.group_rows):
            hashes = keys.places(log.read(group, keys.names))[:2]
            yield hashes, np.arange(start, start := start + rows)
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        _write_sorted(log, keys, keys.names, engine, True, Path(folder))
        result = Sorted(log, keys, keys.names, Path(folder))
        for group in range(len(result.group_rows)):
            yield keys.places(result.read(group, keys.names))[:2], result.origins(group)
        del result  # It holds the files open, and not every system can remove those.


def _write_sorted(
    log: Typed, keys: Keys, names: Sequence[str], engine: EventEngine, positions: bool, folder: Path
) -> None:
    """Each row is stored with a number: its position in `log` if `positions`, else its origin."""
    require_duckdb()
    starts = list(accumulate(log.group_rows, initial=0))
    rows, filled = starts[-1], [at for at, count in enumerate(log.group_rows) if count]
    runs = groupby(filled, lambda group: starts[group] // _TASK_ROWS)
    tasks = [[(group, starts[group]) for group in run] for _, run in runs]
    parts = min(_MOST_PARTS, max(1, -(-rows // _PART_ROWS)))
    # Rows in this process's memory are not sent to a cluster, and a Dask frame is there already.
    here = not all(leaf.files() for leaf in log.whole.leaves())
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        layout = _Layout(keys, list(names), positions, parts, engine.task_bytes, Path(scratch))
        with progress("Dealing events by key", rows) as bar:
            dealt = engine.map(partial(layout.deal, log), tasks, folder, bar, here=here)
        keys.refuse_missing([missing for missing, _ in dealt])
        sizes = sum((sizes for _, sizes in dealt), np.zeros(len(names))) / max(1, rows)
        step = _GROUP_ROWS
        while step > 1 and step * sizes.sum() > _GROUP_BYTES:
            step //= 2
        blank = log.stored_schema.empty_table().select(names)
        with progress("Sorting events", rows) as bar:
            engine.map(partial(layout.sort, blank, step, folder), range(parts), folder, bar)
    (folder / _SIZES).write_text(json.dumps(sizes.tolist()))
    check_rows(sum(open_groups(folder).group_rows), rows)


@dataclass(frozen=True)
class _Layout:
    """The two tasks of a sort. Between them lie Arrow files, whose batch `i` is for part `i`.

    A task that is run again writes the same files again.
    """

    keys: Keys
    names: list[str]
    positions: bool
    parts: int
    memory_bytes: int
    scratch: Path

    def deal(self, log: Typed, groups: Sequence[tuple[int, int]]) -> tuple[HostArray, HostArray]:
        """Deal some (group, first row). Returns what values they lack, and each column's bytes."""
        missing = np.zeros(len(self.keys.names) + 1, np.int64)
        sizes, held, files = np.zeros(len(self.names), np.int64), [], 0
        held_bytes = 0
        for table in until_stopped(self._numbered(log, groups)):
            missing += self.keys.count_missing(table.select(range(len(self.names))))
            if missing.any():
                continue  # The rest is only counted, for the error.
            widths = [decoded_bytes(column) for column in table.columns[: len(self.names)]]
            sizes += widths
            held.append(table)
            if (held_bytes := held_bytes + sum(widths)) > self.memory_bytes // 16:
                self._write(held, groups[0][0], files)
                held, held_bytes, files = [], 0, files + 1
        if held:
            self._write(held, groups[0][0], files)
        return missing, sizes

    def sort(self, blank: pa.Table, step: int, folder: Path, part: int) -> None:
        """Write one part, in groups of `step` rows. `blank` has the types of its columns."""
        stored = [*map(str, range(len(self.names))), _NUMBER]
        kinds = [encode(whole_array(column)).type for column in blank.columns]
        may_be_null = [*(name not in self.keys.names for name in self.names), False]
        schema = pa.schema(map(pa.field, stored, [*kinds, pa.int64()], may_be_null))
        # With no size in bytes, this only evens out the numbers of rows.
        pieces = ((batch.rename_columns(stored), 0) for batch in self._sorted(blank, part, step))
        write_groups(
            folder / f"part-{part:04}.parquet", schema, until_stopped(by_text_size(pieces, step))
        )

    def _numbered(self, log: Typed, groups: Sequence[tuple[int, int]]) -> Iterator[pa.Table]:
        """The rows' columns, then their origins, and then the number to store if that differs."""
        step = max(1, int(_READ_BYTES / (1 + log.row_bytes(self.names))))
        for group, start in groups:
            rows, seen = log.group_rows[group], 0
            with located(log, group):
                known = log.origins(group) if log.origin_limit else None
                whole = [log.read(group, self.names)] if rows <= step else None
                for table in whole or log.stream(group, self.names, step):
                    first, seen = seen, seen + len(table)
                    check_rows(max(seen, rows), rows)
                    positions = np.arange(start + first, start + seen)
                    numbers = [positions] if known is None else [known[first:seen], positions]
                    arrays = [*table.columns, *numbers[: 1 + self.positions]]
                    yield pa.table(arrays, [*self.names, *[""] * (len(arrays) - len(self.names))])
                check_rows(seen, rows)

    def _write(self, tables: list[pa.Table], task: int, number: int) -> None:
        parts = np.concatenate([self._parts_of(table) for table in tables])
        counts, start = np.bincount(parts, minlength=self.parts), 0
        batch = _unnamed([_dealt(one, parts, counts) for one in pa.concat_tables(tables).columns])
        path = self.scratch / f"{task:010}-{number:06}.arrow"
        with pa.ipc.new_file(str(path), batch.schema) as writer:
            for count in counts:
                writer.write_batch(batch[start : (start := start + count)])

    def _parts_of(self, table: pa.Table) -> HostArray:
        hashes = self.keys.hashes(table.select(range(len(self.names))))
        return ((hashes >> np.uint64(32)) * np.uint64(self.parts) >> np.uint64(32)).astype("u2")

    def _sorted(self, blank: pa.Table, part: int, step: int) -> Iterator[pa.RecordBatch]:
        """What to store of a part's rows, in order."""
        batches, held, size = until_stopped(self._batches(part)), [], 0
        for batch in batches:
            held.append(batch)
            size += _COPIES * (batch.nbytes + _PLACE_BYTES * len(batch))
            if size > self.memory_bytes:
                break
        else:
            if size:
                tables = map(pa.table, held)
                places, batch = self._prepared(
                    pa.concat_tables(tables, promote_options="permissive")
                )
                check_not_stopped()
                order = sort_places(places)
                check_not_stopped()
                yield pc.take(batch, order, boundscheck=False)
            return
        pieces = (
            self._with_places(blank, batch[at : at + step])
            for batch in chain(_drain(held), batches)
            for at in range(0, len(batch), step)
        )
        first = next(pieces)
        reader = pa.RecordBatchReader.from_batches(first.schema, chain([first], pieces))
        yield from sort_batches(reader, 4, step, self.memory_bytes, self.scratch)

    def _batches(self, part: int) -> Iterator[pa.RecordBatch]:
        for path in sorted(self.scratch.glob("*.arrow")):
            with pa.OSFile(str(path)) as file:
                if len(batch := pa.ipc.open_file(file, options=_ONE_THREAD).get_batch(part)):
                    yield batch

    def _prepared(self, dealt: pa.Table) -> tuple[HostArray, pa.RecordBatch]:
        """The rows' places, and what to store."""
        arrays = list(map(whole_array, dealt.columns))
        columns, origins = arrays[: len(self.names)], arrays[len(self.names)].to_numpy()
        places = self.keys.places(pa.table(columns, self.names), origins)
        return places, _unnamed([*map(encode, columns), arrays[-1]])

    def _with_places(self, blank: pa.Table, dealt: pa.RecordBatch) -> pa.RecordBatch:
        """In the columns' own types, since each dealt file has narrowed them in its own way."""
        kinds = [*blank.schema.types, *[pa.int64()] * (dealt.num_columns - len(self.names))]
        places, batch = self._prepared(pa.table(_unnamed(list(map(conform, dealt.columns, kinds)))))
        return _unnamed([*map(pa.array, places), *batch.columns])


def _dealt(column: pa.ChunkedArray, parts: HostArray, counts: HostArray) -> pa.Array:
    """The rows part by part. Taking them would read a whole cache line for each."""
    if not is_bare_numbers(column):
        return whole_array(column).take(deal([np.arange(len(parts))], parts, counts))
    if pa.types.is_signed_integer(column.type):
        column = _narrowed(column)
    chunks = [bits_of(chunk) for chunk in column.chunks if len(chunk)]
    return of_bits(deal(chunks, parts, counts), column.type)


def _narrowed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Ids and counts seldom need their width, and every later step copies them."""
    chunks = [chunk.to_numpy() for chunk in column.chunks if len(chunk)]
    bound = max(max(int(one.max()), ~int(one.min())) for one in chunks)
    if (dtype := np.min_scalar_type(~bound)).itemsize == column.type.byte_width:
        return column
    narrow = np.concatenate(chunks, out=empty((len(column),), dtype), casting="unsafe")
    return pa.chunked_array([narrow])


def _unnamed(arrays: Sequence[pa.Array]) -> pa.RecordBatch:
    return pa.record_batch(arrays, [f"c{position}" for position in range(len(arrays))])


def _drain(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    while batches:
        yield batches.pop()
