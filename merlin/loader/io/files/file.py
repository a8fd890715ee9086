"""One file, as it was when the data set was made."""

import datetime
import os
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from merlin.loader.io.files.remote import RangeReader, Span, fetch, retry

# What the common stores call the thing that changes when an object is replaced, best first.
_VERSIONS = ("ETag", "etag", "generation", "md5Hash", "mtime", "LastModified", "created")


@dataclass(frozen=True)
class File:
    filesystem: fsspec.AbstractFileSystem
    path: str
    size: int
    version: Any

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
            return cls(filesystem, path, status.st_size, status.st_mtime_ns)
        if info is None or info.get("size") is None:
            filesystem.invalidate_cache(path)
            info = retry(lambda: filesystem.info(path))
        version = next(((key, _plain(info[key])) for key in _VERSIONS if info.get(key)), None)
        return cls(filesystem, path, int(info["size"]), version)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    @property
    def name(self) -> str:
        return self.path if self.is_local else str(self.filesystem.unstrip_protocol(self.path))

    def read(self, start: int, stop: int) -> bytes:
        return fetch(self.filesystem, self.path, [(start, min(stop, self.size))])[0]

    def open(self, spans: Sequence[Span] = ()) -> pa.NativeFile:
        """Open the file. A remote one fetches `spans` at once, and anything else on demand."""
        if self.is_local:
            # A memory map decodes a little faster, but kills the process if the file shrinks.
            return pa.OSFile(self.path)
        return pa.PythonFile(RangeReader(self.filesystem, self.path, self.size, spans), "r")

    def check_unchanged(self) -> None:
        now = self.at(self.filesystem, self.path)
        comparable = self.is_local or (self.version or "?")[0] == (now.version or "?")[0]
        if now.size != self.size or (comparable and now.version != self.version):
            raise OSError(
                f"{self.name} has changed since the Dataset was made. Make a new Dataset, and "
                "write new data under new names while a job runs."
            )


def _plain(version: Any) -> str:
    """A listing and a look at one file may give the same version in different forms."""
    if isinstance(version, datetime.datetime):
        version = version.timestamp()
    return f"{version:.3f}" if isinstance(version, float) else str(version).strip('"')
