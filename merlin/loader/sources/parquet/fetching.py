"""Brings parts of a file into memory, in few requests."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from merlin.loader.kernels.memory import HostArray
from merlin.loader.storage.file import File
from merlin.loader.storage.remote import ByteRange

STREAM_BUFFER = 2**20
MOST_HELD = 64 * 2**20
_GAP = 2**12  # Bytes between two chunks that cost less than a second read.
_SPAN = 2**23  # A store gives several ranges sooner than one long one.


def fetch(file: File, starts: HostArray, sizes: HostArray) -> tuple[HostArray, list[pa.Buffer]]:
    """The address of each range, and the buffers to hold: none if the file is too short."""
    present, addresses = sizes > 0, np.zeros_like(starts)
    starts = starts[present]
    firsts, lasts, within = _spans(starts, starts + sizes[present])
    spans = list(zip(firsts.tolist(), lasts.tolist(), strict=True))
    try:
        with file.open(spans) as source:
            blocks = [pa.py_buffer(source.read_at(last - at, at)) for at, last in spans]
    finally:
        file.check_unchanged()
    if [block.size for block in blocks] != (lasts - firsts).tolist():
        return addresses, []
    held_at = np.array([block.address for block in blocks], np.int64)
    addresses[present] = starts + (held_at - firsts)[within]
    return addresses, blocks


def worth_holding(ranges: Sequence[ByteRange]) -> list[ByteRange]:
    """What a stream should fetch at once. If that is too much, it asks for each part in turn."""
    held = [(start, stop) for start, stop in ranges if start < stop]
    return held if sum(stop - start for start, stop in held) <= MOST_HELD else []


def _spans(starts: HostArray, stops: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """The starts and stops of fewer ranges that cover these, and which covers each."""
    order = np.argsort(starts)
    begins, reached = starts[order], np.maximum.accumulate(stops[order])
    is_first = np.ones(len(order), bool)
    is_first[1:] = (begins[1:] > reached[:-1] + _GAP) | (np.diff(begins // _SPAN) > 0)
    within = np.empty_like(order)
    within[order] = np.cumsum(is_first) - 1
    return begins[is_first], reached[np.roll(is_first, -1)], within
