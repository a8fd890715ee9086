"""Counts how often each string occurs, and sorts strings."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.kernels.compiler import copy, inline, is_ready, kernel, prefetch
from merlin.loader.kernels.gather import gather_spans
from merlin.loader.kernels.hashing import hash_strings
from merlin.loader.kernels.lookup import same_bytes
from merlin.loader.kernels.memory import HostArray, address

_BLOCK = 1024
_AHEAD = 16
_PLACE = (1 << 36) - 1
_NONE = np.empty(0, np.int64)
_FIRST_BYTES = np.array([2**64 - 256 ** (8 - count) for count in range(9)], np.uint64)


class StringCountTable:
    """An open-addressed hash table of large strings, or of large binary.

    Each distinct string has a record among the `_words`: its count, its size and its bytes. A slot
    holds the top of its hash above the place of that record, or 0 if it is free.
    """

    def __init__(self, kind: pa.DataType) -> None:
        self._slots, self._words = np.zeros(4 * _BLOCK, np.int64), np.zeros(4 * _BLOCK, np.int64)
        self._kind, self._used, self._end = kind, 0, 1
        self._held = pa.array([], kind), _NONE  # What Arrow counts until the kernel is compiled.

    def add(self, strings: pa.Array, counts: HostArray | None = None) -> None:
        """Count each of `strings`, which have no nulls, once or as often as `counts` say."""
        if not is_ready(_add, *[_NONE] * 3, 0, 0, 0, *[_read_only(_NONE)] * 3, 0):
            self._held = _count_in_arrow(*self._held, strings, counts)
            return
        if len(self._held[0]):
            self._add(*self._held)
            self._held = pa.array([], self._kind), _NONE
        if len(strings):
            self._add(strings, _NONE if counts is None else counts)

    def items(self) -> tuple[pa.Array, HostArray]:
        """The strings and their counts, in no useful order."""
        if not self._used:
            return self._held
        # In the order of the slots they would pile up in another table.
        places = np.sort(self._slots.compress(self._slots != 0) & _PLACE)
        offsets = np.append(0, self._words[places + 1].cumsum())
        bases = np.array([address(self._words)])
        text = gather_spans(bases, np.empty(0, np.uint8), 8 * places + 16, offsets)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
        return pa.Array.from_buffers(self._kind, self._used, buffers), self._words[places]

    def _add(self, strings: pa.Array, counts: HostArray) -> None:
        text, offsets = _parts(strings)
        hashes = hash_strings(text, offsets).view(np.int64)
        given = address(text), _read_only(offsets), _read_only(hashes), _read_only(counts)
        done, outgrown = 0, _NONE
        while True:
            table = self._slots, outgrown, self._words, self._used, self._end
            done, self._used, self._end, needed = _add(*table, *given, done)
            if done == len(strings):
                return
            outgrown = _NONE
            if 2 * self._used > len(self._slots):
                outgrown, self._slots = self._slots, np.zeros(2 * len(self._slots), np.int64)
            if needed > len(self._words):
                words, self._words = self._words, np.empty(2 * needed, np.int64)
                self._words[: self._end] = words[: self._end]


@kernel
def _add(
    slots: HostArray,
    outgrown: HostArray,
    words: HostArray,
    used: int,
    end: int,
    text: int,
    offsets: HostArray,
    hashes: HostArray,
    counts: HostArray,
    start: int,
) -> tuple[int, int, int, int]:
    """Take over the `outgrown` slots, and add strings from `start` while there is room.

    Gives where it stopped, `used`, `end`, and how many words it needs to go on.
    """
    table, records = np.int64(slots.ctypes.data), np.int64(words.ctypes.data)
    shift, mask, last = 64, np.uint64(len(slots) - 1), len(hashes) - 1
    while 1 << (64 - shift) < len(slots):
        shift -= 1
    for entry in outgrown:
        slot = _home(entry, shift)
        while (entry != 0) & (slots[slot] != 0):
            slot = (slot + np.uint64(1)) & mask
        slots[slot] |= entry
    while start <= last:
        stop = min(start + _BLOCK, last + 1)
        needed = end + 3 * (stop - start) + (offsets[stop] - offsets[start]) // 8
        if needed > len(words) or 2 * used > len(slots):
            return start, used, end, needed
        for i in range(start, stop):
            prefetch(table + 8 * np.int64(_home(hashes[min(i + 2 * _AHEAD, last)], shift)))
            prefetch(records + 8 * (slots[_home(hashes[min(i + _AHEAD, last)], shift)] & _PLACE))
            source, size = text + offsets[i], offsets[i + 1] - offsets[i]
            top, slot = hashes[i] & ~_PLACE, _home(hashes[i], shift)
            while True:
                place = slots[slot] & _PLACE
                if not place:
                    place, slots[slot], words[end], words[end + 1] = end, top | end, 0, size
                    copy(records + 8 * end + 16, source, size)
                    used, end = used + 1, end + 2 + (size + 7) // 8
                    break
                is_like = slots[slot] == top | place and words[np.uint64(place + 1)] == size
                if is_like and same_bytes(records + 8 * place + 16, source, size):
                    break
                slot = (slot + np.uint64(1)) & mask
            words[np.uint64(place)] += counts[i] if len(counts) else 1
        start = stop
    return start, used, end, 0


@inline
def _home(hashed: int, shift: int) -> np.uint64:
    return np.uint64(hashed & ~_PLACE) >> np.uint64(shift)


def _count_in_arrow(
    known: pa.Array, known_counts: HostArray, strings: pa.Array, counts: HostArray | None
) -> tuple[pa.Array, HostArray]:
    encoded = pa.concat_arrays([known, strings]).dictionary_encode()
    totals = np.zeros(len(encoded.dictionary), np.int64)
    totals[: len(known)] = known_counts
    np.add.at(totals, encoded.indices.to_numpy()[len(known) :], 1 if counts is None else counts)
    return encoded.dictionary, totals


def sort_strings(strings: pa.Array) -> HostArray:
    """The order of distinct large strings, by their bytes.

    NumPy sorts by the first eight that they do not all share, several times faster than Arrow,
    which then sorts those that tie.
    """
    if len(strings) < _BLOCK:
        return np.asarray(pc.sort_indices(strings), np.int64)
    extremes = pc.min_max(strings.view(pa.large_binary())).as_py().values()
    text, offsets = _parts(strings)
    starts = offsets[:-1] + len(os.path.commonprefix(list(extremes)))  # noqa: RUF071
    padded = np.append(text[: offsets[-1]], np.zeros(8, np.uint8))
    words = np.ndarray(len(padded) - 7, ">u8", padded.data, strides=(1,))
    keys = words[starts] & _FIRST_BYTES[np.minimum(offsets[1:] - starts, 8)]
    order: HostArray = np.argsort(keys)
    is_tie = np.diff(keys[order]) == 0
    is_tied = np.append(is_tie, False) | np.append(False, is_tie)
    tied = order[is_tied]
    order[is_tied] = tied[pc.sort_indices(strings.take(tied)).to_numpy()]
    return order


def _parts(strings: pa.Array) -> tuple[HostArray, HostArray]:
    _, offsets, text = strings.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    return np.frombuffer(text or b"", np.uint8), bounds


def _read_only(array: HostArray) -> HostArray:
    """So that one compiled copy serves all."""
    array = np.ascontiguousarray(array).view()
    array.flags.writeable = False
    return array
