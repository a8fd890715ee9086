"""Keeps what was fetched from remote files on a local disk, for every process of the machine."""

import contextlib
import os
import warnings
import zlib
from dataclasses import dataclass

from merlin.loader.errors import PerformanceWarning
from merlin.loader.storage.drafts import draft_folder
from merlin.loader.storage.room import RANGES, Cache

_CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class RangeCache:
    """A file for each range, which holds its checksum and then its bytes."""

    cache: Cache

    def get(self, name: str, size: int) -> bytes | None:
        """None if it is missing or damaged."""
        path = self.cache.folder / RANGES / name
        with contextlib.suppress(OSError), open(path, "rb") as file:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read(size)
            if len(content) == size and checksum == _checksum(name, content):
                with contextlib.suppress(OSError):  # It may be another user's.
                    os.utime(path)
                return content
        return None

    def put(self, name: str, content: bytes) -> None:
        folder, size = self.cache.folder / RANGES, _CHECKSUM_BYTES + len(content)
        if size > self.cache.limit:
            return
        try:
            # Drafts lie apart, so that a search for dead ones does not list every range. Nothing
            # waits for the disk, since the checksum shows what a power cut has lost.
            with draft_folder(folder / ".drafts" / "range") as scratch:
                with open(scratch / name, "wb") as file:
                    file.writelines([_checksum(name, content), content])
                with self.cache.room_for(size) as fits:
                    if fits:
                        os.replace(scratch / name, folder / name)
        except OSError as error:
            warnings.warn(
                f"Cannot write to the cache in {folder} ({error.strerror}), so data will be "
                "fetched again. Choose another cache_dir, or a smaller cache_size.",
                PerformanceWarning,
                stacklevel=2,
            )


def _checksum(name: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES, "little")
