"""Opens pyarrow's Parquet readers, and keeps a bounded number of them open between reads."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

MAX_IDLE = 64  # For all data sets together.


def open_reader(
    source: pa.NativeFile | None,
    footer: pq.FileMetaData | None = None,
    int96_unit: str = "ns",
    buffer_size: int = 0,
) -> pq.ParquetReader:
    """The reader beneath `ParquetFile`, which would index every column's path each time.

    With no `source` it knows only `footer`. With a `buffer_size`, it reads a column chunk that many
    bytes at a time and not whole.
    """
    reader = pq.ParquetReader()
    reader.open(
        pa.BufferReader(b"") if source is None else source,
        metadata=footer,
        buffer_size=buffer_size,
        pre_buffer=False,  # It reads on Arrow's own threads, and is no faster.
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
    )
    return reader


class Handles:
    """The idle readers of one file. Each serves one thread at a time, and closes when dropped.

    Opening a Parquet reader gives up the GIL several times, which on a busy interpreter takes
    longer than decoding a row group.
    """

    _lock = threading.Lock()
    _oldest_first: list["weakref.ref[Handles]"] = []  # noqa: RUF012

    def __init__(self) -> None:
        self._idle: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Handles, ()

    @contextlib.contextmanager
    def borrow(self, make: Callable[[], Any]) -> Iterator[Any]:
        with self._lock:
            handle = self._idle.pop() if self._idle else None
            if handle is not None:
                self._oldest_first.remove(weakref.ref(self))
        if handle is None:
            handle = make()
        yield handle  # After an error its state is unknown, so it is not kept.
        with self._lock:
            self._idle.append(handle)
            self._oldest_first.append(weakref.ref(self))
            if len(self._oldest_first) > MAX_IDLE and (oldest := self._oldest_first.pop(0)()):
                oldest._idle.pop(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=Handles._lock.acquire,
        after_in_parent=Handles._lock.release,
        after_in_child=Handles._lock.release,
    )
