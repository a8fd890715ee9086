"""One row for each key of a log, or for each of its sessions, with the events as lists."""

import decimal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.events.engine import EventEngine, progress
from merlin.loader.events.lengths import Length, exact_length, tick
from merlin.loader.events.lists import Block, Lists, write_spans
from merlin.loader.events.sorting import sorted_log
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import Source, located
from merlin.loader.sources.views.keys import Keys
from merlin.loader.sources.views.typed import Typed


class Sequences(Lists):
    def __init__(
        self, events: Source, keys: Keys, names: Sequence[str], folder: Path, length: int, rule: Any
    ) -> None:
        lists = {name: name for name in names if name not in keys.by}
        others = {name: events.fields[name] for name in keys.by}
        super().__init__(others, lists, events, folder, length)
        self._rule = rule

    def row_bytes(self, names: Sequence[str]) -> float:
        keys = [name for name in names if name not in self._lists]
        return super().row_bytes(names) + (self._events.row_bytes(keys) if keys else 0)

    def identity(self) -> Any:
        return [self._events.identity(), self._rule, self._length]

    def _others(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        return self._fetch(names, self._spans_of(group, rows)[1] - 1)


def sequences(
    log: Typed,
    names: Sequence[str],
    keys: Keys,
    min_length: int,
    max_length: int,
    gap: Length | None,
    engine: EventEngine,
) -> Source:
    pause = None if gap is None else _in_units(gap, keys)
    events = sorted_log(log, keys, names, engine)

    def blocks() -> Iterator[Block]:
        first = np.zeros(1, np.int64)  # Of the sequence that has not ended yet.
        for group, stops in enumerate(_ends(events, keys, pause)):
            bounds = np.concatenate([first, stops])
            kept, first = np.diff(bounds) >= min_length, bounds[-1:]
            yield group, bounds[:-1][kept], stops[kept]

    rule = ["sequences", min_length, pause]
    settings = [rule, events.version(keys.names), events.group_rows]
    folder = engine.once(settings, lambda draft: write_spans(blocks(), draft))
    return Sequences(events, keys, names, folder, max_length, rule)


def _ends(events: Source, keys: Keys, pause: float | None) -> Iterator[HostArray]:
    """For each group, the positions before which a sequence is then known to end."""
    total, seen = sum(events.group_rows), 0
    if pause is not None and keys.decimals is not None:
        pause = min(int(decimal.Decimal(str(pause)).scaleb(keys.decimals)), 2**64 - 1)
    previous: list[pa.Table] = []  # The last row of the group before.
    with progress("Finding sequences", total, len(events.group_rows)) as bar:
        for group, rows in enumerate(events.group_rows):
            with located(events, group):
                table = pa.concat_tables([*previous, events.read(group, keys.names)])
            places = keys.places(table)
            breaks = np.diff(places[:2]).any(axis=0)
            if pause is not None:
                times = keys.times(table)
                # Unlike integers themselves, their places cannot overflow when subtracted.
                breaks |= np.diff(times if times.dtype.kind == "f" else places[2]) > pause
            ends = np.flatnonzero(breaks) + (seen + 1 - len(previous))
            seen, previous = seen + rows, [table[-1:]]
            yield np.append(ends, total) if seen == total else ends
            bar.update()


def _in_units(gap: Length, keys: Keys) -> float:
    """`gap` as a difference between the numbers that stand for the times."""
    kind, size = keys.kinds[-1], exact_length("gap", gap, keys)
    is_whole = pa.types.is_temporal(kind) or pa.types.is_integer(kind)
    return min(size // tick(keys), 2**64 - 1) if is_whole else float(size)
