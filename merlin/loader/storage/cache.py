"""Keeps what was made from files in a cache folder, so that it is made once."""

import hashlib
import json
import os
import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path

from merlin.loader.progress import Bar
from merlin.loader.storage.atomic import atomic_path, locked
from merlin.loader.storage.drafts import clear_drafts
from merlin.loader.storage.file import File, Location

QUIET_BYTES = 2**24


def cache_folder(cache_dir: Location | None = None) -> Path:
    """Return `cache_dir`, or by default our folder in the user's cache directory."""
    if cache_dir is not None:
        return Path(cache_dir).expanduser().absolute()
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "merlin-loader").absolute()


def convert_once(
    kind: str,
    settings: object,
    build: Callable[[Path], object],
    cache_dir: Location | None,
    files: Sequence[File] = (),
) -> Path:
    """Return the folder of a result, which `build(folder)` fills unless an earlier call has.

    Args:
        kind: The cache's subfolder, such as "text".
        settings: All that the result depends on besides `files`, as JSON values. Include a
            version, and raise it whenever the same input would give another result.
        build: Fills an empty folder. No reader sees that folder before it is complete.
        cache_dir: The user's choice of cache, if any.
        files: What `build` reads. A change to any of them makes a new entry.
    """
    identities = [file.identity() for file in files]
    key = hashlib.sha256(json.dumps([identities, settings], sort_keys=True).encode()).hexdigest()

    def build_checked(draft: Path) -> None:
        draft.mkdir()
        build(draft)
        for file, identity in zip(files, identities, strict=True):
            if File.at(file.filesystem, file.path).identity() != identity:
                raise ValueError(f"{file.name} changed while it was read. Try again.")

    parent = cache_folder(cache_dir) / kind
    try:
        return build_once(parent / key[:32], build_checked)
    except OSError as error:
        error.add_note(f"The result is kept in {parent}; cache_dir= chooses another place.")
        raise


def build_once(target: Path, build: Callable[[Path], object]) -> Path:
    """Return `target`, first calling `build(path)` to make it unless it exists.

    Of several processes that ask together, one builds and the others wait. If that one is killed,
    the next clears its remains and builds. Where there are no locks, the first result is kept.
    """
    if target.exists():
        return target
    with locked(target.with_name(f".{target.name}.lock")):
        clear_drafts(target.parent, target.name)
        if not target.exists():
            with atomic_path(target, replace=False) as draft:
                build(draft)
    return target


def progress_bar(verb: str, files: Sequence[File]) -> Bar:
    """A bar over the files' bytes, which stays hidden if they are few."""
    size = sum(file.size for file in files)
    name = posixpath.basename(files[0].name) if len(files) == 1 else f"{len(files)} files"
    shown = False if size < QUIET_BYTES else None
    return Bar(f"{verb} {name}", size, "B", shown=shown, unit_scale=True)
