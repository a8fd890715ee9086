"""One file on any file system, as it was when it was found."""

import datetime
import glob
import hashlib
import io
import os
import re
import secrets
import stat
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from merlin.loader.extras import install_command
from merlin.loader.storage import remote
from merlin.loader.storage.atomic import atomic_path, finish_swap
from merlin.loader.storage.leases import ENTRY, Lease, lease_on
from merlin.loader.storage.owners import host
from merlin.loader.storage.range_cache import RangeCache
from merlin.loader.storage.remote import ByteRange, retry
from merlin.loader.storage.stores import look_at, reconnected, speaks
from merlin.loader.storage.urls import without_secrets

Location = str | os.PathLike[str]

# What the common stores call the thing that changes when an object is replaced, best first.
# On GCS the etag also changes with an object's metadata.
_VERSIONS = ("generation", "blobid", "etag", "xethash", "md5hash", "crc")
_TIMES = ("mtime", "lastmodified", "created")  # Two contents can have one, so they prove less.
_SIGNATURE = re.compile(
    r"(?<=[?&])(x-amz-|x-goog-|(awsaccesskeyid|expires|key-pair-id|policy|sig|signature)=)[^&]*&?",
    re.IGNORECASE,
)
_LOGIN = re.compile(r"/?[^/]*:.*@")
_TAIL_BYTES = 2**16
_INSTALL_COMMANDS = {
    **dict.fromkeys(["s3", "s3a"], install_command("s3")),
    **dict.fromkeys(["gs", "gcs"], "pip install gcsfs"),
}


