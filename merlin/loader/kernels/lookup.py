"""From ids to the rows of a table."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.kernels.compiler import inline, kernel, prefetch, stand_in
from merlin.loader.kernels.hashing import scramble, scramble_each
from merlin.loader.kernels.machine import load8, load64
from merlin.loader.kernels.memory import HostArray, empty

UNKNOWN = -1
"""In place of a row: an id that the table does not have."""
ABSENT = -2
"""In place of a row: no id at all, as for a null or padding."""

TOO_LONG = -1
"""In place of a word: a string that no word can stand for."""

_AHEAD = 16


def build_slots(keys: HostArray) -> tuple[HostArray, int]:
    """A table of int64 `keys`, and the row of a repeated key or -1.

    It is an open-addressed hash table, in which a key lies beside its row, so that a probe touches
    one cache line. Ids that count up get a quicker *direct* table, if that is no larger: the int32
    row of every key from 0 on, and `UNKNOWN` at the end.
    """
    # At most 40% full: each further probe is a branch that the processor cannot predict.
    size = 1 << (5 * len(keys) // 2).bit_length()
    if (largest := int(keys.view(np.uint64).max(initial=0))) + 2 <= min(4 * size, 2**31):
        direct = np.full(largest + 2, UNKNOWN, np.int32)
        direct[keys] = np.arange(len(keys), dtype=np.int32)
        if np.count_nonzero(direct != UNKNOWN) == len(keys):
            return direct, -1
    slots = np.full((size, 2), UNKNOWN, np.int64)
    return slots, _insert(slots, keys)


def find_rows(slots: HostArray, keys: HostArray) -> HostArray:
    """The row of each int64 key in `build_slots`' table, or `UNKNOWN`."""
    rows = empty(keys.shape, np.int64)
    (_find if slots.ndim == 2 else _index)(slots, keys, rows)
    return rows


@kernel
def _index(direct: HostArray, keys: HostArray, rows: HostArray) -> None:
    index_into(direct, keys, rows)


@stand_in(_index)
def _index_in_numpy(direct: HostArray, keys: HostArray, rows: HostArray) -> None:
    rows[:] = direct[np.minimum(keys.view(np.uint64), np.uint64(len(direct) - 1))]


@inline
def index_into(direct: HostArray, keys: HostArray, rows: HostArray) -> None:
    last = np.uint64(len(direct) - 1)
    for i in range(len(keys)):
        rows[i] = direct[min(np.uint64(keys[i]), last)]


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


@stand_in(_insert)
def _insert_in_numpy(slots: HostArray, keys: HostArray) -> int:
    """All keys probe in step. Of those that reach a free slot together, the first takes it."""
    rows, places, repeat = np.arange(len(keys)), homes_of(slots, keys), len(keys)
    while len(rows):
        is_free = slots[places, 1] == UNKNOWN
        taken, takers = places[is_free], rows[is_free]
        slots[taken, 1] = len(keys)
        np.minimum.at(slots[:, 1], taken, takers)
        slots[taken, 0] = keys[slots[taken, 1]]
        is_there = slots[places, 0] == keys[rows]
        repeat = rows[is_there & (slots[places, 1] != rows)].min(initial=repeat)
        rows, places = rows[~is_there], (places[~is_there] + 1) & (len(slots) - 1)
    return int(repeat) if repeat < len(keys) else -1


def homes_of(slots: HostArray, keys: HostArray) -> HostArray:
    """For stand-ins: the slot at which the search for each key begins."""
    homes: HostArray = scramble_each(keys.astype(np.uint64)).view(np.int64) & (len(slots) - 1)
    return homes


@kernel
def _find(slots: HostArray, keys: HostArray, rows: HostArray) -> None:
    find_into(slots, keys, rows)


@stand_in(_find)
def _find_in_numpy(slots: HostArray, keys: HostArray, rows: HostArray) -> None:
    left, places = np.arange(len(keys)), homes_of(slots, keys)
    while len(left):
        found = slots.take(places, axis=0)
        rows[left] = found[:, 1]
        goes_on = (found[:, 0] != keys[left]) & (found[:, 1] != UNKNOWN)
        left, places = left[goes_on], (places[goes_on] + 1) & (len(slots) - 1)


@inline
def find_into(slots: HostArray, keys: HostArray, rows: HostArray) -> None:
    """Hashing has a loop of its own, so that more probes can be in flight at once."""
    base = np.int64(slots.ctypes.data)
    for i in range(len(keys)):
        rows[i] = _home(slots, keys[i])
    for i in range(min(3 * _AHEAD, len(keys))):
        prefetch(base + 16 * rows[i])
    for i in range(len(keys)):
        prefetch(base + 16 * rows[np.uint64(min(i + 3 * _AHEAD, len(keys) - 1))])
        rows[i] = slots[_probe(slots, keys[i], rows[i]), 1]


def as_words(data: HostArray, offsets: HostArray) -> HostArray:
    """Each string's bytes as an int64, filled up with zeros. Trusts the offsets.

    One of over 8 bytes, or that ends with a zero, gives `TOO_LONG`.
    """
    words = empty((len(offsets) - 1,), np.int64)
    _as_words(data, offsets, words)
    return words


@kernel
def _as_words(data: HostArray, offsets: HostArray, words: HostArray) -> None:
    base = np.int64(data.ctypes.data)
    for i in range(len(words)):
        start, size, word = offsets[i], offsets[i + 1] - offsets[i], 0
        if size > 8 or (size and not load8(base + start + size - 1)):
            word = TOO_LONG
        elif size and start + 8 <= len(data):
            word = load64(base + start) & ((2 << 8 * size - 1) - 1)
        else:
            for byte in range(size):
                word |= load8(base + start + byte) << 8 * byte
        words[i] = word


@stand_in(_as_words)
def _as_words_in_numpy(data: HostArray, offsets: HostArray, words: HostArray) -> None:
    padded = np.append(data[offsets[0] : offsets[-1]], np.zeros(8, np.uint8))
    starts, sizes = offsets[:-1] - offsets[0], np.diff(offsets)
    words[:] = np.ndarray(len(padded) - 7, np.int64, padded.data, strides=(1,))[starts]
    words &= (1 << 8 * sizes) - 1  # NumPy shifts all the bits out.
    words[(sizes > 8) | (sizes > 0) & (padded[starts + sizes - 1] == 0)] = TOO_LONG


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
            and same_bytes(known + known_offsets[row], asked + asked_offsets[i], size)
        ):
            rows[i] = UNKNOWN


@stand_in(confirm_strings)
def _confirm_in_arrow(
    known: int, known_offsets: HostArray, asked: int, asked_offsets: HostArray, rows: HostArray
) -> None:
    def strings(start: int, offsets: HostArray) -> pa.Array:
        edges = pa.py_buffer(np.ascontiguousarray(offsets, np.int64))
        buffers = [None, edges, pa.foreign_buffer(start, int(offsets[-1]))]
        return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)

    found = np.flatnonzero(rows >= 0)
    ours = strings(known, known_offsets).take(rows[found])
    differs = pc.not_equal(ours, strings(asked, asked_offsets).take(found))
    rows[found[differs.to_numpy(zero_copy_only=False)]] = UNKNOWN


@inline
def same_bytes(left: int, right: int, size: int) -> bool:
    if size < 8:
        difference = 0
        for position in range(size):
            difference |= load8(left + position) ^ load8(right + position)
        return difference == 0
    difference = load64(left + size - 8) ^ load64(right + size - 8)
    for position in range(0, size - 8, 8):
        difference |= load64(left + position) ^ load64(right + position)
    return difference == 0
