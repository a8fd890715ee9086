"""Tables in NumPy arrays and `.npy` files."""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from merlin.loader.columns.backends import HOST
from merlin.loader.kernels.lookup import UNKNOWN
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.pool import gather_vectors, pool_vectors
from merlin.loader.storage.manifest import Record, open_checked
from merlin.loader.storage.npy import write_npy
from merlin.loader.storage.urls import secrets_hidden
from merlin.loader.tables.table import Bags, Table, describe, pooled_dtype

_COPY_BYTES = 2**24


def adapt(source: object) -> Table | None:
    if isinstance(source, NpyFileTable):
        return source
    if isinstance(source, str | os.PathLike):
        return NpyFileTable(source, mapped=True)
    return NumpyTable(source) if isinstance(source, np.ndarray) else None


class NumpyTable:
    backend = HOST
    live = False

    def __init__(self, array: HostArray) -> None:
        self.shape, self.dtype = describe(array.shape, array.dtype.name)
        if not _has_plain_rows(array):
            if isinstance(array, np.memmap) and array.filename:
                raise ValueError(
                    f"The rows of {array.filename} are not contiguous, native numbers, so it "
                    "cannot be memory-mapped. Save np.ascontiguousarray(table, np.float32)."
                )
            array = np.array(array, array.dtype.newbyteorder("="), order="C")
        self.array = np.asarray(array)

    def gather(self, rows: HostArray, unknown: HostArray) -> HostArray:
        vectors = gather_vectors(self.array, rows.ravel(), unknown)
        if vectors.dtype != self.dtype:  # bfloat16, which would round the unknown vector.
            vectors = vectors.astype(self.dtype)
            vectors[rows.ravel() == UNKNOWN] = unknown
        return vectors.reshape(*rows.shape, self.shape[1])

    def pool(self, bags: Bags, unknown: HostArray) -> HostArray:
        table, rows = self.array, bags.rows
        if self.dtype.kind != "f":  # Rare enough not to deserve kernels of its own.
            table = self.gather(rows, unknown).astype(pooled_dtype(table.dtype))
            rows = np.arange(len(rows))
        sums = pool_vectors(table, rows, bags.offsets, bags.weights, bags.divisors, unknown)
        return sums.reshape(*bags.shape, self.shape[1])


class NpyFileTable(NumpyTable):
    """With a `record`, the file is a saved workflow's, and is mapped only if it matches."""

    def __init__(
        self, path: str | os.PathLike[str], mapped: bool, record: Record | None = None
    ) -> None:
        self._given = path  # A path into the cache keeps its entry there.
        self._path, self._record = os.path.abspath(os.path.expanduser(path)), record
        array = load_npy(path, mapped) if record is None else _map_checked(Path(path), record)
        try:
            super().__init__(array)
        except ValueError as error:
            error.add_note(f"In {path}.")
            raise
        self._memory = array.base
        self._advise("MADV_RANDOM")  # Read-ahead would pull in the whole file.

    def save(self, path: Path) -> None:
        """Copy the vectors that are in use, even if their file has been deleted or replaced."""
        step = max(1, _COPY_BYTES // self.array[:1].nbytes) if self.array.size else 1

        def blocks() -> Iterator[HostArray]:
            for start in range(0, self.shape[0], step):
                yield self.array[start : start + step]
                self._advise("MADV_DONTNEED")

        self._advise("MADV_SEQUENTIAL")
        try:
            write_npy(path, blocks(), self.array.dtype, self.shape[1])
        finally:
            self._advise("MADV_RANDOM")

    def __fspath__(self) -> str:
        return self._path

    def __reduce__(self) -> tuple[Any, ...]:
        # `load_source` keeps only the array of one that is not mapped.
        return NpyFileTable, (self._path, True, self._record)

    def _advise(self, advice: str) -> None:
        if isinstance(self._memory, mmap.mmap) and hasattr(mmap, advice):
            self._memory.madvise(getattr(mmap, advice))


@secrets_hidden()
def load_npy(path: str | os.PathLike[str], mapped: bool = False) -> HostArray:
    try:
        array = np.load(
            os.path.expanduser(path), mmap_mode="r" if mapped else None, allow_pickle=False
        )
    except (ValueError, EOFError, IsADirectoryError) as error:
        raise ValueError(
            f"{path} is not a whole .npy file of numbers or fixed-width strings. Write it with "
            "np.save (strings as array.astype(str)). For Parquet, a folder or another format, "
            "use EmbeddingOperator.from_file."
        ) from error
    if not isinstance(array, np.ndarray):
        array.close()
        raise ValueError(f"{path} holds several arrays; use EmbeddingOperator.from_file.")
    return array


def _map_checked(path: Path, record: Record) -> HostArray:
    with open_checked(path, record) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype.hasobject:
            raise ValueError(f"{path} is not a .npy file of numbers.")
        return np.memmap(file, dtype, "r", file.tell(), shape)


def _has_plain_rows(array: HostArray) -> bool:
    row_stride, item_stride = array.strides
    contiguous = item_stride == array.itemsize or array.shape[1] <= 1
    return contiguous and row_stride >= 0 and array.dtype.isnative and array.flags.aligned
