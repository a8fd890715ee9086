"""Keeps the whole cache within its size. What was used least recently goes first."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from merlin.loader.arguments import parse_bytes
from merlin.loader.storage.atomic import locked
from merlin.loader.storage.leases import ENTRY, last_use, remove_if_unused

DEFAULT_SIZE = "100GB"
RANGES = "ranges"
_KINDS = ("text", "events", "tables", "streams")
_RANGE = re.compile(r"[0-9a-f]{32}-\d+-\d+")
_KEPT_SHARE = 0.9
"""Of the limit, when room is made. The slack spares a search of the cache for each new range."""


@dataclass(frozen=True)
class Cache:
    """A cache folder and its limit in bytes. It stands wherever a `cache_dir` may."""

    folder: Path
    limit: int

    @staticmethod
    def of(cache_dir: str | os.PathLike[str] | None, size: int | str = DEFAULT_SIZE) -> "Cache":
        """By default our folder in the user's cache directory. A `Cache` has its own `size`."""
        if isinstance(cache_dir, Cache) and size == DEFAULT_SIZE:
            return cache_dir
        if cache_dir is None:
            home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            cache_dir = Path(home, "merlin-loader")
        return Cache(Path(cache_dir).expanduser().absolute(), parse_bytes("cache_size", size))

    def __fspath__(self) -> str:
        return str(self.folder)

    @contextlib.contextmanager
    def room_for(self, size: int) -> Iterator[bool]:
        """Make room for what the block adds. False if entries that are in use leave too little."""
        count = self.folder / ".bytes"  # Never too low, so that it spares most searches.
        with locked(self.folder / ".lock"):
            try:
                used = int(count.read_text())
            except (OSError, ValueError):
                used = None
            if used is None or used + size > self._allowance(used):
                used = self._make_room(size)
            with contextlib.suppress(OSError):  # It may be another user's.
                count.write_text(str(used + size))
            yield used + size <= self._allowance(used)

    def _allowance(self, used: int) -> int:
        """Other programs keep half of the room that the disk would have without us."""
        disk = shutil.disk_usage(self.folder)
        # Some mounted stores give their size as 0.
        return min(self.limit, (disk.free + used) // 2) if disk.total else self.limit

    def _make_room(self, size: int) -> int:
        """The bytes that are in use, once `size` more would fit."""
        items = sorted(self._items())
        used = sum(held for _, held, _ in items)
        if used + size > (allowance := self._allowance(used)):
            for _, held, path in items:
                if used + size > _KEPT_SHARE * allowance and _remove(path):
                    used -= held
        return used

    def _items(self) -> Iterator[tuple[int, int, Path]]:
        """The last use, size and path of all that is ours. `cache_dir` may hold other things."""
        for kind in (*_KINDS, RANGES):
            for path in (self.folder / kind).glob("*"):
                with contextlib.suppress(OSError):  # It has just been removed.
                    if kind == RANGES and _RANGE.fullmatch(path.name):
                        yield (status := path.stat()).st_mtime_ns, status.st_size, path
                    elif ENTRY.fullmatch(path.name):
                        yield last_use(path), size_of(path), path


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir() if path.is_file())


def _remove(path: Path) -> bool:
    if path.is_dir():
        return remove_if_unused(path)
    with contextlib.suppress(OSError):
        path.unlink()
    return not path.exists()
