"""Some of the rows of another source: those that pass filters, a random share, or the first."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.nested import conform
from merlin.loader.arrow.sizes import MISJUDGED, decoded_bytes, spread
from merlin.loader.kernels.hashing import hash_integers, permutation
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import (
    Group,
    Leaf,
    Source,
    check_rows,
    located,
    map_groups,
    unsliced,
)
from merlin.loader.sources.views.filters import Filters

_SAMPLE_ROWS = 1024
_LARGE_GROUP_ROWS = 2**16
_MOST_BYTES = 2**25


class Memo:
    """Past a budget, and in another process, arrays are made again when they are needed."""

    def __init__(self) -> None:
        self._arrays: dict[object, HostArray] = {}
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def get(self, key: object, make: Callable[[], HostArray]) -> HostArray:
        if (found := self._arrays.get(key)) is None:
            found = make()
            if self._bytes + found.nbytes <= _MOST_BYTES:
                self._arrays[key], self._bytes = found, self._bytes + found.nbytes
        return found


class Subset(Source):
    """`counts[i]` rows of each group `i` of `whole`. Groups with none left are dropped.

    A subclass says which rows. That is worked out at each read, or kept in a bounded `Memo`.
    """

    _looks_at: Sequence[str] = ()

    def __init__(self, whole: Source, counts: Sequence[int]) -> None:
        self._whole = whole
        self._groups = [group for group, count in enumerate(counts) if count]
        self.group_rows = [int(count) for count in counts if count]
        self.fields, self.later_names = whole.fields, whole.later_names
        self.device, self._memo = whole.device, Memo()
        self.inherit(whole)

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        if self.takes_rows and not self._keeps_all(group):
            return self._whole.take(self._groups[group], names, self._kept(group))
        table = self._whole.read(self._groups[group], self._needed(group, names))
        return next(self._select(group, names, iter([table])))

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        tables = self._whole.stream(self._groups[group], self._needed(group, names), rows)
        return self._select(group, names, tables)

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        rows = rows if self._keeps_all(group) else self._kept(group)[rows]
        return self._whole.take(self._groups[group], names, rows)

    def origins(self, group: int) -> HostArray:
        if not self.origin_limit:
            return super().origins(group)
        return self._whole.origins(self._groups[group])[self._kept(group)]

    def resolve(self, group: int) -> Group:
        found = self._whole.resolve(self._groups[group])
        return found if self._keeps_all(group) else found.take(self._kept(group))

    def stored_rows(self, group: int) -> int:
        return self._whole.stored_rows(self._groups[group])

    def leaves(self) -> Sequence[Leaf]:
        return self._whole.leaves()

    def row_bytes(self, names: Sequence[str]) -> float:
        return self._whole.row_bytes(names)

    def row_bytes_by_group(self, names: Sequence[str]) -> HostArray:
        return self._whole.row_bytes_by_group(names)[self._groups]

    def identity(self) -> Any:
        return [self._whole.identity(), self._rule(), self._whole.group_ids(self._groups)]

    def version(self, names: Sequence[str]) -> Any:
        looked_at = self._whole.version(list(dict.fromkeys([*names, *self._looks_at])))
        return [looked_at, self._rule(), self._groups, self.group_rows]

    def locate(self, group: int) -> str:
        return self._whole.locate(self._groups[group])

    def copy_with(self, **attributes: object) -> Self:
        return super().copy_with(_memo=Memo(), **attributes)

    def _is_large(self, group: int) -> bool:
        return self._whole.group_rows[self._groups[group]] > _LARGE_GROUP_ROWS

    def _keeps_all(self, group: int) -> bool:
        return self.group_rows[group] == self._whole.group_rows[self._groups[group]]

    def _kept(self, group: int) -> HostArray:
        if self._keeps_all(group):
            return np.arange(self.group_rows[group])
        if self._is_large(group):
            bits = self._memo.get(group, lambda: _as_bits(self._positions(group)))
            rows = np.flatnonzero(np.unpackbits(bits).view(bool))
        else:
            rows = self._positions(group)
        check_rows(len(rows), self.group_rows[group])
        return rows

    def _needed(self, group: int, names: Sequence[str]) -> Sequence[str]:
        if self._keeps_all(group):
            return names
        return list(dict.fromkeys([*names, *self._looks_at]))

    def _select(
        self, group: int, names: Sequence[str], tables: Iterator[pa.Table]
    ) -> Iterator[pa.Table]:
        if self._keeps_all(group):
            return tables
        return (table.select(names) for table in self._keep(group, tables))

    @abstractmethod
    def _positions(self, group: int) -> HostArray:
        """Where the kept rows are in the whole group, ascending."""

    @abstractmethod
    def _keep(self, group: int, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        """The kept rows of the whole group's consecutive pieces, which hold `_looks_at`."""

    @abstractmethod
    def _rule(self) -> Any:
        """JSON values that say how the rows were chosen."""


