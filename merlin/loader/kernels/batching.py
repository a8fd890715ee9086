"""Deals rows of known lengths into batches that hold only so many items.

Saved loader states depend on these exact results.
"""

import numpy as np

from merlin.loader.kernels.compiler import kernel, prefetch
from merlin.loader.kernels.memory import HostArray, empty

_AHEAD = 24


def deal_rows(
    lengths: HostArray, counts: HostArray, batches: int, most_rows: int, most_items: int
) -> tuple[HostArray, HostArray] | None:
    """Give `counts[i]` rows of `lengths[i]`, in that order, each to the batch with fewest items.

    Returns the batch of each row and the rows of each batch, or None if they do not fit.
    """
    chosen, sizes = empty((int(counts.sum()),), np.uint32), np.zeros(batches, np.int64)
    return (chosen, sizes) if _deal(lengths, counts, most_rows, most_items, chosen, sizes) else None


@kernel
def _deal(
    lengths: HostArray,
    counts: HostArray,
    most_rows: int,
    most_items: int,
    chosen: HostArray,
    sizes: HostArray,
) -> bool:
    """Rows of one length leave the batches in the order that they found them in. So two queues do
    for a heap: the batches that still wait for such a row, and a ring of those that have had one.
    """
    mask = 1
    while mask < len(sizes):
        mask += mask + 1
    items, ring = np.zeros(len(sizes), np.int64), np.zeros(mask + 1, np.int64)
    waiting, waits, row = np.arange(len(sizes)), len(sizes), 0
    for kind in range(len(lengths)):
        first = head = tail = 0
        for _ in range(counts[kind]):
            if first < waits and (
                head == tail or items[waiting[first]] <= items[ring[head & mask]]
            ):
                batch, first = waiting[first], first + 1
            elif head < tail:
                batch, head = ring[head & mask], head + 1
            else:
                return False
            items[batch] += lengths[kind]
            if items[batch] > most_items:
                return False
            chosen[row], row = batch, row + 1
            sizes[batch] += 1
            if sizes[batch] < most_rows:
                ring[tail & mask], tail = batch, tail + 1
        # Merge the ring into the queue, in the room that its batches have left at the front.
        start = first - (tail - head)
        for place in range(start, waits):
            if head == tail:
                break
            if first < waits and items[waiting[first]] <= items[ring[head & mask]]:
                waiting[place], first = waiting[first], first + 1
            else:
                waiting[place], head = ring[head & mask], head + 1
        waiting, waits = waiting[start:], waits - start
    return True


def place_rows(
    order: HostArray, kinds: HostArray, firsts: HostArray, chosen: HostArray, starts: HostArray
) -> HostArray:
    """Where each row goes. In `order`, the rows take the next turn that their kind has in `chosen`,
    from `firsts[kind]` on, and then the next place of that batch, from `starts[batch]` on."""
    places = empty((len(order),), np.uint32)
    _place(order, kinds, firsts.astype(np.uint32), chosen, starts.astype(np.uint32), places)
    return places


@kernel
def _place(
    order: HostArray,
    kinds: HostArray,
    turns: HostArray,
    chosen: HostArray,
    cursors: HostArray,
    places: HostArray,
) -> None:
    for at, row in enumerate(order):
        later = np.int64(order[min(at + _AHEAD, len(order) - 1)])
        prefetch(np.int64(kinds.ctypes.data) + later * kinds.itemsize)
        prefetch(np.int64(places.ctypes.data) + later * places.itemsize)
        batch = chosen[turns[kinds[row]]]
        places[row] = cursors[batch]
        turns[kinds[row]] += 1
        cursors[batch] += 1
