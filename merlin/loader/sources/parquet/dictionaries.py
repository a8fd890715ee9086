"""Keeps decompressed dictionaries, which every run of a row group would decompress again."""

import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.parquet.group import reserve


class Dictionaries(NamedTuple):
    """Those of one row group. Each array has a number for each column."""

    memory: pa.Buffer
    addresses: HostArray  # 0 for a column that has no room here.
    entries: HostArray  # 0 until a run has decompressed the dictionary.


class DictionaryStore:
    """Makes room for the row groups that ask first, up to a limit that begins at 0.

    Nothing is evicted. An epoch spreads a group's runs as far apart as it can, so the group that
    has waited longest is the one that is needed next.
    """

    def __init__(self) -> None:
        self._groups: dict[Hashable, Dictionaries] = {}
        self._limit = self._held = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return DictionaryStore, ()

    def limit_to(self, size: int) -> None:
        """Call before any thread reads."""
        self._limit = size
        self._lock = threading.Lock()  # A fork may have copied the last one while it was held.
        if self._held > size:
            self._groups, self._held = {}, 0

    def room_for(self, group: Hashable, sizes: HostArray) -> Dictionaries | None:
        """For a group's dictionaries, which have `sizes`, unless they do not fit."""
        with self._lock:
            if group not in self._groups and 0 < sizes.sum() <= self._limit - self._held:
                memory, addresses = reserve(sizes)
                entries = np.zeros_like(sizes)
                self._groups[group] = Dictionaries(memory, addresses * (sizes > 0), entries)
                self._held += memory.size
            return self._groups.get(group)
