"""Deals rows of known lengths into batches that hold only so many items.

Saved loader states depend on these exact results.
"""

from bisect import bisect_left

import numpy as np

from merlin.loader.kernels.compiler import kernel, stand_in
from merlin.loader.kernels.gather import expand_spans
from merlin.loader.kernels.hashing import permutation, shuffle_spans
from merlin.loader.kernels.memory import HostArray, empty

_BITS = 31
"""A batch's *load* is its items and then, in so many bits, its number, which settles ties."""
_BATCH = (1 << _BITS) - 1
_STRETCHES = 256
"""Rows are placed a stretch at a time. Shorter ones mix a batch no better, and miss the cache."""


def deal_rows(
    lengths: HostArray, counts: HostArray, batches: int, most_rows: int, most_items: int
) -> tuple[HostArray, HostArray] | None:
    """Give `counts[i]` rows of the falling `lengths[i]` each to the batch with the fewest items.

    Returns the batch of each row and the rows of each batch, or None if they do not fit.
    """
    chosen, sizes = empty((int(counts.sum()),), np.uint32), np.zeros(batches, np.int64)
    kinds, most_rows = np.count_nonzero(lengths), min(most_rows, len(chosen))
    loads = np.arange(batches)
    fits = _deal(lengths[:kinds], counts[:kinds], most_rows, most_items, loads, chosen, sizes)
    if fits and kinds < len(lengths):  # The batches take empty rows in turn, or one would get all.
        loads = np.sort((np.sign(sizes) << _BITS | np.arange(batches))[sizes < most_rows])
        left = chosen[sizes.sum() :]
        fits = _deal(np.ones(1, np.int64), counts[kinds:], most_rows, most_rows, loads, left, sizes)
    return (chosen, sizes) if fits else None