def locate(
    location: Location, storage_options: Mapping[str, Any] | None
) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of a path or URL, and the path within it."""
    location = os.fspath(location)
    if (url := re.fullmatch(r"file://(?:localhost)?(/.*)", location)) and "::" not in location:
        # Iceberg, and people, also put file:// before a path without escaping it.
        is_literal = os.path.lexists(url[1]) or glob.glob(url[1])
        location = url[1] if is_literal else unquote(url[1], errors="surrogateescape")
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
        if command := _INSTALL_COMMANDS.get(location.partition("://")[0]):
            raise ImportError(f"To use {without_secrets(location)}, run: {command}") from error
        raise
    if "://" not in path and _LOGIN.match(path) and without_secrets(location) != location:
        raise ValueError(  # The store would take it for a name, and repeat it in its errors.
            f"The store of {without_secrets(location)} takes no password in a URL. Pass it in "
            "storage_options=."
        )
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
    version: tuple[str, str] | None  # One of `_VERSIONS` or `_TIMES`, and its value.
    ranges: RangeCache | None = None  # Where to keep what is fetched.
    _inode: "_Inode | None" = field(default=None, compare=False)
    _lease: Lease | None = field(default=None, compare=False)  # If it is in the cache.
    _token: str = field(default_factory=lambda: secrets.token_hex(8), compare=False)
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
            folder = os.path.dirname(path)
            lease = lease_on(Path(folder)) if ENTRY.fullmatch(os.path.basename(folder)) else None
            mtime = "mtime", str(status.st_mtime_ns)
            return cls(filesystem, path, status.st_size, mtime, None, _Inode(status), lease)
        if info is None or info.get("size") is None:
            info = retry(lambda: look_at(filesystem, path))
        if info.get("size") is None:
            raise ValueError(
                f"The server does not say how large {without_secrets(path)} is, so parts of it "
                "cannot be read. Download it first."
            )
        facts = {re.sub("[-_]", "", key.lower()): value for key, value in info.items() if value}
        version = next(
            ((key, _plain(facts[key])) for key in _VERSIONS + _TIMES if key in facts), None
        )
        return cls(filesystem, path, int(info["size"]), version)

    @property
    def filesystem(self) -> fsspec.AbstractFileSystem:
        is_inherited = self._process != os.getpid() and not self.is_local
        return reconnected(self._filesystem) if is_inherited else self._filesystem

    @property
    def is_local(self) -> bool:
        return isinstance(self._filesystem, LocalFileSystem)

    @property
    def is_versioned(self) -> bool:
        """Whether its store promises another `version` for other contents."""
        return self.version is not None and self.version[0] in _VERSIONS

    @property
    def name(self) -> str:
        """For messages, and so without a URL's secrets."""
        return self.path if self.is_local else without_secrets(self._url)

    def read(self, start: int, stop: int) -> bytes:
        return self._fetch([(start, min(stop, self.size))])[0]

    def open(self, ranges: Sequence[ByteRange] = ()) -> pa.NativeFile:
        """Open the file. A remote one fetches `ranges` at once, and anything else on demand."""
        if self._inode is not None:
            self._inode.remember_tail(self.path)
            # A memory map decodes a little faster, but kills the process if the file shrinks.
            return pa.OSFile(self.path)
        return pa.PythonFile(remote.RangeReader(self._fetch, self.size, ranges), "r")

    def stream(self) -> io.BufferedReader:
        """Open the file to read it through. A remote one reads ahead, and retries."""
        if self._inode is not None:
            self._inode.remember_tail(self.path)
            return open(self.path, "rb")
        if speaks(self._filesystem, "http"):
            self._download([(0, min(1, self.size))])  # Shows whether the server has ranges.
            if whole := self._whole():
                return open(whole, "rb")
        return io.BufferedReader(remote.ResumingReader(self.filesystem, self.path, self.size))

    def identity(self) -> str:
        """`SOURCE-VERSION`: a hash of its name, and one that differs once it has changed."""
        evidence: object
        if self._lease is not None:  # An entry's name says what it holds, and what it is about.
            return f"{self._lease.entry.name}/{os.path.basename(self.path)}"
        if self.is_local:  # A copy can keep its size and mtime, and a link can be moved.
            evidence = os.path.realpath(self.path), self.version, os.stat(self.path).st_ctime_ns
        elif self.is_versioned:
            evidence = self._key
        else:
            with self.stream() as stream:
                evidence = hashlib.file_digest(stream, "sha256").hexdigest()
        return f"{digest(self.name)}-{digest([self.name, self.size, evidence])}"

    def still_is(self, identity: str) -> bool:
        """Whether all that was read since `identity` was taken came from one version."""
        return bool(self._whole()) or self.at(self.filesystem, self.path).identity() == identity

    def check_unchanged(self) -> None:
        if self._lease is not None:
            self._lease.renew()
        if self._inode is not None:
            status = os.stat(self.path)
            found = status.st_size, ("mtime", str(status.st_mtime_ns))
            is_same = found == (self.size, self.version) and self._inode.is_same(self.path, status)
        else:
            now = self.at(self.filesystem, self.path)
            comparable = (self.version or "?")[0] == (now.version or "?")[0]
            is_same = now.size == self.size and (now.version == self.version or not comparable)
        if not is_same:
            raise OSError(
                f"{self.name} has changed since the Dataset was made. Make a new Dataset, and "
                "write new data under new names while a job runs."
            )

    @property
    def _url(self) -> str:
        return str(self._filesystem.unstrip_protocol(self.path))

    @property
    def _key(self) -> str:
        """Names copies of its bytes. Without a version they serve only this look at the file."""
        version = self.version if self.is_versioned else self._token
        return digest([_SIGNATURE.sub("", self._url).rstrip("?&"), self.size, version], 32)

    def _fetch(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        if self.ranges is None or not self.is_versioned:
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
        if self.is_local or not _downloads.cache_info().currsize:
            return None
        return path if (path := Path(_downloads().name, self._key)).exists() else None


class _Inode:
    """Tells a local file from a replacement with its size and mtime, as `cp -p` can leave.

    That changes the ctime, but so do `chmod` and a new link, which must not end a job. So then the
    inode must be the same, and so must the end of the file, where a footer describes all the rest.
    """

    def __init__(self, status: os.stat_result) -> None:
        self._host, self._number, self._ctime = host(), status.st_ino, status.st_ctime_ns
        self._tail: int | None = None

    def remember_tail(self, path: str) -> None:
        if self._tail is None:
            self._tail = _tail_of(path)

    def is_same(self, path: str, status: os.stat_result) -> bool:
        if status.st_ctime_ns != self._ctime:
            # Another machine may have a copy of its own.
            is_replaced = status.st_ino != self._number and self._host == host()
            if is_replaced or _tail_of(path) != self._tail:
                return False
            self._ctime = status.st_ctime_ns
        return True


def digest(value: object, length: int = 16) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:length]


def _tail_of(path: str) -> int:
    with open(path, "rb", buffering=0) as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return zlib.crc32(file.read(_TAIL_BYTES))


@cache
def _downloads() -> tempfile.TemporaryDirectory[str]:
    """Removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="merlin-loader-")


def _plain(version: Any) -> str:
    """A listing and a look at one file may give the same version in different forms."""
    if isinstance(version, datetime.datetime):
        version = version.timestamp()
    return f"{version:.3f}" if isinstance(version, float) else str(version).strip('"')
