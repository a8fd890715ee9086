"""Hidden folders in which results are built. Each is named `.TARGET.OWNER.partial`."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from merlin.loader.storage.owners import DAY, OWNER, is_running, new_owner

PARTIAL = ".partial"
# Version 0.1 put eight random characters in the owner's place.
_NAME = re.compile(rf"\.(?P<target>.+)\.(?P<owner>{OWNER.pattern}|\w{{8}})\{PARTIAL}", re.DOTALL)


@contextlib.contextmanager
def draft_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder beside `target`, and then remove it. Those of the dead go first."""
    target.parent.mkdir(parents=True, exist_ok=True)
    clear_drafts(target.parent, target.name)
    folder = draft_name(target)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def draft_name(target: Path) -> Path:
    return target.with_name(f".{target.name}.{new_owner()}{PARTIAL}")


def drafts_in(folder: Path, target: str | None = None) -> dict[Path, str]:
    """The drafts of `target`, or of anything, with their owners."""
    try:
        names = map(_NAME.fullmatch, os.listdir(folder))
    except OSError:
        return {}
    return {folder / n[0]: n["owner"] for n in names if n and target in (None, n["target"])}


def clear_drafts(folder: Path, target: str | None = None) -> None:
    """Remove the drafts whose owner is known to be gone, or that have not changed for a day."""
    for draft, owner in drafts_in(folder, target).items():
        with contextlib.suppress(OSError):  # It is in use, another user's, or removed by now.
            if is_running(owner) is False or _is_idle(draft):
                discard(draft, target or "old")


def discard(folder: Path, target: str | None = None) -> None:
    """Remove a folder, which first loses its name, so that nobody can use half of it."""
    hidden = draft_name(folder.with_name(target or folder.name))
    with contextlib.suppress(FileNotFoundError):
        os.rename(folder, hidden)
    shutil.rmtree(hidden, ignore_errors=True)


def _is_idle(draft: Path) -> bool:
    since = time.time() - DAY
    return draft.stat().st_mtime < since and all(
        path.lstat().st_mtime < since for path in draft.rglob("*")
    )