@kernel
def _deal(
    lengths: HostArray,
    counts: HostArray,
    most_rows: int,
    most_items: int,
    loads: HostArray,
    chosen: HostArray,
    sizes: HostArray,
) -> bool:
    """Rows of one length leave the batches in the order that they found them in. So two queues do
    for a heap: the rising `loads` that still wait for such a row, and a ring of the others.
    """
    mask = 1
    while mask < len(sizes):
        mask += mask + 1
    ring, first, row = np.empty(mask + 1, np.int64), 0, 0
    for kind in range(len(lengths)):
        step, end, head, tail = lengths[kind] << _BITS, row + counts[kind], 0, 0
        while row < end:
            is_waiting = first < len(loads) and (head == tail or loads[first] < ring[head & mask])
            if is_waiting:
                load, first = loads[first] + step, first + 1
            elif head < tail:
                load, head = ring[head & mask] + step, head + 1
            else:
                return False
            if load >> _BITS > most_items:
                return False
            chosen[row], row = load & _BATCH, row + 1
            sizes[load & _BATCH] += 1
            if sizes[load & _BATCH] < most_rows:
                ring[tail & mask], tail = load, tail + 1
            if is_waiting and first == len(loads) and head < tail:
                # From now on they only take turns. Skip the rounds in which none reaches a limit.
                room = (most_items - (ring[(tail - 1) & mask] >> _BITS)) // lengths[kind]
                rounds = min((end - row) // (tail - head), room)
                for at in range(head, tail):
                    rounds = min(rounds, most_rows - 1 - sizes[ring[at & mask] & _BATCH])
                for at in range(head, tail if rounds else head):
                    chosen[row + at - head] = ring[at & mask] & _BATCH
                    sizes[ring[at & mask] & _BATCH] += rounds
                    ring[at & mask] += rounds * step
                for at in range(row + tail - head, row + rounds * (tail - head)):
                    chosen[np.uint64(at)] = chosen[np.uint64(at - (tail - head))]
                row += rounds * (tail - head)
        # Merge the ring into the queue, in the room that its batches have left at the front.
        start = place = first - (tail - head)
        while head < tail:
            if first < len(loads) and loads[first] < ring[head & mask]:
                loads[place], first = loads[first], first + 1
            else:
                loads[place], head = ring[head & mask], head + 1
            place += 1
        first = start
    return True


@stand_in(_deal)
def _deal_in_numpy(
    lengths: HostArray,
    counts: HostArray,
    most_rows: int,
    most_items: int,
    loads: HostArray,
    chosen: HostArray,
    sizes: HostArray,
) -> bool:
    row = 0
    for length, count in zip(lengths.tolist(), counts.tolist(), strict=True):
        room = most_rows - sizes[loads & _BATCH]
        turns = _least_loads(loads, room, length, most_items, count)
        if len(turns) < count or (turns[-1] >> _BITS) + length > most_items:
            return False
        chosen[row : (row := row + count)] = turns & _BATCH
        given = np.bincount(turns & _BATCH, minlength=len(sizes))
        loads = loads + (given[loads & _BATCH] * length << _BITS)
        sizes += given
    return True


def _least_loads(
    loads: HostArray, room: HostArray, length: int, most_items: int, count: int
) -> HostArray:
    """The first `count` of those that the batches pass through, as they take rows of `length`."""
    levels = (loads >> _BITS) // length

    def rows_below(level: int) -> HostArray:
        rows: HostArray = np.minimum(np.maximum(level - levels, 0), room)
        return rows

    enough = bisect_left(range(most_items // length), count, key=lambda at: rows_below(at).sum())
    rows = rows_below(enough)
    taken = expand_spans(np.zeros_like(rows), np.append(0, rows.cumsum()))
    return np.sort(loads.repeat(rows) + (taken * length << _BITS))[:count]


def place_rows(
    lengths: HostArray,
    kinds: HostArray,
    counts: HostArray,
    chosen: HostArray,
    starts: HostArray,
    key: int,
) -> HostArray:
    """A random place for each row of these uint32 `lengths`, which have the kinds `kinds[lengths]`.

    The rows of a kind share out the batches that `deal_rows` has `chosen` for its `counts` rows,
    which are shuffled here. A batch's places begin at its `starts`.
    """
    bounds, places = np.append(0, np.cumsum(counts)), empty((len(lengths),), np.uint32)
    shuffle_spans(chosen, bounds, key)
    order, size = permutation(_STRETCHES, key ^ 1), -(-len(lengths) // _STRETCHES)
    turns, cursors = bounds.astype(np.uint32), starts.astype(np.uint32)
    _place(order.astype(np.int64) * size, size, lengths, kinds, turns, chosen, cursors, places)
    return places


@kernel
def _place(
    firsts: HostArray,
    size: int,
    lengths: HostArray,
    kinds: HostArray,
    turns: HostArray,
    chosen: HostArray,
    cursors: HostArray,
    places: HostArray,
) -> None:
    """As one loop it takes twice as long, since each store's address then comes late."""
    for first in firsts:
        own = places[first : first + size]
        for row, length in enumerate(lengths[first : first + size]):
            turn = turns[kinds[length]]
            own[row], turns[kinds[length]] = chosen[turn], turn + 1
        for row, batch in enumerate(own):
            own[row] = place = cursors[batch]
            cursors[batch] = place + 1


@stand_in(_place)
def _place_in_numpy(
    firsts: HostArray,
    size: int,
    lengths: HostArray,
    kinds: HostArray,
    chosen: HostArray,
    cursors: HostArray,
    places: HostArray,
) -> None:
    rows = (firsts[:, None] + np.arange(size)).ravel()
    rows, batches = rows[rows < len(places)], np.empty_like(chosen)
    batches[np.argsort(kinds[lengths[rows]], kind="stable")] = chosen
    offsets = np.append(0, np.bincount(batches, minlength=len(cursors)).cumsum())
    places[rows[np.argsort(batches, kind="stable")]] = expand_spans(cursors, offsets)