def _as_bits(rows: HostArray) -> HostArray:
    mask = np.zeros(rows.max(initial=0) + 1, bool)
    mask[rows] = True
    return np.packbits(mask)


class Head(Subset):
    def __init__(self, whole: Source, rows: int) -> None:
        ends = [min(end, rows) for end in accumulate(whole.group_rows, initial=0)]
        super().__init__(whole, [stop - start for start, stop in pairwise(ends)])

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        """A stream stops at the last row that is wanted, where a read would decode the rest."""
        if self._keeps_all(group):
            return super().read(group, names)
        return pa.concat_tables(self.stream(group, names, self.group_rows[group]))

    def _positions(self, group: int) -> HostArray:
        return np.arange(self.group_rows[group])

    def _keep(self, group: int, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        left = self.group_rows[group]
        for table in tables:
            yield table.slice(0, left)
            if (left := left - table.num_rows) <= 0:
                return

    def _rule(self) -> Any:
        return ["head", sum(self.group_rows)]


class Masked(Subset):
    """A subset that can say which rows of a group it keeps before the group is read."""

    @abstractmethod
    def _mask(self, number: int) -> HostArray:
        """For each row of group `number` of the whole, whether it is kept."""

    def _positions(self, group: int) -> HostArray:
        return np.flatnonzero(self._mask(self._groups[group]))

    def _keep(self, group: int, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        keep = self._mask(self._groups[group])
        for table in tables:
            if table.num_rows > len(keep):
                raise ValueError("The data has more rows than when the Dataset was made.")
            yield unsliced(table).filter(keep[: table.num_rows])
            keep = keep[table.num_rows :]


class RandomPart(Masked):
    """The rows that a seeded permutation of each group puts from `starts` on."""

    def __init__(
        self, whole: Source, counts: Sequence[int], starts: Sequence[int], seed: int
    ) -> None:
        super().__init__(whole, counts)
        self._counts, self._starts, self._seed = counts, starts, seed

    def version(self, names: Sequence[str]) -> Any:
        """The rule has only the sum of the starts, which other fractions can share."""
        return [super().version(names), self._starts]

    def _rule(self) -> Any:
        start, sizes = sum(self._starts), list(self._whole.group_rows)
        return ["split", self._seed, start, start + sum(self.group_rows), sizes]

    def _mask(self, number: int) -> HostArray:
        places = permutation(self._whole.group_rows[number], seeded_key(self._seed, number + 1))
        start = self._starts[number]
        return (places >= start) & (places < start + self._counts[number])


def split(source: Source, fractions: Sequence[float], seed: int) -> list[Source]:
    """Every group gives each part its share, and the groups take turns to round up."""
    sizes = list(source.group_rows)
    order = permutation(len(sizes), seeded_key(seed, 0)).tolist()
    total, starts = sum(sizes), [0] * len(sizes)
    ends = [
        round(total * math.fsum(fractions[:i]) / math.fsum(fractions))
        for i in range(len(fractions) + 1)
    ]
    parts: list[Source] = []
    for taken, end in pairwise(ends):
        counts = [0] * len(sizes)
        carried = seeded_key(seed, -1) % max(1, total - taken)
        for group in order:
            left = sizes[group] - starts[group]
            counts[group], carried = divmod(carried + left * (end - taken), max(1, total - taken))
        parts.append(RandomPart(source, counts, starts, seed))
        starts = [start + count for start, count in zip(starts, counts, strict=True)]
    return parts


def seeded_key(seed: int, stream: int) -> int:
    key = hash_integers(np.array([seed % 2**64], np.uint64))
    return int(hash_integers(key ^ np.uint64(stream % 2**64))[0])


class Filtered(Subset):
    """The rows that pass `filters`, which compare their columns in the types `kinds`."""

    def __init__(self, whole: Source, filters: Filters, kinds: Mapping[str, pa.DataType]) -> None:
        self._whole, self._kinds, self._looks_at = whole, kinds, filters.names
        times = [name for name in kinds if whole.fields[name].spells_times]
        self._given, self._filters = filters, filters.with_times(times)
        super().__init__(whole, self._counts())

    def version(self, names: Sequence[str]) -> Any:
        """Unlike the rule, it tells "1" from 1."""
        return [super().version(names), self._filters.identity(repr), self._kinds]

    def row_bytes(self, names: Sequence[str]) -> float:
        """A filter may keep just the rows with long lists, so some of those it keeps are read."""
        whole, rows, size = self._whole.row_bytes(names), 0, 0
        if MISJUDGED * sum(self.group_rows) >= sum(self._whole.group_rows):
            return whole
        for group in spread(len(self.group_rows), 3):
            goal = rows + _SAMPLE_ROWS
            with located(self, group):
                for table in self.stream(group, names, 8 * _SAMPLE_ROWS):
                    size += sum(map(decoded_bytes, table.columns))
                    if (rows := rows + len(table)) >= goal:
                        break
        return size / rows if size > MISJUDGED * whole * rows else whole

    def _counts(self) -> list[int]:
        """The filters' columns are read only where their bounds cannot tell."""
        whole, kinds, sizes = self._whole, self._kinds, self._whole.group_rows
        bounded = [name for name, kind in kinds.items() if kind == whole.fields[name].arrow_type]
        known = [
            {name: whole.bounds(at, name) for name in bounded if rows}
            for at, rows in enumerate(sizes)
        ]
        bounds = {name: [one.get(name) for one in known] for name in kinds}
        some, every = self._filters.judge(bounds, kinds)

        def count(number: int) -> int:
            return sum(int(mask.sum()) for mask in self._masks(number))

        doubtful = [at for at, rows in enumerate(sizes) if rows and some[at] and not every[at]]
        counted = map_groups(whole, count, doubtful)
        return [rows if every[at] else counted.get(at, 0) for at, rows in enumerate(sizes)]

    def _positions(self, group: int) -> HostArray:
        masks = self._masks(self._groups[group])
        return np.flatnonzero(np.concatenate([np.empty(0, bool), *masks]))

    def _keep(self, group: int, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        return (unsliced(table).filter(self._mask(table)) for table in tables)

    def _rule(self) -> Any:
        return ["filters", self._given.identity()]

    def _masks(self, number: int) -> Iterator[HostArray]:
        return map(self._mask, self._whole.stream(number, self._looks_at, 2**20))

    def _mask(self, table: pa.Table) -> HostArray:
        columns = {}
        for name, kind in self._kinds.items():
            chunks = table[name].chunks or [pa.nulls(0)]
            columns[name] = pa.chunked_array([conform(chunk, kind) for chunk in chunks])
        return self._filters.mask(columns)
