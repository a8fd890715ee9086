"""Which rows each shard holds. Pure arithmetic, shared by every engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from merlin.loader.kernels import route
from merlin.loader.kernels.memory import HostArray, empty
from merlin.loader.sharded.configs import TableConfig

# "auto" keeps a table whole if it is under this part of one shard's bytes, which bounds the
# imbalance that whole tables cause.
_SMALL = 1 / 16


@dataclass(frozen=True)
class Layout:
    """`size` rows on `shards` shards. Seven rows on three:

    mod    0 3 6 | 1 4 | 2 5
    div    0 1 2 | 3 4 | 5 6
    table        | 0 1 2 3 4 5 6 |         with `owner=1`
    """

    kind: str
    size: int
    shards: int
    owner: int = 0

    def rows(self, shard: int) -> range:
        """The table's rows that `shard` holds, in its own order."""
        if self.kind == "mod":
            return range(shard, self.size, self.shards)
        if self.kind == "table":
            return range(self.size if shard == self.owner else 0)
        short, longer = divmod(self.size, self.shards)
        start = shard * short + min(shard, longer)
        return range(start, start + short + (shard < longer))

    @property
    def owners(self) -> list[int]:
        """The shards that hold any rows."""
        return [shard for shard in range(self.shards) if self.rows(shard)]

    @property
    def height(self) -> int:
        """The rows of the largest shard."""
        return len(self.rows(self.owner))

    @property
    def row_dtype(self) -> type[np.integer]:
        return np.int32 if self.height < 2**31 else np.int64

    def locate(self, ids: HostArray) -> tuple[HostArray, HostArray]:
        """The shard of each id, and its row there. Trusts that these 1-D ids are in the table."""
        owners, rows = empty(ids.shape, np.int32), empty(ids.shape, self.row_dtype)
        if self.kind == "mod":
            route.deal(ids, self.shards, owners, rows)
        elif self.kind == "div":
            route.cut(ids, self.size, self.shards, owners, rows)
        else:
            owners[:], rows[:] = self.owner, ids
        return owners, rows

    def held_by(self, shard: int, rows: HostArray) -> tuple[HostArray, HostArray]:
        """The positions in `rows` of those that `shard` holds, and its own numbers for them.

        No shard holds a negative row.
        """
        owners, places = self.locate(np.maximum(rows, 0, dtype=np.int64))
        chosen = np.flatnonzero((owners == shard) & (rows >= 0))
        return chosen, places[chosen]


def intersect(first: range, second: range) -> range:
    """The rows in both. They repeat with the least common multiple of the two steps."""
    later = first[max(0, -((first.start - second.start) // first.step)) :]
    start = next((row for row in later[: second.step] if row in second), None)
    if start is None:
        return range(0)
    return range(start, min(first.stop, second.stop), math.lcm(first.step, second.step))


def positions(part: range, whole: range) -> slice:
    """Where the rows of `part` are in `whole`, which has them all."""
    if not part:
        return slice(0)
    return slice(whole.index(part[0]), whole.index(part[-1]) + 1, part.step // whole.step)


def lay_out(tables: Sequence[TableConfig], row_bytes: Sequence[int], shards: int) -> list[Layout]:
    """A layout for each table, given the bytes of one of its rows with that row's slots."""
    sizes = [table.vocabulary_size * width for table, width in zip(tables, row_bytes, strict=True)]
    small = sum(sizes) / shards * _SMALL
    loads = [0] * shards
    layouts = {}
    # Choices come last, and the largest first, so that each can even out what came before.
    for i in sorted(range(len(tables)), key=lambda i: (tables[i].sharding == "auto", -sizes[i])):
        kind, owner = tables[i].sharding, i % shards
        if kind == "auto":
            kind, owner = "table" if sizes[i] <= small else "mod", loads.index(min(loads))
        layouts[i] = Layout(kind, tables[i].vocabulary_size, shards, owner * (kind == "table"))
        for shard in range(shards):
            loads[shard] += len(layouts[i].rows(shard)) * row_bytes[i]
    return [layouts[i] for i in range(len(tables))]
