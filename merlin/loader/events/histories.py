"""Every row of a log, with lists of its key's earlier events."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from merlin.loader.events.engine import EventEngine, progress
from merlin.loader.events.lists import Lists, write_spans
from merlin.loader.events.pairs import common_keys, sorted_pair
from merlin.loader.kernels.events import find_earlier
from merlin.loader.kernels.memory import HostArray
from merlin.loader.progress import Bar
from merlin.loader.sources.source import Pooled, Source, located
from merlin.loader.sources.views.filters import Filters
from merlin.loader.sources.views.keys import Keys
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

    def overlap(self, name: str) -> float:
        return self._rows.overlap(name) if name in self._earlier_lists else super().overlap(name)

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
    common = common_keys(log, other, keys)
    rows, events = sorted_pair(log, names, other, list(lists.values()), keys, where, engine)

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
