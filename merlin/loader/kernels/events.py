"""Loops over event logs: sort them, find rows' earlier events, peel a k-core, and fill quotas.

A *place* is where an event sorts: a column of four uint64, which are the two halves of its key's
hash, its time, and a number that breaks ties. All of these trust their indices.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from merlin.loader.kernels.compiler import inline, kernel, prefetch, stand_in
from merlin.loader.kernels.gather import expand_spans
from merlin.loader.kernels.memory import HostArray, empty


def deal(chunks: Sequence[HostArray], parts: HostArray, counts: HostArray) -> HostArray:
    """The values of `chunks` in a stable sort by their `parts`, of which there are `counts`."""
    out, cursors, start = empty(parts.shape, chunks[0].dtype), np.cumsum(counts) - counts, 0
    for values in chunks:
        _deal(values, parts[start : (start := start + len(values))], cursors, out)
    return out


@kernel
def _deal(values: HostArray, parts: HostArray, cursors: HostArray, out: HostArray) -> None:
    for row in range(len(values)):
        at = cursors[parts[row]]
        # There are too many parts for the processor to see where each goes on.
        prefetch(np.int64(out.ctypes.data) + at * out.itemsize + 64)
        out[np.uint64(at)], cursors[parts[row]] = values[row], at + 1


@stand_in(_deal)
def _deal_in_numpy(values: HostArray, parts: HostArray, cursors: HostArray, out: HostArray) -> None:
    counts = np.bincount(parts.astype(np.intp), minlength=len(cursors))
    places = expand_spans(cursors, np.append(0, counts.cumsum()))
    out[places] = values[np.argsort(parts, kind="stable")]
    cursors += counts


def sort_places(places: HostArray) -> HostArray:
    """The order that sorts `places`, of which there are some. It takes linear time if each key's
    events already come in order, as they do in most logs."""
    rows, least = places.shape[1], places[0].min()
    span = int(places[0].max() - least)
    shift = max(0, span.bit_length() - rows.bit_length() + 1)
    order, spare = empty((2, rows), np.int64)
    ends = np.zeros((span >> shift) + 1, np.int64)
    _sort(places, _by_time(places, spare), least, np.uint64(shift), ends, order)
    return np.asarray(order)


def _by_time(places: HostArray, out: HostArray) -> HostArray:
    """An order in which each key's events are all but sorted, so that few are left to merge.

    If the log's own is not, as after a sort by another key, NumPy sorts the leading bits of the
    times and the ties. Each row's position rides in the lowest bits.
    """
    times, out[:] = places[2], np.arange(len(out))
    if np.count_nonzero(times[1:] < times[:-1]) <= len(times) // 256:
        return out
    words, room = out.view(np.uint64), 64
    position_bits = len(out).bit_length()
    for part in places[2:]:
        part = part - part.min()
        bits = int(part.max()).bit_length()
        if kept := min(bits, room - position_bits):
            room -= kept
            part >>= np.uint64(bits - kept)
            part <<= np.uint64(room)
            words |= part
    words.sort()
    words &= np.uint64(2**position_bits - 1)
    return out


@kernel
def _sort(
    places: HostArray,
    spare: HostArray,
    least: np.uint64,
    shift: np.uint64,
    ends: HostArray,
    order: HostArray,
) -> None:
    """Counts the rows into buckets, of about one key each, and merge-sorts those that need it.

    They are taken in the order of `spare`, which is then written over.
    """
    for row in range(len(order)):
        ends[(places[0, row] - least) >> shift] += 1
        order[row] = -1
    total, unsorted = 0, np.zeros(len(ends), np.bool_)
    for bucket in range(len(ends)):
        ends[bucket], total = total, total + ends[bucket]
    for row in spare:
        target = (places[0, row] - least) >> shift
        at = ends[target]
        # Compared now, while the key's last row is still in the processor's cache.
        if at and order[at - 1] >= 0 and _precedes(places, row, places, order[at - 1]):
            unsorted[target] = True
        order[at], ends[target] = row, at + 1
    for mixed in np.flatnonzero(unsorted):
        start, stop, width = ends[mixed - 1] if mixed else 0, ends[mixed], 1
        while width < stop - start:
            for low in range(start, stop - width, 2 * width):
                _merge_runs(places, order, spare, low, low + width, min(low + 2 * width, stop))
            width *= 2


@stand_in(_sort)
def _sort_in_numpy(places: HostArray, order: HostArray) -> None:
    order[:] = np.lexsort(places[::-1])


@inline
def _merge_runs(
    places: HostArray, order: HostArray, spare: HostArray, low: int, middle: int, high: int
) -> None:
    if _precedes(places, order[middle - 1], places, order[middle]):
        return
    for at in range(low, middle):
        spare[at] = order[at]
    left, right = low, middle
    while left < middle:
        at = left + right - middle
        if right < high and _precedes(places, order[right], places, spare[left]):
            order[at] = order[right]
            right += 1
        else:
            order[at] = spare[left]
            left += 1


def find_earlier(
    rows: Iterable[HostArray], events: Iterator[HostArray]
) -> Iterator[tuple[HostArray, HostArray]]:
    """Merge two sorted streams of places.

    For each array of `rows`, yields `(firsts, stops)`: counted from the stream's start, the events
    `firsts[i]:stops[i]` have the key of row `i` and sort before it.
    """
    held, at, base, ended = np.empty((4, 0), np.uint64), 0, 0, False
    run = np.zeros(3, np.uint64)  # The key of the last event passed, and its first event.
    for places in rows:
        spans, row = np.empty((2, places.shape[1]), np.int64), 0
        while True:
            row, at = _merge(places, row, held, at, base, ended, run, spans)
            if row == places.shape[1]:
                break
            if (following := next(events, None)) is None:
                ended = True
            else:
                held, at, base = following, 0, base + held.shape[1]
        yield spans[0], spans[1]


@inline
def _precedes(events: HostArray, at: int, rows: HostArray, row: int) -> bool:
    one, other = np.uint64(at), np.uint64(row)  # Which spares the tests for negative indices.
    for part in range(4):
        if events[part, one] != rows[part, other]:
            return bool(events[part, one] < rows[part, other])
    return False


@kernel
def _merge(
    rows: HostArray,
    row: int,
    events: HostArray,
    at: int,
    base: int,
    ended: bool,
    run: HostArray,
    spans: HostArray,
) -> tuple[int, int]:
    """Go on from `row` and event `at` until the rows end, or more events are needed."""
    while row < rows.shape[1]:
        while at < events.shape[1] and _precedes(events, at, rows, row):
            if events[0, at] != run[0] or events[1, at] != run[1]:
                run[0], run[1], run[2] = events[0, at], events[1, at], base + at
            at += 1
        if at == events.shape[1] and not ended:
            break
        same_key = rows[0, row] == run[0] and rows[1, row] == run[1]
        spans[0, row] = np.int64(run[2]) if same_key else base + at
        spans[1, row] = base + at
        row += 1
    return row, at


@stand_in(_merge)
def _merge_in_numpy(
    rows: HostArray,
    row: int,
    events: HostArray,
    at: int,
    base: int,
    ended: bool,
    run: HostArray,
    spans: HostArray,
) -> tuple[int, int]:
    def as_text(places: HostArray) -> HostArray:
        return np.ascontiguousarray(places.T, ">u8").view(f"S{8 * len(places)}").ravel()

    if row == rows.shape[1]:
        return row, at
    stops = np.maximum(as_text(events).searchsorted(as_text(rows[:, row:])), at)
    # Column 0 stands for the events that were passed before this call.
    keys = np.column_stack([run[:2], events[:2, at : stops[-1]]])
    firsts = np.arange(base + at - 1, base + stops[-1])
    firsts[1:] *= (keys[:, 1:] != keys[:, :-1]).any(axis=0)
    firsts[0] = run[2]
    firsts = np.maximum.accumulate(firsts)
    run[:2], run[2] = keys[:, -1], firsts[-1]
    known = stops if ended else stops[stops < events.shape[1]]
    done = slice(row, row + len(known))
    same_key = (keys[:, known - at] == rows[:2, done]).all(axis=0)
    spans[:, done] = np.where(same_key, firsts[known - at], base + known), base + known
    return done.stop, int(stops[-1])


@kernel
def peel(values: HostArray, members: HostArray, starts: HostArray, k: int, gone: HostArray) -> None:
    """Mark rows as `gone` until every value that is left has `k` rows, in linear time.

    `values[:, row]` numbers a row's values, and value `v` has the rows
    `members[starts[v]:starts[v + 1]]`.
    """
    counts = starts[1:] - starts[:-1]
    rare, waiting = np.empty(len(counts), np.int64), 0
    for value in range(len(counts)):
        if counts[value] < k:
            rare[waiting] = value
            waiting += 1
    while waiting:
        waiting -= 1
        for member in range(starts[rare[waiting]], starts[rare[waiting] + 1]):
            row = members[member]
            if gone[row]:
                continue
            gone[row] = True
            for column in range(len(values)):
                other = values[column, row]
                counts[other] -= 1
                if counts[other] == k - 1:
                    rare[waiting] = other
                    waiting += 1


@kernel
def fill_quotas(order: HostArray, classes: HostArray, quotas: HostArray, kept: HostArray) -> None:
    """Go through the rows in `order`, and keep each while its class has some of `quotas` left."""
    for row in order:
        kept[row] = quotas[classes[row]] > 0
        quotas[classes[row]] -= 1
