"""One row for each key of a log, or for each of its sessions, with the events as lists."""

import decimal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrow.fields import is_list
from merlin.loader.arrow.nested import items_of, whole_array
from merlin.loader.events.cached_rows import encode
from merlin.loader.events.engine import EventEngine, progress
from merlin.loader.events.lengths import Length, exact_length, tick
from merlin.loader.events.lists import Block, Lists, write_spans
from merlin.loader.events.sorting import sorted_log
from merlin.loader.kernels.gather import expand_spans
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import Source, located
from merlin.loader.sources.views.keys import Keys
from merlin.loader.sources.views.typed import Typed


class Sequences(Lists):
    """The columns `singles` have one value for a whole sequence."""

    def __init__(
        self,
        events: Source,
        singles: Sequence[str],
        names: Sequence[str],
        folder: Path,
        length: int,
        rule: Any,
    ) -> None:
        lists = {name: name for name in names if name not in singles}
        others = {name: events.fields[name] for name in singles}
        super().__init__(others, lists, events, folder, length)
        self._rule = rule

    def row_bytes(self, names: Sequence[str]) -> float:
        singles = [name for name in names if name not in self._lists]
        return super().row_bytes(names) + (self._events.row_bytes(singles) if singles else 0)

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
    constants: Sequence[str],
    stride: int | None,
    engine: EventEngine,
) -> Source:
    pause = None if gap is None else _in_units(gap, keys)
    events = sorted_log(log, keys, names, engine)

    def blocks() -> Iterator[Block]:
        first = np.zeros(1, np.int64)  # Of the sequence that has not ended yet.
        for group, stops in enumerate(_ends(events, keys, pause, constants)):
            bounds = np.concatenate([first, stops])
            firsts, first = bounds[:-1], bounds[-1:]
            if stride:
                firsts, stops = _windows(firsts, stops, max_length, stride)
            kept = stops - firsts >= min_length
            yield group, firsts[kept], stops[kept]

    rule: list[Any] = ["sequences", min_length, pause]
    if constants or stride:  # Saved loader states have the shorter rule.
        rule += [sorted(constants), stride and [max_length, stride]]
    settings = [rule, events.version([*keys.names, *constants]), events.group_rows]
    folder = engine.once(settings, lambda draft: write_spans(blocks(), draft))
    return Sequences(events, [*keys.by, *constants], names, folder, max_length, rule)


def _windows(
    firsts: HostArray, stops: HostArray, length: int, stride: int
) -> tuple[HostArray, HostArray]:
    """They step back from each sequence's end, so that the one which serving would see is whole."""
    earlier = -(-np.maximum(stops - firsts - length, 0) // stride)
    counts = earlier + 1
    turns = expand_spans(-earlier, np.concatenate([[0], np.cumsum(counts)]))
    ends = np.repeat(stops, counts) + turns * stride
    return np.maximum(np.repeat(firsts, counts), ends - length), ends


def _ends(
    events: Source, keys: Keys, pause: float | None, constants: Sequence[str]
) -> Iterator[HostArray]:
    """For each group, the positions before which a sequence is then known to end."""
    total, seen = sum(events.group_rows), 0
    names = list(dict.fromkeys([*keys.names, *constants]))
    if pause is not None and keys.decimals is not None:
        pause = min(int(decimal.Decimal(str(pause)).scaleb(keys.decimals)), 2**64 - 1)
    previous: list[pa.Table] = []  # The last row of the group before.
    with progress("Finding sequences", total, len(events.group_rows)) as bar:
        for group, rows in enumerate(events.group_rows):
            with located(events, group):
                table = pa.concat_tables([*previous, events.read(group, names)])
            places = keys.places(table)
            breaks = np.asarray(np.diff(places[:2]).any(axis=0))
            if pause is not None:
                times = keys.times(table)
                # Unlike integers themselves, their places cannot overflow when subtracted.
                breaks |= np.diff(times if times.dtype.kind == "f" else places[2]) > pause
            for name in constants:
                _check_constant(table, name, keys, breaks)
            ends = np.flatnonzero(breaks) + (seen + 1 - len(previous))
            seen, previous = seen + rows, [table[-1:]]
            yield np.append(ends, total) if seen == total else ends
            bar.update()


def _check_constant(table: pa.Table, name: str, keys: Keys, breaks: HostArray) -> None:
    values = encode(whole_array(table[name]))  # As bits, so that NaN equals NaN.
    if (varies := _differ(values[:-1], values[1:]) & ~breaks).any():
        (key,) = table.select(keys.by).slice(int(varies.argmax()), 1).to_pylist()
        raise ValueError(
            f"Column {name!r} is among constants, but varies within the sequence of {key}. Leave "
            "it out of constants to have it as a list, or add it to by."
        )


def _differ(one: pa.Array, other: pa.Array) -> HostArray:
    """Row by row. A null equals a null, and Arrow itself cannot compare lists."""
    sizes = map(pc.list_value_length, (one, other)) if is_list(one.type) else (one, other)
    unequal = pc.coalesce(pc.not_equal(*sizes), pc.xor(one.is_null(), other.is_null()))
    found = np.array(unequal)
    if is_list(one.type):
        rows = np.flatnonzero(~found)
        one, other = one.take(rows), other.take(rows)
        owners = rows[pc.list_parent_indices(one).to_numpy()]
        found[owners[_differ(items_of(one), items_of(other))]] = True
    return found


def _in_units(gap: Length, keys: Keys) -> float:
    """`gap` as a difference between the numbers that stand for the times."""
    kind, size = keys.kinds[-1], exact_length("gap", gap, keys)
    is_whole = pa.types.is_temporal(kind) or pa.types.is_integer(kind)
    return min(size // tick(keys), 2**64 - 1) if is_whole else float(size)
