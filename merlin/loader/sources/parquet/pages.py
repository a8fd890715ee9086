"""Reads the columns that our own page decoder can, and says which are left for pyarrow."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from merlin.loader.columns import Column
from merlin.loader.columns.encoded import Picked
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.parquet import DECLINED
from merlin.loader.kernels.parquet.format import CHUNK, TEXT
from merlin.loader.kernels.parquet.group import IN_MEMORY, READS_FILES, Destination, decode_groups
from merlin.loader.kernels.parquet.marks import count_levels
from merlin.loader.kernels.parquet.records import COLUMN
from merlin.loader.sources.parquet.decodable import describe_column
from merlin.loader.sources.parquet.dictionaries import DictionaryStore
from merlin.loader.sources.parquet.fetching import fetch
from merlin.loader.sources.parquet.footers import ColumnMap
from merlin.loader.sources.parquet.results import Results
from merlin.loader.sources.parquet.source import ParquetSource
from merlin.loader.sources.source import Group, Leaf, Source, located
from merlin.loader.sources.specs import ColumnSpec

_VARIABLE = "MERLIN_LOADER_DECODER"
_MOST_RUNS = 16  # Each decompresses the dictionaries again.


class Decoded(NamedTuple):
    """What became of the columns. Any not in `columns` or `left` is at its destination."""

    columns: dict[str, Column | Picked]
    valid: dict[str, HostArray]  # For the columns at their destination that have nulls.
    left: Sequence[ColumnSpec]
    constants: dict[int, Mapping[str, pa.Scalar | pa.Array]]  # By group, as found on the way.


class _Stored(NamedTuple):
    """Group `group` of the source is row group `number` of `file`, or its rows `kept`."""

    group: int
    file: ParquetSource
    number: int
    kept: HostArray | None


class PageReader:
    """Decodes the columns of `specs` wherever `source` has them in Parquet files."""

    def __init__(self, source: Source, specs: Sequence[ColumnSpec], store: DictionaryStore) -> None:
        self._source, self._specs, self._store = source, specs, store
        self._names = [one.name for one in specs]
        self._plans: dict[tuple[ColumnMap, tuple[str | None, ...]], _Plan] = {}
        self.is_useful = _is_enabled() and any(map(_is_parquet, source.innermost_leaves()))

    def read(
        self,
        groups: Sequence[int],
        destination: Destination | None = None,
        span: range | None = None,
    ) -> Decoded:
        """`groups` end to end, or only the rows `span` of a single one.

        Columns of one number a row go to `destination`, if there is one.
        """
        stored, constants, layouts = [], {}, set()
        for group in groups if self.is_useful else ():
            with located(self._source, group):
                found = self._source.resolve(group).innermost()
            if span:
                found = found.take(np.arange(span.start, span.stop))
            constants[group] = found.constants
            if isinstance(found.leaf, ParquetSource) and _is_worth_decoding(found, bool(span)):
                stored.append(_Stored(group, found.leaf, found.number, found.rows))
                layouts.add((found.leaf.column_map, found.stored_names(self._names)))
        is_whole = len(stored) == len(groups) and len(layouts) == 1
        if not is_whole or not (plan := self._plan(layouts.pop())).specs:
            return Decoded({}, {}, self._specs, constants)
        if span:
            with located(self._source, groups[0]):
                decoded = plan.decode_run(stored[0], self._store, destination)
        else:
            with self._opened(stored, plan.positions) as (descriptor, chunks):
                decoded = plan.decode_groups(descriptor, chunks, stored, destination)
        return decoded._replace(constants=constants)

    def runs(self, group: int, rows: int) -> list[range]:
        """The rows of each table of the source's `stream`, if they are as well read apart.

        They are if the group is local, is not huge, and has small pages.
        """
        if not self.is_useful or self._source.stored_rows(group) > _MOST_RUNS * rows:
            return []
        with located(self._source, group):
            found = self._source.resolve(group).innermost()
            file, names = found.leaf, found.stored_names(self._names)
            if not (isinstance(file, ParquetSource) and _is_parquet(file) and file.file.is_local):
                return []
            if not (plan := self._plan((file.column_map, names))).specs:
                return []
            if file.skipper.pages(found.number, plan.positions, 0, 1).stop_row.max() > 2 * rows:
                return []
        stored = file.group_rows[found.number]
        cuts = np.append(np.arange(0, stored, rows), stored)
        cuts = cuts if found.rows is None else found.rows.searchsorted(cuts)
        return [range(start, stop) for start, stop in pairwise(cuts.tolist()) if start < stop]

    def _plan(self, layout: tuple[ColumnMap, tuple[str | None, ...]]) -> "_Plan":
        if (plan := self._plans.get(layout)) is None:
            plan = self._plans[layout] = _Plan(*layout, self._specs)
        return plan

    @contextlib.contextmanager
    def _opened(
        self, stored: Sequence[_Stored], positions: HostArray
    ) -> Iterator[tuple[int, HostArray]]:
        """A file descriptor, or `IN_MEMORY`, and a `CHUNK` for each group and column."""
        group, file, number, _ = stored[0]
        if len(stored) == 1 and file.file.is_local and READS_FILES:
            with located(self._source, group), file.descriptor() as descriptor:
                yield descriptor, file.chunks([number], positions)
            return
        by_file = defaultdict(list)
        for index, one in enumerate(stored):
            by_file[one.file].append(index)
        chunks, blocks = np.empty((len(stored), len(positions)), CHUNK), []
        for file, indices in by_file.items():
            with located(self._source, stored[indices[0]].group):
                numbers = [stored[index].number for index in indices]
                chunks[indices], held = file.fetch_chunks(numbers, positions)
            blocks.append(held)
        yield IN_MEMORY, chunks


class _Plan:
    """How to decode the files of one schema. It spares each group any Python for each column."""

    def __init__(
        self, column_map: ColumnMap, names: Sequence[str | None], specs: Sequence[ColumnSpec]
    ) -> None:
        """`names` are what the files call each of `specs`, if they store it."""
        pairs = zip(names, specs, strict=True)
        columns = [
            {} if name is None else describe_column(column_map, name, one) for name, one in pairs
        ]
        numbers = [number for number, column in enumerate(columns) if column]
        self.specs = [specs[number] for number in numbers]
        self.positions = np.array([column_map.positions[str(names[number])] for number in numbers])
        self._left = [one for one, column in zip(specs, columns, strict=True) if not column]
        self._numbers = np.array(numbers, np.int64)
        self._columns = np.zeros(len(numbers), COLUMN)
        for name in columns[numbers[0]] if numbers else ():
            self._columns[name] = [columns[number][name] for number in numbers]
        self._is_number = (self._columns["item_level"] == 0) & (self._columns["type"] != TEXT)
        self._others: list[int] = np.flatnonzero(~self._is_number).tolist()

    def decode_groups(
        self,
        descriptor: int,
        chunks: HostArray,
        stored: Sequence[_Stored],
        destination: Destination | None,
    ) -> Decoded:
        sizes = [one.file.group_rows[one.number] for one in stored]
        columns, kept = self._columns.copy(), _kept_rows(stored, sizes)
        return self._decode(descriptor, chunks, columns, sizes, kept, destination)

    def decode_run(
        self, stored: _Stored, store: DictionaryStore, destination: Destination | None
    ) -> Decoded:
        """Only the pages from the first row that is kept to the last."""
        _, file, number, kept = stored
        assert kept is not None
        start, stop = int(kept[0]), int(kept[-1]) + 1
        kept = None if len(kept) == stop - start else kept - start
        chunks, columns = file.chunks([number], self.positions), self._columns.copy()
        is_readable = chunks["levels"][0] > 0
        if not is_readable.any():
            return self._declined()
        pages = file.skipper.pages(number, self.positions, start, stop)
        columns["before"], columns["after"] = start - pages.first_row, pages.stop_row - stop
        # One that is stored as it is comes as quickly from a local file.
        worth_keeping = (pages.head < pages.dictionary_bytes) | (not file.file.is_local)
        group = file, number, self.positions.tobytes()
        if held := store.room_for(group, pages.dictionary_bytes * worth_keeping):
            columns["dictionary"], columns["entries"] = held.addresses, held.entries
            columns["dictionary_bytes"] = pages.dictionary_bytes
        heads = pages.head * (is_readable & (columns["entries"] == 0))
        sizes = (pages.stop - pages.start) * is_readable
        with contextlib.ExitStack() as stack:
            if file.file.is_local and READS_FILES:
                descriptor = stack.enter_context(file.descriptor())
                origins, starts, levels = pages.origin, pages.start, pages.levels * is_readable
            else:
                places = np.append(pages.origin, pages.start)
                places, blocks = fetch(file.file, places, np.append(heads, sizes))
                if not blocks:
                    return self._declined()
                descriptor, (origins, starts) = IN_MEMORY, places.reshape(2, -1)
                chunks["start"], chunks["stored_size"] = starts, sizes
                levels = count_levels(chunks[0])
            chunks["stored_size"], chunks["levels"] = heads + sizes, levels
            chunks["start"] = np.where(heads > 0, origins, starts)
            columns["head"], columns["gap"] = heads, starts - chunks["start"][0] - heads
            decoded = self._decode(descriptor, chunks, columns, [stop - start], kept, destination)
        if held:  # Only now is it known that the file has not changed.
            np.copyto(held.entries, columns["entries"], where=columns["entries"] > 0)
        return decoded

    def _declined(self) -> Decoded:
        return Decoded({}, {}, self._left + self.specs, {})

    def _decode(
        self,
        descriptor: int,
        chunks: HostArray,
        columns: HostArray,
        sizes: list[int],
        kept: HostArray | None,
        destination: Destination | None,
    ) -> Decoded:
        if not chunks["levels"].any():  # As with gzip. There is no need to load the kernel.
            return self._declined()
        whole = self._others if destination else list(range(len(columns)))
        if destination:
            columns["target"] = destination.addresses[self._numbers] * self._is_number
            if kept is not None:
                destination = destination._replace(
                    rows=kept.astype(np.uint32).take(destination.rows)
                )
        results = Results(columns, chunks, whole, sum(sizes), kept)
        decode_groups(descriptor, chunks, sizes, columns, destination)

        is_decoded = columns["items"] != DECLINED
        found: dict[str, Column | Picked] = {}
        for number in whole:
            spec = self.specs[number]
            if is_decoded[number] and (column := results.column(number, spec)) is not None:
                found[spec.name] = column
            else:
                is_decoded[number] = False
        decoded = Decoded(found, {}, self._left + self._pick(~is_decoded), {})
        has_nulls = is_decoded & (columns["target"] != 0) & (columns["nulls"] > 0)
        for number in has_nulls.nonzero()[0].tolist():
            if (valid := results.valid(number)) is not None:
                decoded.valid[self.specs[number].name] = valid
        return decoded

    def _pick(self, mask: HostArray) -> list[ColumnSpec]:
        return [self.specs[number] for number in mask.nonzero()[0].tolist()]


def _kept_rows(stored: Sequence[_Stored], sizes: list[int]) -> HostArray | None:
    """The rows that count among those of row groups laid end to end, or None for all."""
    if len(stored) == 1 or all(one.kept is None for one in stored):
        return stored[0].kept
    firsts = accumulate(sizes, initial=0)
    return np.concatenate(
        [
            first + (np.arange(size) if one.kept is None else one.kept)
            for one, size, first in zip(stored, sizes, firsts, strict=False)
        ]
    )


def _is_parquet(leaf: Leaf) -> bool:
    return type(leaf) is ParquetSource  # A subclass may give other rows than its pages hold.


def _is_worth_decoding(group: Group, is_run: bool) -> bool:
    """pyarrow can stop at the last row that is wanted, as for `head`, where we decode them all."""
    rows, total = group.rows, group.leaf.group_rows[group.number]
    is_head = rows is not None and rows[-1] == len(rows) - 1 and 2 * len(rows) < total
    return _is_parquet(group.leaf) and 0 < total < 2**31 and (is_run or not is_head)


def _is_enabled() -> bool:
    choice = os.environ.get(_VARIABLE) or "auto"
    if choice not in ("auto", "pyarrow"):
        raise ValueError(f"{_VARIABLE} must be 'auto' or 'pyarrow', got {choice!r}.")
    return choice == "auto"
