"""The manifest of a folder of Parquet files that we wrote, which shows when one is lost."""

import json
from collections.abc import Container
from pathlib import Path

import fsspec

from merlin.loader.storage.manifest import MANIFEST, seal
from merlin.loader.storage.remote import retry
from merlin.loader.storage.urls import without_secrets

_FORMAT, _VERSION = "merlin-loader data set", 1
_PLACE = f".merlin/{MANIFEST}"  # Hidden, so other readers pass over it.


def seal_data(folder: Path) -> None:
    seal(folder, {"format": _FORMAT, "version": _VERSION}, _PLACE)


def check_complete(filesystem: fsspec.AbstractFileSystem, found: Container[str], path: str) -> None:
    """If `path` is such a manifest, refuse a search that `found` only some of its files.

    Users may add files or write them again, and the pages have checksums of their own.
    """
    if not path.endswith(f"/{_PLACE}"):
        return
    folder, content = path.removesuffix(f"/{_PLACE}"), retry(lambda: filesystem.cat_file(path))
    try:
        names = list(json.loads(content)["files"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"{without_secrets(path)} is damaged. Copy the whole folder again, or delete that file."
        ) from None
    missing = [name for name in names if f"{folder}/{name}" not in found]
    if 0 < len(missing) < len(names):  # With none of them, the folder has been put to other use.
        raise FileNotFoundError(
            f"{without_secrets(folder)} lacks {len(missing):,} of the {len(names):,} files that "
            f"were written there, such as {missing[0]}. Copy or write it again. To read the rest, "
            f"delete its {_PLACE}."
        )
