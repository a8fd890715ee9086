"""How much memory and how many cores this process may use."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def memory_limit() -> float:
    """The least of the machine's memory, its control groups' limits and `ulimit -v`.

    What cannot fit is then refused, where the system would kill the process.
    """
    limits = [math.inf]
    with contextlib.suppress(ImportError, OSError, ValueError):  # Windows has none of these.
        import resource

        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        if (space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(space)
        for folder, is_version_1 in _own_cgroups("memory"):
            file = "memory.limit_in_bytes" if is_version_1 else "memory.max"
            with contextlib.suppress(OSError, ValueError):  # It reads "max" if unlimited.
                limits.append(int((folder / file).read_text()))
    return min(limits)


def cpu_quotas() -> Iterator[int]:
    """The limits, in cores, of this process's cgroup and of those above it."""
    for folder in {_CGROUPS, _CGROUPS / "cpu", *(folder for folder, _ in _own_cgroups("cpu"))}:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # No limit is "max" in version 2, and -1 in version 1.
            with contextlib.suppress(OSError, ValueError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    yield math.ceil(int(quota) / int(period))


def _own_cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's cgroup and those above it, and whether each is of version 1."""
    with contextlib.suppress(OSError):
        for controllers, path in re.findall(r"^\d+:(.*?):/(.*)$", _OWN_CGROUPS.read_text(), re.M):
            if not controllers or controller in controllers.split(","):  # Version 2 names none.
                for group in Path(path), *Path(path).parents:
                    yield _CGROUPS / controllers / group, bool(controllers)
