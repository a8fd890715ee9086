"""How each kind of store is asked about one file, without the waste of its general calls."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import fsspec
import fsspec.asyn

# A forked child has no copy of the thread that runs fsspec's requests.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


def speaks(filesystem: fsspec.AbstractFileSystem, protocol: str) -> bool:
    known = filesystem.protocol
    return protocol in ((known,) if isinstance(known, str) else known)


def reconnected(filesystem: fsspec.AbstractFileSystem) -> fsspec.AbstractFileSystem:
    """The same store for this process. Connections do not survive a fork."""
    return type(filesystem)(*filesystem.storage_args, **filesystem.storage_options)


def look_at(filesystem: fsspec.AbstractFileSystem, path: str) -> Mapping[str, Any]:
    """What a file is now. On the Hub and on GCS, a plain `info` would list its folder."""
    if speaks(filesystem, "hf"):
        info = filesystem.info(path, refresh=True, expand_info=True)
    elif speaks(filesystem, "gs"):
        info = filesystem.call("GET", "b/{}/o/{}", *path.split("/", 1), json_out=True)
    else:
        filesystem.invalidate_cache(path)
        info = filesystem.info(path)
    return dict(info)


def ask_for(
    filesystem: fsspec.AbstractFileSystem, path: str, ranges: Sequence[tuple[int, int]]
) -> list[bytes | BaseException]:
    """The bytes of each range, or the error that it met."""
    # fsspec's own `cat_file` opens a file, which by default reads megabytes ahead.
    opens = type(filesystem).cat_file is fsspec.AbstractFileSystem.cat_file
    options = {"cache_type": "none"} if opens and not filesystem.async_impl else {}
    starts, stops = map(list, zip(*ranges, strict=True))
    return list(filesystem.cat_ranges([path] * len(ranges), starts, stops, **options))
