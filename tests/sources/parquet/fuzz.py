"""Damages files and decodes them between guard pages, so that a stray access ends the process.

For a long run: python -m tests.sources.parquet.fuzz CASES [SEED]
"""

import ctypes
import json
import mmap
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader import Dataset, ScalarColumn
from merlin.loader.kernels.memory import address
from merlin.loader.kernels.parquet import PADDING, group
from merlin.loader.kernels.parquet.format import read_chunks
from merlin.loader.sources.parquet import dictionaries, footers, results
from merlin.loader.sources.parquet.footers import chunk_range
from tests.sources.parquet.files import Readings, contents, pick, write_random

_CASES_PER_FILE = 25
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Guards:
    """Each buffer lies against a page that cannot be touched: before it, or after its padding."""

    is_after = True

    def reserve(self, sizes, padding=PADDING):
        spans = [-(-(size + padding) // mmap.PAGESIZE) * mmap.PAGESIZE for size in sizes]
        memory = pa.py_buffer(mmap.mmap(-1, sum(spans) + (len(spans) + 1) * mmap.PAGESIZE))
        starts, at = [], memory.address + mmap.PAGESIZE
        assert _mprotect(memory.address, mmap.PAGESIZE, 0) == 0
        for size, span in zip(sizes, spans, strict=True):
            starts.append(at + (span - size - padding) * self.is_after)
            assert _mprotect(int(at + span), mmap.PAGESIZE, 0) == 0
            at += span + mmap.PAGESIZE
        return memory, np.array(starts)

    def array(self, size):
        memory, (start,) = self.reserve([size], padding=0)
        return np.frombuffer(memory, np.uint8, size, start - memory.address)

    def read_chunks(self, footer, *arguments):
        guarded = self.array(len(footer))
        guarded[:] = np.frombuffer(footer, np.uint8)
        return read_chunks(guarded, *arguments)


def tender_spots(path):
    """Where the headers of pages and the levels that follow them are, and where the footer is."""
    footer, size = pq.read_metadata(path), path.stat().st_size
    groups = map(footer.row_group, range(footer.num_row_groups))
    chunks = [one.column(at) for one in groups for at in range(footer.num_columns)]
    starts = [start for one in chunks for start in (chunk_range(one)[0], one.data_page_offset)]
    return starts, size - 8 - footer.serialized_size


def damage(rng, content, starts, footer):
    content = bytearray(content)
    for _ in range(pick(rng, 1, 1, 1, 2, 5)):
        near_start = min(pick(rng, *starts) + rng.integers(70), footer)
        in_footer = rng.integers(footer, len(content) - 8)
        at = pick(rng, near_start, near_start, rng.integers(4, footer), in_footer)
        size = min(pick(rng, 2, 4, 30), len(content) - 8 - at)
        other = rng.integers(len(content) - size)
        new = pick(
            rng,
            bytes([content[at] ^ 1 << rng.integers(8)]),
            bytes([(content[at] + pick(rng, -2, -1, 1, 2)) % 256]),
            bytes([pick(rng, 0, 0x7F, 0x80, 0xFF)]),
            rng.bytes(pick(rng, 1, size)),
            b"\xff" * (size - 1) + bytes([pick(rng, 0x07, 0x0F, 0xFF)]),
            content[other : other + size],
        )
        content[at : at + len(new)] = new
    return content


def scattered(rng, guards, readings, groups, span):
    """The groups' columns, with those that can be put at a destination brought back from it."""
    rows, specs = sum(readings.source.group_rows[one] for one in groups), readings.specs
    rows = len(span) if span else rows
    buffers = {name: guards.array(rows * one.dtype.itemsize) for name, one in specs.items()}
    order = rng.permutation(rows).astype(np.uint32)
    places = np.arange(rows, dtype=np.uint32)
    addresses = np.array([address(one) for one in buffers.values()])
    found = readings.ours(groups, group.Destination(addresses, rows, order, places), span)
    return found.columns | {
        name: ScalarColumn(
            buffers[name].view(specs[name].dtype)[np.argsort(order)], found.valid.get(name)
        )
        for name in specs.keys() - found.columns.keys() - {one.name for one in found.left}
    }


def check(rng, guards, path, counts):
    try:
        readings = Readings(Dataset(path))
    except (OSError, ValueError, TypeError, pa.ArrowException):
        counts["files refused"] += 1
        return
    sizes = readings.source.group_rows
    for groups in pick(rng, [readings.groups], [[one] for one in readings.groups]):
        is_small, span = all(0 < size < 10_000 for size in sizes) and groups, None
        if is_small and len(groups) == 1 and pick(rng, True, False):
            start, last = sorted(rng.integers(sizes[groups[0]], size=2).tolist())
            span = range(start, last + 1)
            if pick(rng, True, False):  # The run then finds its dictionaries kept.
                readings.ours(groups, None, range(1))
        if is_small and pick(rng, True, False):
            columns = scattered(rng, guards, readings, groups, span)
        else:
            columns = readings.ours(groups, None, span).columns
        counts["chunks declined"] += len(readings.specs) - len(columns)
        for name, column in columns.items():
            try:
                expected = readings.pyarrows(groups, name, span)
            except (OSError, ValueError, pa.ArrowException) as error:
                kind = f"chunks that only pyarrow refuses: {re.sub('[0-9]+', 'N', str(error))}"
                counts["runs of chunks that are damaged elsewhere" if span else kind] += 1
            else:
                assert contents(column) == contents(expected), (groups, name)
                counts["chunks equal"] += 1


def fuzz(cases, seed, folder):
    counts, guards = Counter(), Guards()
    with (
        mock.patch.object(group, "reserve", guards.reserve),
        mock.patch.object(dictionaries, "reserve", guards.reserve),
        mock.patch.object(results, "reserve", guards.reserve),
        mock.patch.object(footers, "read_chunks", guards.read_chunks),
        mock.patch.object(group, "_READ_BYTES", 0),  # Else a small chunk lies in a large buffer.
    ):
        for first in range(0, cases, _CASES_PER_FILE):
            rng = np.random.default_rng([seed, first])
            # Checksums would stop most damage before it reached anything else.
            options = {"write_page_checksum": rng.random() < 0.1, "write_statistics": False}
            path = write_random(rng, folder / "a.parquet", pick(rng, 9, 60, 400), 2, **options)
            content, spots = path.read_bytes(), tender_spots(path)
            for case in range(first, min(cases, first + _CASES_PER_FILE)):
                path.write_bytes(damage(rng, content, *spots))
                guards.is_after = case % 4 > 0
                try:
                    check(rng, guards, path, counts)
                except Exception as error:
                    error.add_note(f"In case {case} of seed {seed}.")
                    raise
    return counts


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        cases, seed, *_ = *map(int, sys.argv[1:]), 0
        print(json.dumps(fuzz(cases, seed, Path(folder))))
