"""Requests to remote stores, made together and retried."""

import errno
import io
import random
import re
import time
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from gzip import BadGzipFile
from lzma import LZMAError
from typing import IO, Any, TypeVar, cast
from zipfile import BadZipFile

import fsspec
import pyarrow as pa

from merlin.loader.storage.stores import ask_for
from merlin.loader.storage.urls import without_secrets

ByteRange = tuple[int, int]
Result = TypeVar("Result")

CONCURRENCY = 8
OPENING_CONCURRENCY = 32
RETRY_DELAYS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_GAP = 16 * 2**10  # Bytes between two ranges that cost less than a second request.
_LONGEST = 16 * 2**20  # One connection is slower than several.
_QUERY = re.compile(r"""(https?://[^\s'"?]+)\?[^\s'"]*""")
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
_DAMAGE = (pa.ArrowException, EOFError, BadGzipFile, LZMAError, BadZipFile, zlib.error)


class StoreError(OSError):
    """A store failed to answer, which says nothing about the file that was asked for."""


def retry(request: Callable[[], Result]) -> Result:
    """Call `request` until it works, with longer and longer pauses, a bounded number of times."""
    attempts = 0
    while True:
        try:
            return request()
        except Exception as raised:  # Each store's client has error classes of its own.
            error, attempts = _explained(raised), attempts + 1
            if _is_permanent(error) or attempts > len(RETRY_DELAYS):
                failure = error
                break
        # Ranks must not retry in step, and the global generator is the user's.
        time.sleep(RETRY_DELAYS[attempts - 1] * random.SystemRandom().uniform(0.5, 1))
    # Raised out here, so that a traceback has no earlier error with a signed URL in it.
    if is_damage(failure):  # Its class would blame the file.
        failure = StoreError(str(failure))
    failure.add_note(f"Gave up on the file system at attempt {attempts}.")
    try:
        raise failure
    finally:  # Or a cycle through the traceback would keep every caller's objects alive.
        del error, failure


def without_query(text: str) -> str:
    """The part of a web address that names the file. To show one, use `without_secrets`."""
    return _QUERY.sub(r"\1", text)


def _explained(error: Exception) -> Exception:
    """`error` in the class that says whether to try again, and without any URL's secrets."""
    if isinstance(error, FileNotFoundError) and _is_from_aiohttp(error.__cause__):
        error = cast(Exception, error.__cause__)  # fsspec calls every failure over HTTP this.
    # aiohttp, gcsfs and the Hub's client each have their own place for the status.
    found = getattr(error, "status", None) or getattr(error, "code", None)
    status = found or getattr(getattr(error, "response", None), "status_code", None)
    text = without_secrets(str(error))
    # gcsfs marks a refusal only by this word.
    if status in (401, 403) or (type(error) is OSError and text.startswith("Forbidden")):
        return PermissionError(f"The store refused: {text}. Check the credentials or the link.")
    if status in (404, 410):
        return FileNotFoundError(text)
    if text != str(error) or _is_from_aiohttp(error):
        kind = next((kind for kind in _PERMANENT if isinstance(error, kind)), StoreError)
        return kind(text or type(error).__name__)
    return error


def _is_from_aiohttp(error: BaseException | None) -> bool:
    return isinstance(error, TimeoutError) or type(error).__module__.startswith("aiohttp")


def _is_permanent(error: Exception) -> bool:
    bad_path = getattr(error, "errno", None) in (errno.ENAMETOOLONG, errno.ELOOP)
    return bad_path or isinstance(error, _PERMANENT) or "Credentials" in type(error).__name__


def is_damage(error: Exception) -> bool:
    """Whether an error blames the contents of a file, and not the store that it is in."""
    if type(error) is OSError:  # Arrow and bz2 raise this too, but without the system's number.
        return error.errno is None
    return isinstance(error, _DAMAGE) and not isinstance(error, MemoryError)


class RangeIgnoredError(ValueError):
    """A server answered with the whole file, which is `content`."""

    def __init__(self, content: bytes) -> None:
        super().__init__("The server does not support ranges.")
        self.content = content


def fetch(
    filesystem: fsspec.AbstractFileSystem, path: str, size: int, ranges: Sequence[ByteRange]
) -> list[bytes]:
    """The bytes of each range of a file of `size`. Only those that failed are asked for again."""
    blocks = {one: b"" for one in ranges if one[0] >= one[1]}

    def request() -> None:
        wanted, failure = [one for one in ranges if one not in blocks], None
        for (start, stop), answer in zip(wanted, ask_for(filesystem, path, wanted), strict=True):
            if isinstance(answer, bytes) and len(answer) == size > stop - start:
                raise RangeIgnoredError(answer)
            try:
                blocks[start, stop] = _checked(answer, stop - start, path)
            except Exception as error:
                failure = error
        if failure is not None:
            raise failure

    if any(one not in blocks for one in ranges):
        retry(request)
    return [blocks[one] for one in ranges]


def _checked(answer: bytes | BaseException, size: int, path: str) -> bytes:
    if isinstance(answer, BaseException):
        raise answer
    if len(answer) != size:
        raise StoreError(f"Asked {path} for {size} bytes and got {len(answer)}.")
    return answer


def coalesce(ranges: Sequence[ByteRange]) -> list[ByteRange]:
    merged: list[ByteRange] = []
    for start, stop in sorted(ranges):
        if merged and start - merged[-1][1] <= _GAP and stop - merged[-1][0] <= _LONGEST:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return merged


class RangeReader(io.RawIOBase):
    """A file that holds `ranges` in memory and fetches exactly what is asked beyond them."""

    def __init__(
        self,
        fetch: Callable[[Sequence[ByteRange]], list[bytes]],
        size: int,
        ranges: Sequence[ByteRange],
    ) -> None:
        self._fetch, self._size, self._position = fetch, size, 0
        self._ranges = coalesce([(start, min(stop, size)) for start, stop in ranges])
        self._blocks = fetch(self._ranges)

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
        block = bisect_right(self._ranges, (start, self._size)) - 1
        if block >= 0 and stop <= self._ranges[block][1]:
            first = self._ranges[block][0]
            return self._blocks[block][start - first : stop - first]
        return self._fetch([(start, stop)])[0]


class ResumingReader(RangeReader):
    """Fills buffers from the store's own file, which reads ahead. A failure opens that again."""

    _opened: IO[bytes] | None = None

    def __init__(self, store: fsspec.AbstractFileSystem, path: str, size: int) -> None:
        super().__init__(partial(fetch, store, path, size), size, ())
        self._store, self._path = store, path

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._size - self._position))
        buffer[:size] = retry(lambda: self._request(size)) if size else b""
        self._position += size
        return size

    def _request(self, size: int) -> bytes:
        opened, self._opened = self._opened or self._store.open(self._path, "rb"), None
        if opened.tell() != self._position:
            opened.seek(self._position)
        data, self._opened = _checked(opened.read(size), size, self._path), opened
        return data

    def close(self) -> None:
        if self._opened is not None:
            self._opened.close()
        super().close()
