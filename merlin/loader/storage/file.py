"""One file on any file system, as it was when it was found."""

import datetime
import hashlib
import io
import os
import re
import stat
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from merlin.loader.storage import remote
from merlin.loader.storage.atomic import atomic_path, finish_swap
from merlin.loader.storage.ranges import RangeCache
from merlin.loader.storage.remote import ByteRange, retry, without_query, without_secrets
from merlin.loader.storage.stores import look_at, reconnected, speaks

Location = str | os.PathLike[str]

# What the common stores call the thing that changes when an object is replaced, best first.
# On GCS the etag also changes with an object's metadata.
_VERSIONS = (
    *("generation", "blobid", "etag", "xethash", "md5hash", "crc"),
    *("mtime", "lastmodified", "created"),
)
_EXTRAS = {"s3": "'merlin-loader[s3]'", "s3a": "'merlin-loader[s3]'", "gs": "gcsfs", "gcs": "gcsfs"}


def locate(
    location: Location, storage_options: Mapping[str, Any] | None
) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of a path or URL, and the path within it."""
    location = os.fspath(location)
    if "://" not in location:  # fsspec would take "::" in a local name for a chain of stores.
        local = fsspec.filesystem("file")
        path = local._strip_protocol(location)
        if not os.path.exists(path):
            for place in reversed([real := Path(os.path.realpath(path)), *real.parents]):
                finish_swap(place)
        return local, path
    try:
        filesystem, path = fsspec.core.url_to_fs(location, **(storage_options or {}))
    except ImportError as error:
        if package := _EXTRAS.get(location.partition("://")[0]):
            raise ImportError(
                f"To use {without_query(location)}, run: pip install {package}"
            ) from error
        raise
    filesystem.invalidate_cache()  # An earlier listing may be out of date.
    return filesystem, path.rstrip("/")


def local_path(location: Location, what: str) -> Path:
    """`Path` would take a URL for a local folder, which may vanish with the machine."""
    if "://" in os.fspath(location):
        raise ValueError(
            f"{what} is in a local or mounted folder, not at {without_secrets(location)}. Use "
            "such a folder, and copy it to or from there."
        )
    return Path(location).expanduser()


@dataclass(frozen=True)
class File:
    _filesystem: fsspec.AbstractFileSystem
    path: str
    size: int
    version: tuple[str, str] | None  # One of `_VERSIONS`, and its value.
    ranges: RangeCache | None = None  # Where to keep what is fetched.
    _process: int = field(default_factory=os.getpid)

    @classmethod
    def at(
        cls, filesystem: fsspec.AbstractFileSystem, path: str, info: Mapping[str, Any] | None = None
    ) -> Self:
        """The file as it is now, or as a listing's `info` has just shown it."""
        if isinstance(filesystem, LocalFileSystem):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):  # Opening a pipe could wait for ever.
                raise ValueError(
                    f"{path} is not a regular file. Data is read more than once, so save what "
                    "comes from a pipe to a file first."
                )
            return cls(filesystem, path, status.st_size, ("mtime", str(status.st_mtime_ns)))
        if info is None or info.get("size") is None:
            info = retry(lambda: look_at(filesystem, path))
        if info.get("size") is None:
            raise ValueError(
                f"The server does not say how large {without_query(path)} is, so parts of it "
                "cannot be read. Download it first."
            )
        facts = {re.sub("[-_]", "", key.lower()): value for key, value in info.items() if value}
        version = next(((key, _plain(facts[key])) for key in _VERSIONS if key in facts), None)
        return cls(filesystem, path, int(info["size"]), version)

    @property
    def filesystem(self) -> fsspec.AbstractFileSystem:
        is_inherited = self._process != os.getpid() and not self.is_local
        return reconnected(self._filesystem) if is_inherited else self._filesystem

    @property
    def is_local(self) -> bool:
        return isinstance(self._filesystem, LocalFileSystem)

    @property
    def name(self) -> str:
        """For messages, and so without a URL's signature."""
        return self.path if self.is_local else without_query(self._url)

    def read(self, start: int, stop: int) -> bytes:
        return self._fetch([(start, min(stop, self.size))])[0]

    def open(self, ranges: Sequence[ByteRange] = ()) -> pa.NativeFile:
        """Open the file. A remote one fetches `ranges` at once, and anything else on demand."""
        if self.is_local:
            # A memory map decodes a little faster, but kills the process if the file shrinks.
            return pa.OSFile(self.path)
        return pa.PythonFile(remote.RangeReader(self._fetch, self.size, ranges), "r")

    def stream(self) -> io.BufferedReader:
        """Open the file to read it through. A remote one reads ahead, and retries."""
        if self.is_local:
            return open(self.path, "rb")
        if speaks(self._filesystem, "http"):
            self._download([(0, min(1, self.size))])  # Shows whether the server has ranges.
            if whole := self._whole():
                return open(whole, "rb")
        return io.BufferedReader(remote.ResumingReader(self.filesystem, self.path, self.size))

    def identity(self) -> list[object]:
        """JSON values that differ for another file, and once this one has changed."""
        evidence: object = None
        if self.is_local:  # A copy can keep its size and mtime, and a link can be moved.
            evidence = os.path.realpath(self.path), os.stat(self.path).st_ctime_ns
        elif self.version is None:
            with self.stream() as stream:
                evidence = hashlib.file_digest(stream, "sha256").hexdigest()
        return [self.path if self.is_local else self._url, self.size, self.version, evidence]

    def check_unchanged(self) -> None:
        now = self.at(self.filesystem, self.path)
        comparable = (self.version or "?")[0] == (now.version or "?")[0]
        if now.size != self.size or (comparable and now.version != self.version):
            raise OSError(
                f"{self.name} has changed since the Dataset was made. Make a new Dataset, and "
                "write new data under new names while a job runs."
            )

    @property
    def _url(self) -> str:
        return str(self._filesystem.unstrip_protocol(self.path))

    @property
    def _key(self) -> str:
        return hashlib.sha256(repr((self._url, self.size, self.version)).encode()).hexdigest()[:32]

    def _fetch(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        if self.ranges is None:
            return self._download(ranges)
        names = {one: f"{self._key}-{one[0]}-{one[1]}" for one in ranges}
        found = {one: self.ranges.get(name, one[1] - one[0]) for one, name in names.items()}
        blocks = {one: block for one, block in found.items() if block is not None}
        if missing := [one for one in names if one not in blocks]:
            blocks |= zip(missing, self._download(missing), strict=True)
            self.check_unchanged()  # Or the new bytes would be kept under the old version.
            for one in missing:
                self.ranges.put(names[one], blocks[one])
        return [blocks[one] for one in ranges]

    def _download(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        if whole := self._whole():
            return remote.fetch(fsspec.filesystem("file"), str(whole), self.size, ranges)
        try:
            return remote.fetch(self.filesystem, self.path, self.size, ranges)
        except remote.RangeIgnoredError as answer:
            with atomic_path(Path(_downloads().name, self._key)) as draft:
                draft.write_bytes(answer.content)
            return [answer.content[start:stop] for start, stop in ranges]

    def _whole(self) -> Path | None:
        """The copy of a file whose server sends all of it or nothing, if there is one."""
        if not _downloads.cache_info().currsize:
            return None
        return path if (path := Path(_downloads().name, self._key)).exists() else None


@cache
def _downloads() -> tempfile.TemporaryDirectory[str]:
    """Removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="merlin-loader-")


def _plain(version: Any) -> str:
    """A listing and a look at one file may give the same version in different forms."""
    if isinstance(version, datetime.datetime):
        version = version.timestamp()
    return f"{version:.3f}" if isinstance(version, float) else str(version).strip('"')
