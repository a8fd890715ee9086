"""From ids to the rows of a table."""

import numpy as np

from merlin.loader.kernels.compiler import inline, kernel, prefetch
from merlin.loader.kernels.hashing import scramble
from merlin.loader.kernels.machine import load8, load64
from merlin.loader.kernels.memory import HostArray, empty

UNKNOWN = -1
"""In place of a row: an id that the table does not have."""
ABSENT = -2
"""In place of a row: no id at all, as for a null or padding."""

_AHEAD = 16


def build_slots(keys: HostArray) -> tuple[HostArray, int]:
    """An open-addressed hash table of int64 `keys`, and the row of a repeated key or -1.

    Each slot holds a key beside its row, so that a probe touches one cache line.
    """
    # At most 40% full: each further probe is a branch that the processor cannot predict.
    slots = np.full((1 << (5 * len(keys) // 2).bit_length(), 2), UNKNOWN, np.int64)
    return slots, _insert(slots, keys)


def find_rows(slots: HostArray, keys: HostArray) -> HostArray:
    """The row of each int64 key in `build_slots`' table, or `UNKNOWN`."""
    rows = empty(keys.shape, np.int64)
    _find(slots, keys, rows)
    return rows


@inline
def _home(slots: HostArray, key: int) -> np.int64:
    return np.int64(scramble(np.uint64(key))) & (len(slots) - 1)


@inline
def _probe(slots: HostArray, key: int, slot: np.int64) -> np.uint64:
    """From `slot` on, the one that holds `key`, or else the free one where it belongs."""
    while slots[np.uint64(slot), 0] != key and slots[np.uint64(slot), 1] != UNKNOWN:
        slot = (slot + 1) & (len(slots) - 1)
    return np.uint64(slot)


@kernel
def _insert(slots: HostArray, keys: HostArray) -> int:
    base = np.int64(slots.ctypes.data)
    for row in range(len(keys)):
        prefetch(base + 16 * _home(slots, keys[min(row + _AHEAD, len(keys) - 1)]))
        slot = _probe(slots, keys[row], _home(slots, keys[row]))
        if slots[slot, 1] != UNKNOWN:
            return row
        slots[slot, 0], slots[slot, 1] = keys[row], row
    return -1


@kernel
def _find(slots: HostArray, keys: HostArray, rows: HostArray) -> None:
    find_into(slots, keys, rows)


@inline
def find_into(slots: HostArray, keys: HostArray, rows: HostArray) -> None:
    """Hashing has a loop of its own, so that more probes can be in flight at once."""
    base = np.int64(slots.ctypes.data)
    for i in range(len(keys)):
        rows[i] = _home(slots, keys[i])
    for i in range(len(keys)):
        prefetch(base + 16 * rows[np.uint64(min(i + 3 * _AHEAD, len(keys) - 1))])
        rows[i] = slots[_probe(slots, keys[i], rows[i]), 1]


@kernel
def confirm_strings(
    known: int, known_offsets: HostArray, asked: int, asked_offsets: HostArray, rows: HostArray
) -> None:
    """Mark as `UNKNOWN` each row that was found by hash but holds another string.

    `known` and `asked` are the addresses of the bytes. Trusts the offsets and the rows.
    """
    last = len(rows) - 1
    for i in range(len(rows)):
        prefetch(np.int64(known_offsets.ctypes.data) + 8 * rows[min(i + 2 * _AHEAD, last)])
        prefetch(known + known_offsets[max(rows[min(i + _AHEAD, last)], 0)])
        row, size = rows[i], asked_offsets[i + 1] - asked_offsets[i]
        if row >= 0 and not (
            known_offsets[row + 1] - known_offsets[row] == size
            and _same_bytes(known + known_offsets[row], asked + asked_offsets[i], size)
        ):
            rows[i] = UNKNOWN


@inline
def _same_bytes(left: int, right: int, size: int) -> bool:
    if size < 8:
        difference = 0
        for position in range(size):
            difference |= load8(left + position) ^ load8(right + position)
        return difference == 0
    difference = load64(left + size - 8) ^ load64(right + size - 8)
    for position in range(0, size - 8, 8):
        difference |= load64(left + position) ^ load64(right + position)
    return difference == 0
