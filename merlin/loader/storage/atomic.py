"""Write files and folders so that a reader sees the whole result or none of it."""

import contextlib
import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from merlin.loader.storage.drafts import draft_folder, drafts_in
from merlin.loader.storage.remote import retry

Result = TypeVar("Result")

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_RENAMEAT2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None


@contextlib.contextmanager
def atomic_path(target: str | os.PathLike[str], *, replace: bool = True) -> Iterator[Path]:
    """Yield an unused path at which to make a file or folder, then rename it to `target`.

    The path has the same name as `target`, inside a hidden folder beside it. An earlier `target`
    of the same kind is replaced, or without `replace` is kept in place of the new one. After an
    error it is untouched and nothing is left behind.
    """
    target = Path(os.path.abspath(target))
    finish_swap(target)
    with draft_folder(target) as scratch:
        draft = scratch / target.name
        yield draft
        for path in [*draft.rglob("*"), draft]:
            flush(path)
        (_replace if replace else claim)(draft, target)
        flush(target.parent)


def claim(draft: Path, target: Path) -> bool:
    """Rename `draft` to `target`, unless that is taken."""
    return not os.path.lexists(target) and _rename(draft, target)


def finish_swap(target: Path) -> None:
    """Give `target` its new folder, if a writer has moved the old one aside and got no further."""
    for scratch in () if os.path.lexists(target) else drafts_in(target.parent, target.name):
        with contextlib.suppress(OSError):  # The writer, or another reader, was quicker.
            if _aside(draft := scratch / target.name).exists():
                os.rename(draft, target)


def read_steadily(
    folder: Path, read: Callable[[], Result], state: Callable[[Path], object] | None = None
) -> Result:
    """Call `read`, and again whenever it failed while a writer changed the `state` of `folder`.

    By default that is which folder has the name.
    """

    def look() -> object:
        finish_swap(folder)
        with contextlib.suppress(OSError):
            return (state or _which)(folder)
        return None

    while True:
        before = look()
        try:
            return read()
        except (OSError, ValueError):
            if look() == before:
                raise


def flush(path: Path) -> None:
    """Put the contents on disk before the name, so that a power cut leaves no empty file."""
    if not path.is_dir():
        with naming(path), open(path, "rb+") as file:
            os.fsync(file.fileno())
        return
    with contextlib.suppress(OSError):  # Not every system can do it for a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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
def locked(path: Path) -> Iterator[None]:
    """Keeps out other threads and processes, where the file system has locks that they share."""
    import filelock  # Late, because it adds an audit hook to the whole process.

    # The system releases its own lock when the holder dies. A soft one could be left for ever.
    lock = filelock.FileLock(path, fallback_to_soft=False, poll_interval=0.01)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(lock)
        yield


def write_file(filesystem: fsspec.AbstractFileSystem, path: str, content: bytes) -> None:
    """Write a small file on any file system. A link keeps pointing to it."""
    if isinstance(filesystem, LocalFileSystem):
        with atomic_path(os.path.realpath(path)) as draft:
            draft.write_bytes(content)
    else:  # An object store shows an upload once it is whole.
        retry(lambda: filesystem.pipe_file(path, content))


def _replace(draft: Path, target: Path) -> None:
    aside = _aside(draft)
    try:
        while not (_rename(draft, target) or _exchange(draft, target)):
            shutil.rmtree(aside, ignore_errors=True)  # Another writer came in between.
            with contextlib.suppress(FileNotFoundError):
                os.rename(target, aside)
    except BaseException as error:
        if aside.exists():
            if isinstance(error, FileNotFoundError) and not draft.exists():
                return  # A reader has finished the swap.
            claim(aside, target)
        raise


def _rename(draft: Path, target: Path) -> bool:
    """False if `target` is a folder with contents, which no rename replaces."""
    try:
        os.replace(draft, target)
    except OSError as error:
        is_taken = error.errno in (errno.ENOTEMPTY, errno.EEXIST)
        if is_taken or (os.name == "nt" and draft.is_dir() and target.is_dir()):
            return False
        raise
    return True


def _exchange(draft: Path, target: Path) -> bool:
    """Swap two folders in one step, which Linux can on most local file systems."""
    names = _AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target)
    return _RENAMEAT2 is not None and _RENAMEAT2(*names, _RENAME_EXCHANGE) == 0


def _aside(draft: Path) -> Path:
    """Where the old folder waits. That it is there also says that `draft` is whole."""
    return draft.with_name(f"{draft.name}.previous")


def _which(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_ino, status.st_ctime_ns  # The number of a removed folder is used again.
