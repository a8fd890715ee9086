"""Write files and folders so that a reader sees the whole result or none of it."""

import contextlib
import glob
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

_PARTIAL = ".partial"


def cache_folder(cache_dir: str | os.PathLike[str] | None = None) -> Path:
    """Return `cache_dir`, or by default our folder in the user's cache directory."""
    if cache_dir is not None:
        return Path(cache_dir).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "merlin-loader"


@contextlib.contextmanager
def atomic_path(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an unused path at which to make a file or folder, then rename it to `target`.

    The path has the same name as `target`, inside a hidden folder beside it. An earlier `target`
    of the same kind is replaced. After an error it is untouched and nothing is left behind.
    """
    target = Path(os.path.abspath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(_PARTIAL, f".{target.name}.", target.parent))
    try:
        draft = scratch / target.name
        yield draft
        _flush(draft)
        _replace(draft, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def locked(target: str | os.PathLike[str]) -> Iterator[bool]:
    """Wait until no other thread or process holds the lock on `target`, and hold it.

    The system releases the lock when its holder dies. Yields False where locks do not exist, as
    on Windows and some network file systems.
    """
    target = Path(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target.with_name(f".{target.name}.lock"), "ab") as file:
        held = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
                held = True
        try:
            yield held
        finally:
            if held:  # Closing is not enough: a child forked meanwhile shares the lock.
                fcntl.flock(file, fcntl.LOCK_UN)


def build_once(target: Path, build: Callable[[Path], object]) -> Path:
    """Return `target`, first calling `build(path)` to make it unless it exists.

    Of several processes that ask together, one builds and the others wait. If that one is killed,
    the next clears its remains and builds.
    """
    if target.exists():
        return target
    with locked(target) as alone:
        if target.exists():
            return target
        if alone:
            for remains in target.parent.glob(f".{glob.escape(target.name)}.*{_PARTIAL}"):
                shutil.rmtree(remains, ignore_errors=True)
        with contextlib.suppress(_AlreadyBuilt), atomic_path(target) as draft:
            build(draft)
            if target.exists():  # Without locks another process can win, and be reading already.
                raise _AlreadyBuilt
    return target


class _AlreadyBuilt(Exception):
    pass


def _flush(draft: Path) -> None:
    """Put the contents on disk before the name, so that a power cut leaves no empty file."""
    for path in draft.rglob("*") if draft.is_dir() else [draft]:
        if not path.is_dir():
            with open(path, "rb+") as file:
                os.fsync(file.fileno())


def _replace(draft: Path, target: Path) -> None:
    if not (draft.is_dir() and target.is_dir()):
        os.replace(draft, target)
        return
    # A rename cannot replace a folder that has contents, so the old one steps aside first.
    previous = draft.with_name(f"{draft.name}.previous")
    os.replace(target, previous)
    try:
        os.replace(draft, target)
    except BaseException:
        os.replace(previous, target)
        raise
