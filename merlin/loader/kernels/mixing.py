"""Works out where in a window the rows of its groups go."""

import numpy as np

from merlin.loader.kernels.compiler import kernel, stand_in
from merlin.loader.kernels.gather import expand_spans
from merlin.loader.kernels.memory import HostArray, empty


def mix_places(
    sizes: list[int], first_row: int, batch_size: int, last_batch: int, block: int
) -> HostArray:
    """Where in a window each row of its pieces goes, listed piece after piece.

    The window is cut into blocks at every batch, at `last_batch`, and every `block` rows within
    a batch; those count from `first_row`. A block holds a run from each piece. Of the first `t`
    rows the first piece gives `t * size // total`, and the others share the rest likewise.
    """
    places = empty((sum(sizes),), np.uint32)
    _mix(np.array(sizes, np.int64), first_row, batch_size, last_batch, block, places)
    return places


@kernel
def _mix(
    sizes: HostArray,
    first_row: int,
    batch_size: int,
    last_batch: int,
    block: int,
    places: HostArray,
) -> None:
    cursors, totals, owed = sizes.copy(), sizes.copy(), sizes.copy()
    start = 0
    for piece in range(len(sizes)):
        cursors[piece], totals[piece], owed[piece] = start, len(places) - start, 0
        start += sizes[piece]
    place = 0
    while place < len(places):
        within = (first_row + place) % batch_size
        left = min(block - within % block, batch_size - within, len(places) - place)
        if first_row + place < last_batch:
            left = min(left, last_batch - first_row - place)
        piece = 0
        while left:
            # Carrying the remainder spares a division for each piece that gives nothing.
            owed[piece] += left * sizes[piece]
            if owed[piece] >= totals[piece]:
                count = owed[piece] // totals[piece]
                owed[piece] -= count * totals[piece]
                cursor = cursors[piece]
                for i in range(count):
                    places[np.uint64(cursor + i)] = place + i
                cursors[piece] += count
                place += count
                left -= count
            piece += 1


@stand_in(_mix)
def _mix_in_numpy(
    sizes: HostArray,
    first_row: int,
    batch_size: int,
    last_batch: int,
    block: int,
    places: HostArray,
) -> None:
    rows = np.arange(first_row, first_row + len(places))
    starts = np.flatnonzero((rows % batch_size % block == 0) | (rows == last_batch))
    starts = np.union1d(starts, [0])
    shared, done = np.append(starts, len(places)), 0  # Of the rows before each block.
    for size in sizes[sizes > 0].tolist():
        given = shared * size // (len(places) - done)
        places[done : done + size] = expand_spans(starts, given)
        starts, shared, done = starts + np.diff(given), shared - given, done + size
