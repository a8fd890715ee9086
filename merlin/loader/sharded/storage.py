"""Where the NumPy engine keeps its shards: in memory, or in memory-mapped files."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

import numpy as np

from merlin.loader.kernels.memory import HostArray, address
from merlin.loader.sharded.checkpoint import Folder, write_array
from merlin.loader.sharded.placement import PlacedTable, initial_values

_LINE = 64


def in_memory(table: PlacedTable, array_name: str, shard: int) -> HostArray:
    """A new shard's array.

    NumPy asks for huge pages, which random rows need, but does not align to cache lines.
    """
    shape = len(table.layout.rows(shard)), table.dim
    memory = np.empty(4 * shape[0] * shape[1] + _LINE, np.uint8)
    array: HostArray = np.ndarray(shape, np.float32, memory, -address(memory) % _LINE)
    table.fill(array, array_name, shard, initial_values)
    return array


class MappedFiles:
    """Makes shards in a private folder inside `directory`, which lasts as long as this object."""

    def __init__(self, directory: Folder) -> None:
        Path(directory).mkdir(parents=True, exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(prefix="shards-", dir=directory)).absolute()
        self._count = 0
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def __call__(self, table: PlacedTable, array_name: str, shard: int) -> HostArray:
        rows = table.layout.rows(shard)
        path = self._folder / f"{self._count}.{array_name}.{shard}.npy"
        self._count += 1
        # Written before it is mapped: a full disk under a mapping would kill the process.
        blocks = (initial_values(table, array_name, rows[block]) for block in table.blocks(rows))
        write_array(path, (len(rows), table.dim), blocks)
        return np.asarray(np.load(path, mmap_mode="r+"))


def _remove(folder: Path, creator: int) -> None:
    if os.getpid() == creator:  # A forked worker shares the files, but does not own them.
        shutil.rmtree(folder, ignore_errors=True)
