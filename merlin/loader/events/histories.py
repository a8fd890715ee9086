"""Every row of a log, with lists of its key's earlier events."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from merlin.loader.arrow.fields import Field
from merlin.loader.arrow.widen import merge_fields
from merlin.loader.events.engine import EventEngine, progress
from merlin.loader.events.lists import Lists, write_spans
from merlin.loader.events.sorting import sorted_log
from merlin.loader.kernels.events import find_earlier
from merlin.loader.kernels.memory import HostArray
from merlin.loader.progress import Bar
from merlin.loader.sources.source import Pooled, Source, located
from merlin.loader.sources.specs import comparable_kinds
from merlin.loader.sources.views.filters import Filters
from merlin.loader.sources.views.keys import Keys
from merlin.loader.sources.views.subsets import Filtered
from merlin.loader.sources.views.typed import Typed
from merlin.loader.threads import stream_in_threads


class Histories(Lists):
    """The sorted `rows`, in the same order, with lists of `events`."""

    def __init__(
        self,
        rows: Source,
        lists: Mapping[str, str],
        events: Source,
        folder: Path,
        length: int,
        strict: bool,
    ) -> None:
        super().__init__(rows.fields, lists, events, folder, length)
        self._rows, self._strict = rows, strict
        has_pools = any(leaf.has_pools for leaf in rows.innermost_leaves())
        self._earlier_lists = {
            name for name, field in rows.fields.items() if has_pools and len(field.shape) > 1
        }
        self.sorted_by, self.origin_limit = rows.sorted_by, rows.origin_limit

    def origins(self, group: int) -> HostArray:
        _, number, start, stop = self._pieces[group]
        return self._rows.origins(number)[start:stop]

    def row_bytes(self, names: Sequence[str]) -> float:
        others = [name for name in names if name not in self._lists]
        return super().row_bytes(names) + (self._rows.row_bytes(others) if others else 0)

    def identity(self) -> Any:
        rule = ["history", sorted(self._lists.values()), self._length, self._strict]
        return [self._rows.identity(), rule, self._events.identity()]

    def checksums(self, *, reads: bool = True) -> list[int]:
        return self._rows.checksums(reads=reads) + super().checksums(reads=reads)

    def version(self, names: Sequence[str]) -> Any:
        others = [name for name in names if name not in self._lists]
        return [super().version(names), self._rows.version(others) if others else None]

    def take_pooled(self, group: int, names: Sequence[str], rows: HostArray) -> dict[str, Pooled]:
        """With the lists of earlier calls by the same key, which were not stored either."""
        found = super().take_pooled(group, names, rows)
        if earlier := [name for name in names if name in self._earlier_lists]:
            _, number, start, _ = self._pieces[group]
            found |= self._rows.resolve(number).innermost().take(rows + start).pooled(earlier)
        return found

    def _others(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        return self._rows.take(self._pieces[group][1], names, rows)


def histories(
    log: Typed,
    names: Sequence[str],
    lists: Mapping[str, str],
    keys: Keys,
    length: int,
    *,
    where: Filters | None,
    other: Typed | None,
    strict: bool,
    engine: EventEngine,
) -> Source:
    """The columns `names` of `log`, with `lists` of the events in `other`, or else of its own."""
    needed = [*lists.values(), *(where.names if where else ())]
    kinds = comparable_kinds((other or log).fields, where.names) if where else {}
    if other is None:
        events = rows = sorted_log(log, keys, [*names, *needed], engine)
        common = keys
    else:
        theirs = Keys.timed(other, keys.by, keys.names[-1])
        common = keys
        if any(other.group_rows) and any(log.group_rows):
            common = _common_keys(keys, theirs).scaled_for(log, other)
        rows = sorted_log(log, keys, names, engine)
        events = sorted_log(other, theirs, needed, engine)
    if where:
        events = Filtered(events, where, kinds)

    def places(of_rows: bool, group: int) -> HostArray:
        source = rows if of_rows else events
        with located(source, group):
            ties: HostArray | int = 0
            if not strict:  # Another data set's events all come before a row of their time.
                ties = source.origins(group) if other is None else int(of_rows)
            return common.places(source.read(group, keys.names), ties)

    # A log's own events are mostly the group that was just read as rows.
    latest: dict[int, HostArray] = {}

    def probes(bar: Bar) -> Generator[HostArray, None, None]:
        groups = range(len(rows.group_rows))
        for group, found in enumerate(
            stream_in_threads(partial(places, True), groups, engine.threads)
        ):
            latest.clear()
            latest[group] = found
            yield found
            bar.update()

    def earlier() -> Generator[HostArray, None, None]:
        groups = range(len(events.group_rows))
        if events is not rows:
            yield from stream_in_threads(partial(places, False), groups, engine.threads)
        else:
            yield from (latest[one] if one in latest else places(True, one) for one in groups)

    def write(draft: Path) -> None:
        bar = progress("Finding histories", sum(rows.group_rows), len(rows.group_rows))
        with bar, closing(probes(bar)) as ours, closing(earlier()) as theirs:
            spans = find_earlier(ours, theirs)
            write_spans(((group, *both) for group, both in enumerate(spans)), draft)

    versions = [rows.version(keys.names), rows.group_rows, events.version(keys.names)]
    settings = ["histories", *versions, other is None, strict]
    folder = engine.once(settings, write)
    return Histories(rows, lists, events, folder, length, strict)


def _common_keys(ours: Keys, theirs: Keys) -> Keys:
    """Keys that compare the times of both. Only keys of one type, or integers, hash alike."""
    kinds = []
    for name, one, other in zip(ours.names, ours.kinds, theirs.kinds, strict=True):
        if name == ours.order_by and _is_day_and_time(one, other):
            kinds.append(pa.date32())  # As midnight, a day's total would come before its rows.
            continue
        field = merge_fields([("", {name: Field(one)}), ("", {name: Field(other)})])[name]
        alike = one == other or (pa.types.is_integer(one) and pa.types.is_integer(other))
        if field.conflict or not (alike or name == ours.order_by):
            raise TypeError(
                f"Column {name!r} is {one} in the rows but {other} in events. Give both one type, "
                f"with dtypes={{{name!r}: ...}}."
            )
        kinds.append(field.arrow_type)
    return replace(ours, kinds=tuple(kinds))


def _is_day_and_time(*kinds: pa.DataType) -> bool:
    return any(map(pa.types.is_date, kinds)) and any(map(pa.types.is_timestamp, kinds))
