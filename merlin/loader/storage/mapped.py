"""A file that stays readable after it is deleted or replaced, without holding a descriptor."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

_BLOCK_BYTES = 2**22
_LIBC = ctypes.CDLL(None) if os.name == "posix" else None


class MappedFile:
    """Python's own maps each keep a descriptor, and a checkpoint can have thousands of files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with pa.memory_map(str(path)) as file:
            self.buffer = file.read_buffer()

    def blocks(self) -> Iterator[memoryview]:
        for start in range(0, self.buffer.size, _BLOCK_BYTES):
            yield memoryview(self.buffer)[start : start + _BLOCK_BYTES]
            self.release()

    def release(self) -> None:
        """Take the pages that were read out of this process. They are read again on demand."""
        if _LIBC is not None:
            place, size = ctypes.c_void_p(self.buffer.address), ctypes.c_size_t(self.buffer.size)
            _LIBC.madvise(place, size, mmap.MADV_DONTNEED)
