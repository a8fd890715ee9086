"""Every row of a log, with columns that are made from a window of its key's events.

The new columns are kept in the cache, beside the sorted rows and in the same groups.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from fractions import Fraction
from functools import lru_cache, partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import fields_of
from merlin.loader.arrow.nested import conform, whole_array
from merlin.loader.events.aggregates import Outputs
from merlin.loader.events.cached_files import open_groups, write_groups
from merlin.loader.events.cached_rows import decode, encode
from merlin.loader.events.engine import EventEngine, progress
from merlin.loader.events.lengths import Window, tick
from merlin.loader.events.sliding import HELD_GROUPS
from merlin.loader.events.stopping import check_not_stopped
from merlin.loader.kernels.events import find_earlier
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import FileSource, Source, check_rows, located, map_groups
from merlin.loader.sources.views.keys import Keys
from merlin.loader.sources.views.projected import Projected
from merlin.loader.sources.views.typed import Computed

_TASK_GROUPS = 32


class Windowed(Projected, Computed):
    """The sorted `rows`, with the columns of `added` from `folder`."""

    def __init__(
        self, rows: Source, events: Source, added: pa.Schema, rule: Any, folder: Path
    ) -> None:
        Computed.__init__(self, {**rows.fields, **fields_of(added)})
        Projected.__init__(self, rows, {name: name for name in rows.fields})
        self._events, self._rule = events, rule
        self._folder, self._files = folder, open_groups(folder)
        self._stored = {name: str(position) for position, name in enumerate(added.names)}

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        return self.take(group, names, np.arange(self.group_rows[group]))

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        own, others = self._apart(names)
        table = self.whole.take(group, others, rows) if others else None
        return self._joined(names, self._added(group, own, rows), table)

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        """The rows may have lists that are cut only a few at a time."""
        (own, others), start = self._apart(names), 0
        if not others:
            yield from super().stream(group, names, rows)
            return
        added = self._added(group, own, np.arange(self.group_rows[group]))
        for table in self.whole.stream(group, others, rows):
            part = slice(start, start := start + len(table))
            yield self._joined(names, {name: one[part] for name, one in added.items()}, table)

    def files(self) -> Sequence[FileSource]:
        return self._files.files()

    def row_bytes(self, names: Sequence[str]) -> float:
        own, others = self._apart(names)
        fields = [self.fields[name] for name in own]
        size: float = sum(one.dtype.itemsize for one in fields if _is_plain(one))
        if rest := [self._stored[one.path[0]] for one in fields if not _is_plain(one)]:
            size += self._files.row_bytes(rest) if any(self.group_rows) else 0
        return size + (self.whole.row_bytes(others) if others else 0)

    def identity(self) -> Any:
        return [self.whole.identity(), self._rule, self._events.identity()]

    def checksums(self, *, reads: bool = True) -> list[int]:
        own = self.whole.checksums(reads=reads)
        return own if self._events is self.whole else own + self._events.checksums(reads=reads)

    def version(self, names: Sequence[str]) -> Any:
        own, others = self._apart(names)
        added = [self._folder.name, [self._stored[name] for name in own]] if own else None
        return [self.whole.version(others) if others else None, added, list(names)]

    def _apart(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        own = [name for name in names if name in self._stored]
        return own, [name for name in names if name not in self._stored]

    def _added(self, group: int, names: Sequence[str], rows: HostArray) -> dict[str, pa.Array]:
        if not names:
            return {}
        table = self._files.take(group, [self._stored[name] for name in names], rows)
        return {
            name: decode(whole_array(column), self.stored_schema.field(name).type)
            for name, column in zip(names, table.columns, strict=True)
        }

    @staticmethod
    def _joined(names: Sequence[str], added: dict[str, pa.Array], rest: Any) -> pa.Table:
        return pa.table({name: added[name] if name in added else rest[name] for name in names})


def _is_plain(field: Any) -> bool:
    return len(field.shape) == 1 and not field.varies_in_size


def windowed(
    rows: Source,
    events: Source,
    keys: Keys,
    windows: Mapping[str, Window],
    outputs: Outputs,
    engine: EventEngine,
) -> Windowed:
    """`rows` and `events` are a `sorted_pair`, and `keys` are their `common_keys`.

    Each of `windows` gives all the `outputs`, with its own suffix. They all stop at the same time.
    """
    rule = [outputs.rule, [list(map(str, astuple(one))) for one in windows.values()]]
    added = pa.schema(one.with_name(one.name + end) for end in windows for one in outputs.schema)
    job = _Job(rows, events, keys, list(windows.values()), outputs)

    def write(folder: Path) -> None:
        with progress("Summing up windows", sum(rows.group_rows)) as bar:
            engine.map(partial(job.write, folder), job.tasks(), folder, bar)
        check_rows(sum(open_groups(folder).group_rows), sum(rows.group_rows))

    versions = [
        source.version(list(dict.fromkeys([*keys.names, *names])))
        for source, names in ((rows, outputs.row_names), (events, outputs.event_names))
    ]
    folder = engine.once(["windows", *versions, rows.group_rows, keys.names, rule], write)
    return Windowed(rows, events, added, rule, folder)


def last_time(events: Source, keys: Keys) -> Fraction | None:
    """The latest of their finite times, as `exact_moment` counts it, if there is one."""

    def latest(group: int) -> list[Any]:
        times = keys.times(events.read(group, keys.names[-1:]))
        times = times[np.isfinite(times)]
        return [times.max().item()] if len(times) else []

    found = [time for each in map_groups(events, latest).values() for time in each]
    return Fraction(max(found)) * tick(keys) if found else None


@dataclass(frozen=True)
class _Job:
    """A task writes the new columns for a run of the rows' groups."""

    rows: Source
    events: Source
    keys: Keys
    windows: list[Window]
    outputs: Outputs

    def tasks(self) -> list[range]:
        """A task starts at its first key's first event, so no two start with the same key."""
        count = len(self.rows.group_rows)
        runs = groupby(range(0, count, _TASK_GROUPS), partial(self._first_key, self.rows))
        starts = [next(run) for _, run in runs]
        return [range(start, stop) for start, stop in pairwise([*starts, count])] or [range(0)]

    def write(self, folder: Path, groups: range) -> None:
        kinds, names = self.outputs.schema.types * len(self.windows), self.outputs.row_names
        schema = pa.schema((str(at), encode(pa.nulls(0, one)).type) for at, one in enumerate(kinds))
        summarizers = self.outputs.over(self.events, len(self.windows))

        def tables() -> Iterator[pa.Table]:
            for group, (starts, stops) in zip(groups, self._spans(groups), strict=True):
                own = self.rows.read(group, names) if names else None
                each = zip(summarizers, starts, strict=True)
                arrays = [
                    one for summarize, firsts in each for one in summarize(own, firsts, stops)
                ]
                yield pa.table(list(map(encode, map(conform, arrays, kinds))), schema=schema)

        write_groups(folder / f"part-{groups.start:08}.parquet", schema, tables())

    def _spans(self, groups: range) -> Iterator[tuple[list[HostArray], HostArray]]:
        """For each group, where among all the events its windows start, and where they stop."""
        rows, events, count = self.rows, self.events, len(self.events.group_rows)
        if not groups:
            return
        key = self._first_key(rows, groups.start)
        start = max(0, bisect_left(range(count), key, key=partial(self._first_key, events)) - 1)
        skipped = sum(events.group_rows[:start])
        of_events = lru_cache(HELD_GROUPS)(partial(self._places, events))
        of_rows = lru_cache(1)(of_events if rows is events else partial(self._places, rows))

        def passed(
            end: Callable[[HostArray, Keys], HostArray],
        ) -> Iterator[tuple[HostArray, HostArray]]:
            ends = (end(of_rows(group), self.keys) for group in groups)
            return find_earlier(ends, map(of_events, range(start, count)))

        before_starts = [passed(one.starts) if one.length else None for one in self.windows]
        for key_starts, stops in passed(self.windows[0].stops):
            starts = [next(one)[1] if one else key_starts for one in before_starts]
            yield [firsts + skipped for firsts in starts], stops + skipped

    def _places(self, source: Source, group: int) -> HostArray:
        check_not_stopped()
        with located(source, group):
            return self.keys.places(source.read(group, self.keys.names))

    def _first_key(self, source: Source, group: int) -> list[int]:
        return list(self._places(source, group)[:2, 0].tolist())
