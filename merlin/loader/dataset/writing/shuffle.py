"""A uniform shuffle of more rows than fit in memory.

Each row gets a random 64-bit key, and the rows are sorted by it. Too many to hold are dealt into
files by the leading bits of their keys, and each file is then sorted in the same way. So the order
depends on the seed and the number of rows, and on nothing else.
"""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from merlin.loader.kernels.hashing import hash_integers
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import unsliced

MEMORY_BYTES = 2**27
_BITS = 7  # 128 files are open at once, within the usual limit of 256 on macOS.


def shuffled(tables: Iterable[pa.Table], seed: int, scratch: Path) -> Iterator[pa.Table]:
    """The same rows in a random order. Files are made, and removed, in the folder `scratch`."""
    for table in _sorted(_with_keys(tables, seed), scratch / "rows", 64):
        yield table.remove_column(0)


def _with_keys(tables: Iterable[pa.Table], seed: int) -> Iterator[pa.Table]:
    salt, start = hash_integers(np.array([seed % 2**64], np.uint64)), 0
    for table in tables:
        numbers = np.arange(start, start := start + len(table), dtype=np.uint64)
        # Each step is one-to-one, so no two rows tie.
        yield table.add_column(0, "key", pa.array(hash_integers(hash_integers(numbers) + salt)))


def _sorted(tables: Iterator[pa.Table], stem: Path, bits: int) -> Iterator[pa.Table]:
    """Sort rows whose keys differ only in their last `bits`."""
    held = _take_some(tables)
    following = next(tables, None)
    if following is None:
        if held:
            yield _sort(held)
        return
    bits = max(0, bits - _BITS)
    for path in _deal(held, chain([following], tables), stem, bits):
        yield from _sorted(_read_once(path), path, bits)


def _deal(held: list[pa.Table], rest: Iterator[pa.Table], stem: Path, bits: int) -> list[Path]:
    """Write the rows to files, which are in the order of their keys above the last `bits`."""
    paths = [stem.with_name(f"{stem.name}-{digit}") for digit in range(2**_BITS)]
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(pa.OSFile(str(path), "wb")) for path in paths]
        writers = [
            stack.enter_context(pa.ipc.new_stream(file, held[0].schema, options=options))
            for file in files
        ]
        while held:
            table = _sort(held)
            digits = (_keys(table) >> np.uint64(bits)) % np.uint64(len(paths))
            start = 0
            for writer, count in zip(writers, np.bincount(digits.astype(int)), strict=False):
                if count:
                    writer.write_table(table.slice(start, count))
                start += count
            del table
            held = _take_some(rest)
    return paths


def _take_some(tables: Iterator[pa.Table]) -> list[pa.Table]:
    held, size = [], 0
    for table in tables:
        held.append(table)
        if (size := size + table.nbytes) >= MEMORY_BYTES:
            break
    return held


def _sort(held: list[pa.Table]) -> pa.Table:
    """Empties `held`, so that its rows are in memory twice at most."""
    table = unsliced(pa.concat_tables(held))
    held.clear()
    return table.take(np.argsort(_keys(table)))


def _keys(table: pa.Table) -> HostArray:
    return np.asarray(table.column(0).to_numpy())


def _read_once(path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(path)) as file:
        for batch in pa.ipc.open_stream(file):
            yield pa.Table.from_batches([batch])
    path.unlink()
