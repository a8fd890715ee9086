"""Keeps what was made from files in a cache folder, so that it is made once.

An entry is named `SOURCE-VERSION-KEY`: hashes of the name of its first file, of what all its files
held, and of everything that it depends on. The first two show which entries a new one outdates.
"""

import contextlib
import json
import os
import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path

from merlin.loader.progress import Bar
from merlin.loader.storage.atomic import atomic_path, locked
from merlin.loader.storage.drafts import clear_drafts, discard
from merlin.loader.storage.file import File, Location, digest
from merlin.loader.storage.leases import (
    ENTRY,
    SUBJECT,
    USERS,
    Lease,
    held,
    last_use,
    lease_on,
    remove_if_unused,
)
from merlin.loader.storage.manifest import (
    MANIFEST,
    Record,
    open_checked,
    read_manifest,
    seal,
    visible_files,
    write_manifest,
)
from merlin.loader.storage.room import Cache, size_of

QUIET_BYTES = 2**24
_FORMAT, _VERSION = "merlin-loader cache entry", 1
_BACKDATED_NS = 2 * 10**9  # The coarsest step of a file system's clock.
_ATTEMPTS = 3


def convert_once(
    kind: str,
    settings: object,
    build: Callable[[Path], object],
    cache_dir: Location | None,
    files: Sequence[File] = (),
) -> Path:
    """Return the folder of a result, which `build(folder)` fills unless it is there and sound.

    The entry stays for as long as that path lives, or a path or `File` that is made from it.

    Args:
        kind: The cache's subfolder, such as "text".
        settings: All that the result depends on besides `files`, as JSON values. Include a
            version, and raise it whenever the same input would give another result. A file's
            `identity` or an entry's name in them counts as one of `files` does.
        build: Puts files in an empty folder. No reader sees that folder before it is complete.
        cache_dir: The user's choice of cache, if any.
        files: What `build` reads. A change to any of them makes a new entry.
    """
    identities = [file.identity() for file in files]

    def build_checked(draft: Path) -> None:
        build(draft)
        for file, identity in zip(files, identities, strict=True):
            if not file.still_is(identity):
                raise ValueError(f"{file.name} changed while it was read. Try again.")

    cache = Cache.of(cache_dir)
    lease = lease_on(cache.folder / kind / _name([identities, settings]))
    try:
        for _ in range(_ATTEMPTS):
            if _is_usable(lease) or _make(lease, build_checked, cache):
                return held(lease.entry, lease)
        raise OSError(f"The files of {lease.entry} do not read back as they were written.")
    except OSError as error:
        error.add_note(
            f"The result is kept in {cache.folder / kind}; cache_dir= chooses another place."
        )
        raise


def entry_at(path: Path) -> Path | None:
    """What `convert_once` returned earlier, if it is still there and sound."""
    lease = lease_on(path)
    return held(path, lease) if _is_usable(lease) else None


def record_of(file: Path) -> Record:
    """The size and checksum of a file in an entry."""
    record: Record = read_manifest(file.parent / MANIFEST, _FORMAT, _VERSION)["files"][file.name]
    return record


def _name(inputs: object) -> str:
    key = digest(text := json.dumps(inputs, sort_keys=True), 32)
    subjects = SUBJECT.findall(text) or [(key[:16], key[16:])]  # Data in memory has no name.
    versions = sorted({version for _, version in subjects})
    # What is made from one entry has its version, and so does not outdate it.
    return f"{subjects[0][0]}-{digest(versions) if versions[1:] else versions[0]}-{key}"


def _is_usable(lease: Lease) -> bool:
    """Takes the lease, and reads only those files whose stamp says that they may have changed."""
    entry = lease.entry
    try:
        if not lease.take():
            return False
        manifest = read_manifest(entry / MANIFEST, _FORMAT, _VERSION)
        stamps, known = _stamps(entry), manifest["stamps"]
        if not stamps.keys() == known.keys() == manifest["files"].keys():
            return False
        for name, record in manifest["files"].items():
            if stamps[name] != known[name]:
                with open_checked(entry / name, record):
                    pass
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, AttributeError):
        return False
    if stamps != known:  # As after a copy or a chmod. The next start need not read them again.
        with contextlib.suppress(OSError):
            write_manifest(entry / MANIFEST, manifest | {"stamps": stamps})
    return True


def _make(lease: Lease, build: Callable[[Path], None], cache: Cache) -> bool:
    """Of several processes that ask together, one builds and the others wait.

    If that one is killed, the next builds. Where locks are missing, or local to a machine, each
    builds and the first result is kept.
    """
    entry = lease.entry
    entry.parent.mkdir(parents=True, exist_ok=True)
    with locked(lock := entry.with_name(f".{entry.name}.lock")):
        try:
            is_there = entry.exists()  # Before the check, during which another may publish it.
            if _is_usable(lease):
                return True
            if is_there:
                discard(entry)
            clear_drafts(entry.parent)
            with atomic_path(entry, replace=False) as draft:
                draft.mkdir()
                build(draft)
                _seal(draft, lease)
                _remove_outdated(entry)
                with cache.room_for(size_of(draft)):
                    pass  # It is needed, whether it fits or not.
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()
    return _is_usable(lease)


def _seal(draft: Path, lease: Lease) -> None:
    for name in visible_files(draft):  # So that even a write in the same tick changes the stamp.
        with contextlib.suppress(OSError):
            status = (draft / name).stat()
            os.utime(draft / name, ns=(status.st_atime_ns, status.st_mtime_ns - _BACKDATED_NS))
    seal(draft, {"format": _FORMAT, "version": _VERSION, "stamps": _stamps(draft)})
    (draft / USERS).mkdir()
    (draft / USERS / lease.owner).touch()


def _stamps(entry: Path) -> dict[str, list[int]]:
    """No program can write to a file and keep its ctime."""
    found = {name: (entry / name).stat() for name in visible_files(entry)}
    return {name: [one.st_size, one.st_mtime_ns, one.st_ctime_ns] for name, one in found.items()}


def _remove_outdated(new: Path) -> None:
    """Of the entries from other versions of the same source, those of the last one used stay."""
    source, version, _ = new.name.split("-")
    siblings = [path for path in new.parent.glob(f"{source}-*") if ENTRY.fullmatch(path.name)]
    versions = {path: path.name.split("-")[1] for path in sorted(siblings, key=last_use)}
    earlier = [one for one in versions.values() if one != version]
    for path, one in versions.items():
        if one not in (version, *earlier[-1:]):
            remove_if_unused(path)


def progress_bar(verb: str, files: Sequence[File]) -> Bar:
    """A bar over the files' bytes, which stays hidden if they are few."""
    size = sum(file.size for file in files)
    name = posixpath.basename(files[0].name) if len(files) == 1 else f"{len(files)} files"
    shown = False if size < QUIET_BYTES else None
    return Bar(f"{verb} {name}", size, "B", shown=shown, unit_scale=True)
