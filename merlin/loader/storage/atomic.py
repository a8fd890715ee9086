"""Write files and folders so that a reader sees the whole result or none of it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from merlin.loader.storage.remote import retry

PARTIAL = ".partial"


@contextlib.contextmanager
def atomic_path(target: str | os.PathLike[str], *, replace: bool = True) -> Iterator[Path]:
    """Yield an unused path at which to make a file or folder, then rename it to `target`.

    The path has the same name as `target`, inside a hidden folder beside it. An earlier `target`
    of the same kind is replaced, or without `replace` is kept in place of the new one. After an
    error it is untouched and nothing is left behind.
    """
    target = Path(os.path.abspath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(PARTIAL, f".{target.name}.", target.parent))
    try:
        draft = scratch / target.name
        yield draft
        _flush(draft)
        if replace or not target.exists():
            _put_in_place(draft, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put `path` in an error of the system that names none, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise


@contextlib.contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Keeps out other threads and processes. False on a file system that has no locks."""
    import filelock  # Late, because it adds an audit hook to the whole process.

    # The system releases its own lock when the holder dies. A soft one could be left for ever.
    lock = filelock.FileLock(path, fallback_to_soft=False, poll_interval=0.01)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(lock)
        yield lock.is_locked


def write_file(filesystem: fsspec.AbstractFileSystem, path: str, content: bytes) -> None:
    """Write a small file on any file system. A link keeps pointing to it."""
    if isinstance(filesystem, LocalFileSystem):
        with atomic_path(os.path.realpath(path)) as draft:
            draft.write_bytes(content)
    else:  # An object store shows an upload once it is whole.
        retry(lambda: filesystem.pipe_file(path, content))


def _flush(draft: Path) -> None:
    """Put the contents on disk before the name, so that a power cut leaves no empty file."""
    for path in draft.rglob("*") if draft.is_dir() else [draft]:
        if not path.is_dir():
            with open(path, "rb+") as file:
                os.fsync(file.fileno())


def _put_in_place(draft: Path, target: Path) -> None:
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
