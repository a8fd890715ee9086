"""Subsets that take the whole log to decide: each key's last rows, the k-core, known labels.

The cache keeps one bit for each row. The rows themselves stay where they are, in their order.
"""

import json
import tempfile
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader.events.engine import EventEngine
from merlin.loader.events.lengths import Window
from merlin.loader.events.sorting import sorted_positions
from merlin.loader.kernels.events import peel
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import Source, map_groups
from merlin.loader.sources.views.keys import Keys
from merlin.loader.sources.views.subsets import Masked
from merlin.loader.sources.views.typed import Typed

_BITS, _COUNTS = "marks.bin", "counts.json"
_ZEROS = 2**24


class Marked(Masked):
    """The rows of `whole` whose bit in `folder` is `wanted`. Each group's bits start a byte."""

    def __init__(self, whole: Source, folder: Path, wanted: bool, rule: Any) -> None:
        self._marked, self._sizes = json.loads((folder / _COUNTS).read_text()), whole.group_rows
        marked = zip(self._marked, self._sizes, strict=True)
        super().__init__(whole, [count if wanted else rows - count for count, rows in marked])
        self._folder, self._wanted, self._how = folder, wanted, rule
        self._starts = list(accumulate((-(-rows // 8) for rows in whole.group_rows), initial=0))

    def version(self, names: Sequence[str]) -> Any:
        return [super().version(names), self._folder.name]

    def _mask(self, number: int) -> HostArray:
        start, stop = self._starts[number : number + 2]
        packed = np.fromfile(self._folder / _BITS, np.uint8, stop - start, offset=start)
        bits = np.unpackbits(packed)[: self._sizes[number]].view(bool)
        if len(packed) != stop - start or np.count_nonzero(bits) != self._marked[number]:
            raise OSError(f"{self._folder} is damaged. Delete it, and it will be made again.")
        return bits if self._wanted else ~bits

    def _rule(self) -> Any:
        return [self._how, self._wanted]


def split_last(log: Typed, keys: Keys, n: int, engine: EventEngine) -> tuple[Source, Source]:
    rule = ["last", n, keys.by, keys.order_by]
    folder = _marks(log, keys.names, rule, engine, partial(_mark_last, log, keys, n, engine))
    return Marked(log.whole, folder, False, rule), Marked(log.whole, folder, True, rule)


def k_core(log: Typed, columns: Sequence[str], k: int, engine: EventEngine) -> Source:
    columns = sorted(columns)
    each, rule = [Keys.of(log.fields, name) for name in columns], ["core", k, columns]
    folder = _marks(log, columns, rule, engine, partial(_mark_rare, log, each, k, engine))
    return Marked(log.whole, folder, False, rule)


def without_open_windows(
    rows: Source,
    keys: Keys,
    window: Window,
    until: Callable[[], Fraction],
    rule: Any,
    version: Any,
    engine: EventEngine,
) -> Source:
    """The rows whose window ahead is over at `until()`, which `rule` and `version` decide."""

    def mark(flags: HostArray, _: Path) -> None:
        starts, moment = list(accumulate(rows.group_rows, initial=0)), until()

        def mark_group(group: int) -> None:
            times = keys.times(rows.read(group, keys.names[-1:]))
            flags[starts[group] : starts[group + 1]] = window.ends_by(times, moment, keys)

        map_groups(rows, mark_group)

    folder = _marks(rows, keys.names[-1:], [rule, keys.kinds, version], engine, mark)
    return Marked(rows, folder, True, rule)


def _marks(
    log: Source,
    names: Sequence[str],
    rule: Any,
    engine: EventEngine,
    mark: Callable[[HostArray, Path], None],
) -> Path:
    """The folder with the bits that `mark(flags, scratch)` sets, from the columns `names`."""

    def build(folder: Path) -> None:
        counts = []
        with tempfile.TemporaryDirectory(dir=folder) as scratch, open(folder / _BITS, "wb") as file:
            flags = _zeros_on_disk(sum(log.group_rows), bool, Path(scratch))
            mark(flags, Path(scratch))
            for start, stop in pairwise(accumulate(log.group_rows, initial=0)):
                file.write(np.packbits(flags[start:stop]).tobytes())
                counts.append(int(np.count_nonzero(flags[start:stop])))
        (folder / _COUNTS).write_text(json.dumps(counts))

    return engine.once([rule, log.version(names), log.group_rows], build)


def _mark_last(
    log: Typed, keys: Keys, n: int, engine: EventEngine, flags: HostArray, scratch: Path
) -> None:
    def mark(stops: HostArray) -> None:
        """`stops` are where keys end. Those that reach back more than `n` rows give `n`."""
        stops = stops[stops > n]
        stops = stops[(hashes[:, stops - 1] == hashes[:, stops - 1 - n]).all(axis=0)]
        if len(stops):
            flags[positions[stops[:, None] - 1 - np.arange(n)]] = True

    n = min(n, len(flags))
    hashes, positions = np.empty((2, 0), np.uint64), np.empty(0, np.int64)
    for more_hashes, more_positions in sorted_positions(log, keys, engine, scratch):
        # Only the last key can go on, and only its last `n + 1` rows matter.
        tail = hashes[:, -n - 1 :]
        start = len(positions) - np.count_nonzero((tail == tail[:, -1:]).all(axis=0))
        hashes = np.concatenate([hashes[:, start:], more_hashes], axis=1)
        positions = np.concatenate([positions[start:], more_positions])
        mark(np.flatnonzero(np.diff(hashes).any(axis=0)) + 1)
    mark(np.array([len(positions)]))


def _mark_rare(
    log: Typed, each: Sequence[Keys], k: int, engine: EventEngine, flags: HostArray, scratch: Path
) -> None:
    """Sorting by each column numbers its values and lists their rows, which `peel` then walks."""
    size = len(each) * len(flags)
    dtype = np.uint32 if size < 2**32 else np.int64
    values = _zeros_on_disk(size, dtype, scratch).reshape(len(each), len(flags))
    members = _zeros_on_disk(size, dtype, scratch)
    starts, seen, numbered = [], 0, 0
    for column, keys in enumerate(each):
        last = None
        for hashes, positions in sorted_positions(log, keys, engine, scratch):
            before = ~hashes[:, :1] if last is None else last
            is_new, last = np.diff(hashes, prepend=before).any(axis=0), hashes[:, -1:]
            values[column, positions] = np.cumsum(is_new) + (numbered - 1)
            starts.append(np.flatnonzero(is_new) + seen)
            members[seen : (seen := seen + len(positions))] = positions
            numbered += len(starts[-1])
    peel(values, members, np.concatenate([*starts, [seen]]), min(k, size + 1), flags)


def _zeros_on_disk(count: int, dtype: DTypeLike, folder: Path) -> HostArray:
    """An array that the system can page out."""
    size = max(1, count) * np.dtype(dtype).itemsize
    with tempfile.TemporaryFile(dir=folder) as file:
        # Written out, since a full disk under a mapped file with holes would kill the process.
        for start in range(0, size, _ZEROS):
            file.write(bytes(min(_ZEROS, size - start)))
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+"))[:count]
