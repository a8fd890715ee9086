"""How much memory this process may use, so that what cannot fit is refused and not killed."""

import contextlib
import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def memory_limit() -> float:
    """The least of the machine's memory, its control groups' limits and `ulimit -v`."""
    limits = [math.inf]
    with contextlib.suppress(ImportError, OSError, ValueError):  # Windows has none of these.
        import resource

        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        if (space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(space)
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            file = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 1, or 2.
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents) if controllers in ("", "memory") else ():
                with contextlib.suppress(OSError, ValueError):  # It reads "max" if unlimited.
                    limits.append(int((_CGROUPS / controllers / group / file).read_text()))
    return min(limits)
