"""Keeps what was fetched from remote files on a local disk, for every process of the machine."""

import contextlib
import os
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path

from merlin.loader.errors import PerformanceWarning
from merlin.loader.storage.atomic import atomic_path, locked
from merlin.loader.storage.drafts import PARTIAL

_KEPT_SHARE = 0.9
"""Of `limit`, when room is made. The slack spares a search of the folder for each new range."""


@dataclass(frozen=True)
class RangeCache:
    """A file for each range, of at most `limit` bytes in all. The least recently used go first."""

    folder: Path
    limit: int

    def get(self, name: str, size: int) -> bytes | None:
        with contextlib.suppress(OSError):
            if len(content := (self.folder / name).read_bytes()) == size:
                with contextlib.suppress(OSError):  # It may be another user's.
                    os.utime(self.folder / name)
                return content
        return None

    def put(self, name: str, content: bytes) -> None:
        if len(content) > self.limit:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked(self.folder / ".lock") as is_alone:
                used = self._make_room(len(content), is_alone)
                # Counted first, so that a process that dies here leaves the count too high.
                (self.folder / ".bytes").write_text(str(used + len(content)))
                with atomic_path(self.folder / name) as draft:
                    draft.write_bytes(content)
        except OSError as error:
            warnings.warn(
                f"Cannot write to the cache in {self.folder} ({error.strerror}), so data will be "
                "fetched again. Choose another cache_dir, or a smaller cache_size.",
                PerformanceWarning,
                stacklevel=2,
            )

    def _make_room(self, size: int, is_alone: bool) -> int:
        """The bytes that are in use, once `size` more would fit."""
        with contextlib.suppress(OSError, ValueError):
            if (used := int((self.folder / ".bytes").read_text())) + size <= self.limit:
                return used
        entries = []
        for entry in os.scandir(self.folder):
            if not entry.name.startswith("."):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
            elif is_alone and entry.name.endswith(PARTIAL):
                shutil.rmtree(entry.path, ignore_errors=True)
        used = sum(held for _, held, _ in entries)
        for _, held, path in sorted(entries) if used + size > self.limit else ():
            if used + size <= _KEPT_SHARE * self.limit:
                break
            Path(path).unlink(missing_ok=True)
            used -= held
        return used
