"""Says which processes use a cache entry, so that no other removes it.

Each has an empty file in the entry's folder `.users`. Whoever wants to remove the entry first
removes that folder, which the system allows only while it is empty. So no lock is needed.
"""

import contextlib
import os
import re
import time
import weakref
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from merlin.loader.storage.drafts import discard
from merlin.loader.storage.owners import DAY, is_running, new_owner

USERS = ".users"
SUBJECT = re.compile(r"(?P<source>[0-9a-f]{16})-(?P<version>[0-9a-f]{16})")
"""Which file something is about, and what that file held."""
ENTRY = re.compile(rf"{SUBJECT.pattern}-[0-9a-f]{{32}}")

_RENEW_SECONDS = 3600
_LAPSE_SECONDS = 7 * DAY  # For a process on another machine, which may have been killed.


class Lease:
    """This process's use of an entry, which ends when this is dropped."""

    def __init__(self, entry: Path) -> None:
        self.entry = entry
        self._begin()

    def take(self) -> bool:
        """False if the entry is missing, or is being removed."""
        if self._process != os.getpid():  # A fork may outlive its parent.
            self._begin()
        self._taken = time.monotonic()
        try:
            (self.entry / USERS / self.owner).touch()
        except OSError as error:  # An entry that cannot be written can still be read.
            return not isinstance(error, FileNotFoundError | NotADirectoryError)
        return True

    def renew(self) -> None:
        if self._process != os.getpid() or time.monotonic() - self._taken > _RENEW_SECONDS:
            self.take()

    def __reduce__(self) -> tuple[Any, ...]:
        return lease_on, (self.entry,)

    def _begin(self) -> None:
        self.owner, self._process, self._taken = new_owner(), os.getpid(), 0.0
        # Unlike `weakref.finalize`, this also runs when a worker process ends, and never in a fork.
        Finalize(self, _end, [self.entry / USERS / self.owner], exitpriority=0)
        with contextlib.suppress(OSError):
            for user in (self.entry / USERS).iterdir():
                if is_running(user.name) is False:
                    _end(user)


class HeldPath(type(Path())):  # type: ignore[misc]
    """The path of an entry, or of a file in it, which keeps the entry for as long as it lives."""

    lease: Lease | None = None

    def __truediv__(self, name: str) -> Path:
        if self.lease is not None:
            self.lease.renew()
        return held(Path(self, name), self.lease)

    def __reduce__(self) -> tuple[Any, ...]:
        return held, (Path(self), self.lease)


_LEASES: "weakref.WeakValueDictionary[Path, Lease]" = weakref.WeakValueDictionary()


def lease_on(entry: Path) -> Lease:
    """One for each entry, however many of its files are in use."""
    if (lease := _LEASES.get(entry)) is None:
        lease = _LEASES[entry] = Lease(entry)
        lease.take()
    return lease


def held(path: Path, lease: Lease | None) -> Path:
    result = HeldPath(path)
    result.lease = lease
    return result


def last_use(entry: Path) -> int:
    """When a use last began or ended, in nanoseconds."""
    with contextlib.suppress(OSError):
        return (entry / USERS).stat().st_mtime_ns
    return 0


def remove_if_unused(entry: Path) -> bool:
    try:
        with contextlib.suppress(FileNotFoundError):
            for user in filter(_has_ended, list((entry / USERS).iterdir())):
                _end(user)
            (entry / USERS).rmdir()
        discard(entry)
    except OSError:  # It is in use, or another user's.
        return False
    return True


def _has_ended(user: Path) -> bool:
    try:
        running, age = is_running(user.name), time.time() - user.stat().st_mtime
    except FileNotFoundError:
        return False
    return age > _LAPSE_SECONDS if running is None else not running


def _end(user: Path) -> None:
    with contextlib.suppress(OSError):
        user.unlink()
