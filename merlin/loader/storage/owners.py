"""Names the process that owns a draft or uses a cache entry, and tells when it is gone.

A lock cannot tell that, because on some network file systems every machine has locks of its own.
"""

import contextlib
import hashlib
import os
import platform
import re
import secrets
from functools import cache
from pathlib import Path

DAY = 24 * 3600
OWNER = re.compile(r"([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{8}")


@cache
def host() -> str:
    """The same for processes that see each other's ids. Containers can share a machine's name."""
    facts = [platform.node()]
    with contextlib.suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        facts.append(os.readlink("/proc/self/ns/pid"))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


def new_owner() -> str:
    """A name that says which process made it, and that no other call gives."""
    return f"{host()}-{os.getpid()}-{secrets.token_hex(4)}"


def is_running(owner: str) -> bool | None:
    """None if this machine cannot know."""
    found = OWNER.fullmatch(owner)
    if found is None or found[1] != host() or os.name != "posix":
        return None
    try:
        with contextlib.suppress(PermissionError):  # It is another user's.
            os.kill(int(found[2]), 0)
    except ProcessLookupError:
        return False
    return True
