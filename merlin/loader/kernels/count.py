"""Counts how often each id occurs."""

import numpy as np

from merlin.loader.kernels.compiler import kernel, prefetch, stand_in
from merlin.loader.kernels.hashing import scramble
from merlin.loader.kernels.lookup import homes_of
from merlin.loader.kernels.memory import HostArray

_BLOCK = 1024
_AHEAD = 32
_ONCE = np.empty(0, np.int64)


class CountTable:
    """An open-addressed hash table. A slot holds a key beside its count, or 0 if it is free."""

    def __init__(self) -> None:
        self._slots, self._used = np.zeros((4 * _BLOCK, 2), np.int64), 0

    def add(self, keys: HostArray, counts: HostArray | None = None) -> None:
        """Count each of the int64 `keys` once, or as often as `counts`, which are above 0, say."""
        done, counts = 0, _ONCE if counts is None else counts
        keys, counts = keys.view(), counts.view()
        keys.flags.writeable = counts.flags.writeable = False  # One compiled copy serves both.
        if len(counts):  # They may come in another table's order, and would pile up in a small one.
            self._reserve(len(keys))
        while True:
            done, self._used = _add(self._slots, self._used, keys, counts, done)
            if done == len(keys):
                return
            self._reserve(len(self._slots))

    def items(self) -> tuple[HostArray, HostArray]:
        """The keys and their counts, in no useful order."""
        keys, counts = np.empty((2, self._used + 1), np.int64)
        _collect(self._slots, keys, counts)
        return keys[:-1], counts[:-1]

    def _reserve(self, size: int) -> None:
        if 2 * size > len(self._slots):
            keys, counts = self.items()
            self._slots, self._used = np.zeros((1 << (2 * size - 1).bit_length(), 2), np.int64), 0
            self.add(keys, counts)


@kernel
def _add(
    slots: HostArray, used: int, keys: HostArray, counts: HostArray, start: int
) -> tuple[int, int]:
    """Add keys from `start` until the table is half full. Gives where it stopped, and `used`."""
    base, mask = np.int64(slots.ctypes.data), np.uint64(len(slots) - 1)
    homes = np.zeros(_BLOCK + _AHEAD, np.uint64)
    while start < len(keys) and 2 * used <= len(slots):
        block = keys[start : start + _BLOCK]
        for i in range(len(block)):  # A loop of its own, so that more probes can be in flight.
            homes[i] = scramble(np.uint64(block[i])) & mask
        for i in range(len(block)):
            prefetch(base + 16 * np.int64(homes[i + _AHEAD]))
            key, slot = block[i], homes[i]
            while (slots[slot, 0] != key) & (slots[slot, 1] != 0):
                slot = (slot + np.uint64(1)) & mask
            used += slots[slot, 1] == 0
            slots[slot, 0] = key
            slots[slot, 1] += counts[start + i] if len(counts) else 1
        start += len(block)
    return start, used


@stand_in(_add)
def _add_in_numpy(
    slots: HostArray, used: int, keys: HostArray, counts: HostArray, start: int
) -> tuple[int, int]:
    while start < len(keys) and 2 * used <= len(slots):
        block = slice(start, start + len(slots) // 4)
        left, places = keys[block], homes_of(slots, keys[block])
        added, start = counts[block] if len(counts) else np.ones_like(left), start + len(left)
        while len(left):
            is_free = slots[places, 1] == 0
            slots[places[is_free], 0] = left[is_free]  # Any one of those that reach it takes it.
            is_there = slots[places, 0] == left
            np.add.at(slots[:, 1], places[is_there], added[is_there])
            left, added = left[~is_there], added[~is_there]
            places = (places[~is_there] + 1) & (len(slots) - 1)
        used = int(np.count_nonzero(slots[:, 1]))
    return start, used


@kernel
def _collect(slots: HostArray, keys: HostArray, counts: HostArray) -> None:
    """Writes every slot and moves on only from a used one, so the outputs need one spare place."""
    found = 0
    for slot in range(len(slots)):
        keys[found], counts[found] = slots[slot, 0], slots[slot, 1]
        found += slots[slot, 1] != 0


@stand_in(_collect)
def _collect_in_numpy(slots: HostArray, keys: HostArray, counts: HostArray) -> None:
    keys[:-1], counts[:-1] = slots[slots[:, 1] != 0].T
