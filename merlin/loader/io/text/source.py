"""One text file: its identity, its contents, and what was assumed in reading it."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import fsspec

from merlin.loader.io.text.blocks import Block, read_blocks
from merlin.loader.io.text.compression import unpacked_chunks
from merlin.loader.io.text.options import TextError

# What file systems call the details that change with a file's contents, in lower case.
_VERSION_KEYS = {"mtime", "created", "etag", "generation", "lastmodified", "last_modified", "crc"}


@dataclass(frozen=True)
class Source:
    filesystem: fsspec.AbstractFileSystem
    path: str
    encoding: str | None
    notes: list[str] = field(default_factory=list)

    def identity(self) -> dict[str, str]:
        """Describe the file so that another file, or a change to this one, gives another result."""
        self.filesystem.invalidate_cache(self.path)
        info = self.filesystem.info(self.path)
        version = {key.lower(): str(info[key]) for key in info if key.lower() in _VERSION_KEYS}
        if not version or info.get("islink"):
            version = self._version_of_target(bool(info.get("islink")))
        name = self.filesystem.unstrip_protocol(info["name"])
        return {"name": name, "size": str(info["size"] or 0), **version}

    def _version_of_target(self, is_link: bool) -> dict[str, str]:
        if is_link:  # The details of a link can be its own, not those of its target.
            with contextlib.suppress(OSError):
                target = os.stat(self.path)
                return {"target": f"{target.st_ino} {target.st_size} {target.st_ctime_ns}"}
        digest = hashlib.sha256()
        with self.filesystem.open(self.path, "rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
        return {"sha256": digest.hexdigest()}

    def blocks(self, size: int, advance: Callable[[int], object] = int) -> Iterator[Block]:
        """Yield the file's lines, telling `advance` how many more stored bytes have been read."""
        return read_blocks(self._chunks(advance), self.encoding, size, self.note)

    def _chunks(self, advance: Callable[[int], object]) -> Iterator[bytes]:
        with self.filesystem.open(self.path, "rb") as file:
            position = 0
            for chunk in unpacked_chunks(file):
                advance(file.tell() - position)
                position = file.tell()
                yield chunk

    def note(self, message: str) -> None:
        """Keep a warning for the user."""
        if (message := f"{self.path}: {message}") not in self.notes:
            self.notes.append(message)

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except TextError as error:
            raise ValueError(f"Cannot read {self.path}: {error}") from error.__cause__
