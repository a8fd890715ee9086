"""Some of the rows of another source: those that pass filters, a random share, or the first."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from merlin.loader.io.cast import cast
from merlin.loader.io.filters import Filters
from merlin.loader.io.reader import located
from merlin.loader.io.source import Source
from merlin.loader.io.threads import map_in_threads
from merlin.loader.kernels.hashing import hash_integers, permutation
from merlin.loader.kernels.memory import HostArray


class Choice(Protocol):
    """Which rows to keep. It is made again at each read, so that nothing is stored per row."""

    @property
    def names(self) -> Sequence[str]:
        """The columns that it looks at."""

    def apply(self, group: int, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        """The chosen rows of the consecutive pieces of a group."""

    def identity(self) -> Any: ...


class Subset(Source):
    """`counts[i]` rows of each group `i` of `whole`. Groups with none left are dropped."""

    def __init__(self, whole: Source, counts: Sequence[int], choice: Choice) -> None:
        self.whole, self._choice = whole, choice
        self._groups = [group for group, count in enumerate(counts) if count]
        self.group_rows = [int(count) for count in counts if count]
        self.fields, self.concurrency = whole.fields, whole.concurrency

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        if isinstance(self._choice, First) and not self._is_whole(group):
            return pa.concat_tables(self.stream(group, names, self.group_rows[group]))
        table = self.whole.read(self._groups[group], self._needed(group, names))
        return next(self._choose(group, names, iter([table])))

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        tables = self.whole.stream(self._groups[group], self._needed(group, names), rows)
        return self._choose(group, names, tables)

    def row_bytes(self, names: Sequence[str]) -> float:
        return self.whole.row_bytes(names)

    def identity(self) -> Any:
        return [self.whole.identity(), self._choice.identity(), self._groups]

    def locate(self, group: int) -> str:
        return self.whole.locate(self._groups[group])

    def _is_whole(self, group: int) -> bool:
        return self.group_rows[group] == self.whole.group_rows[self._groups[group]]

    def _needed(self, group: int, names: Sequence[str]) -> Sequence[str]:
        return (
            names if self._is_whole(group) else list(dict.fromkeys([*names, *self._choice.names]))
        )

    def _choose(
        self, group: int, names: Sequence[str], tables: Iterator[pa.Table]
    ) -> Iterator[pa.Table]:
        if self._is_whole(group):
            return tables
        return (table.select(names) for table in self._choice.apply(self._groups[group], tables))


@dataclass(frozen=True)
class First:
    counts: Sequence[int]
    names = ()

    def apply(self, group: int, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        left = self.counts[group]
        for table in tables:
            yield table.slice(0, left)
            if (left := left - table.num_rows) <= 0:
                return

    def identity(self) -> Any:
        return ["head", sum(self.counts)]


def head(source: Source, rows: int) -> Source:
    ends = [min(end, rows) for end in accumulate(source.group_rows, initial=0)]
    counts = [stop - start for start, stop in pairwise(ends)]
    return Subset(source, counts, First(counts))


@dataclass(frozen=True)
class Share:
    """The rows that a seeded permutation of each group puts from `starts` to `stops`."""

    seed: int
    sizes: Sequence[int]
    starts: Sequence[int]
    stops: Sequence[int]
    names = ()

    def apply(self, group: int, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        places = permutation(self.sizes[group], _key(self.seed, group + 1))
        keep = (places >= self.starts[group]) & (places < self.stops[group])
        for table in tables:
            if table.num_rows > len(keep):
                raise ValueError("The data has more rows than when the Dataset was made.")
            yield table.filter(keep[: table.num_rows])
            keep = keep[table.num_rows :]

    def identity(self) -> Any:
        return ["split", self.seed, sum(self.starts), sum(self.stops), list(self.sizes)]


def split(source: Source, fractions: Sequence[float], seed: int) -> list[Source]:
    """Every group gives each part its share, and the groups take turns to round up."""
    sizes = list(source.group_rows)
    order = permutation(len(sizes), _key(seed, 0)).tolist()
    total, starts = sum(sizes), [0] * len(sizes)
    ends = [
        round(total * math.fsum(fractions[:i]) / math.fsum(fractions))
        for i in range(len(fractions) + 1)
    ]
    parts: list[Source] = []
    for taken, end in pairwise(ends):
        stops, counts = list(starts), [0] * len(sizes)
        carried = _key(seed, -1) % max(1, total - taken)
        for group in order:
            left = sizes[group] - starts[group]
            counts[group], carried = divmod(carried + left * (end - taken), max(1, total - taken))
            stops[group] += counts[group]
        parts.append(Subset(source, counts, Share(seed, sizes, starts, stops)))
        starts = stops
    return parts


def _key(seed: int, stream: int) -> int:
    key = hash_integers(np.array([seed % 2**64], np.uint64))
    return int(hash_integers(key ^ np.uint64(stream % 2**64))[0])


@dataclass(frozen=True)
class Passing:
    """`kinds` are the types in which the columns are compared."""

    filters: Filters
    kinds: Mapping[str, pa.DataType]

    @property
    def names(self) -> Sequence[str]:
        return self.filters.names

    def mask(self, table: pa.Table) -> HostArray:
        columns = {}
        for name, kind in self.kinds.items():
            chunks = table[name].chunks or [pa.nulls(0)]
            if pa.types.is_dictionary(chunks[0].type):
                chunks = [chunk.dictionary_decode() for chunk in chunks]
            columns[name] = pa.chunked_array([cast(chunk, kind).cast(kind) for chunk in chunks])
        return self.filters.mask(columns)

    def apply(self, group: int, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        return (table.filter(self.mask(table)) for table in tables)

    def identity(self) -> Any:
        return ["filters", self.filters.identity()]


def filtered(source: Source, filters: Filters, kinds: Mapping[str, pa.DataType]) -> Source:
    """Count the rows that pass, reading the filters' columns only where bounds cannot tell."""
    choice, sizes = Passing(filters, kinds), source.group_rows
    bounded = [name for name, kind in kinds.items() if kind == source.fields[name].kind]
    known = [
        {name: source.bounds(group, name) for name in bounded if rows}
        for group, rows in enumerate(sizes)
    ]
    some, every = filters.judge({name: [one.get(name) for one in known] for name in kinds}, kinds)

    def count(group: int) -> int:
        with located(source, group):
            tables = source.stream(group, choice.names, 2**20)
            return sum(int(choice.mask(table).sum()) for table in tables)

    counts = [rows if whole else 0 for rows, whole in zip(sizes, every, strict=True)]
    doubtful = [
        group for group, rows in enumerate(sizes) if rows and some[group] and not every[group]
    ]
    found = map_in_threads(count, doubtful, source.concurrency or min(8, pa.cpu_count()))
    for group, rows in zip(doubtful, found, strict=True):
        counts[group] = rows
    return Subset(source, counts, choice)
