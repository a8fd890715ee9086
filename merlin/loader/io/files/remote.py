"""Byte ranges of remote files, fetched together and retried."""

import errno
import io
import random
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import TypeVar

import fsspec
import pyarrow as pa

Span = tuple[int, int]
Result = TypeVar("Result")

CONCURRENCY = 8
OPENING_CONCURRENCY = 32
RETRY_DELAYS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_GAP = 16 * 2**10  # Bytes between two spans that cost less than a second request.
_LONGEST = 16 * 2**20  # One connection is slower than several.
_GAVE_UP = "Gave up on the file system at attempt"
_PERMANENT = (
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ImportError,
    NotImplementedError,
    TypeError,
    ValueError,
)


def retry(request: Callable[[], Result]) -> Result:
    """Call `request` until it works, with longer and longer pauses, a bounded number of times."""
    attempts = 0
    while True:
        try:
            return request()
        except Exception as error:  # Each store's client has error classes of its own.
            attempts += 1
            if _is_permanent(error) or attempts > len(RETRY_DELAYS):
                error.add_note(f"{_GAVE_UP} {attempts}.")
                raise
        # Ranks must not retry in step, and the global generator is the user's.
        time.sleep(RETRY_DELAYS[attempts - 1] * random.SystemRandom().uniform(0.5, 1))


def _is_permanent(error: Exception) -> bool:
    bad_path = getattr(error, "errno", None) in (errno.ENAMETOOLONG, errno.ELOOP)
    return bad_path or isinstance(error, _PERMANENT) or "Credentials" in type(error).__name__


def is_damage(error: Exception) -> bool:
    """Whether an error blames the contents of a file, and not the store that it is in."""
    if any(note.startswith(_GAVE_UP) for note in getattr(error, "__notes__", ())):
        return False
    return isinstance(error, OSError | pa.ArrowException) and not (
        isinstance(error, MemoryError) or getattr(error, "errno", None)
    )


def fetch(filesystem: fsspec.AbstractFileSystem, path: str, spans: Sequence[Span]) -> list[bytes]:
    """The bytes of each span. Only the spans that failed are asked for again."""
    blocks = {span: b"" for span in spans if span[0] >= span[1]}

    def request() -> None:
        wanted = [span for span in spans if span not in blocks]
        starts, stops = [span[0] for span in wanted], [span[1] for span in wanted]
        answers = filesystem.cat_ranges([path] * len(wanted), starts, stops) if wanted else []
        failure = None
        for (start, stop), answer in zip(wanted, answers, strict=True):
            if isinstance(answer, BaseException):
                failure = answer
            elif len(answer) != stop - start:
                failure = OSError(f"Asked {path} for {stop - start} bytes and got {len(answer)}.")
            else:
                blocks[start, stop] = answer
        if failure is not None:
            raise failure

    retry(request)
    return [blocks[span] for span in spans]


def coalesce(spans: Sequence[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start - merged[-1][1] <= _GAP and stop - merged[-1][0] <= _LONGEST:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return merged


class RangeReader(io.RawIOBase):
    """A file that holds `spans` in memory and fetches exactly what is asked beyond them."""

    def __init__(
        self, filesystem: fsspec.AbstractFileSystem, path: str, size: int, spans: Sequence[Span]
    ) -> None:
        self._filesystem, self._path, self._size, self._position = filesystem, path, size, 0
        self._spans = coalesce([(start, min(stop, size)) for start, stop in spans])
        self._blocks = fetch(filesystem, path, self._spans)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position = stop = self._size if size < 0 else min(start + size, self._size)
        block = bisect_right(self._spans, (start, self._size)) - 1
        if block >= 0 and stop <= self._spans[block][1]:
            first = self._spans[block][0]
            return self._blocks[block][start - first : stop - first]
        return fetch(self._filesystem, self._path, [(start, stop)])[0]
