"""The file that lists a folder's checkpoints, and the checksums of the files that it names."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

from merlin.loader.storage.atomic import atomic_path, naming

VERSION = 2
MANIFEST = "sharded-tables.json"
_READ_BYTES = 1 << 16

Folder = str | os.PathLike[str]
Entry = dict[str, Any]
"""One checkpoint: its `version`, the number of its `save`, its `step` and its `tables`."""


def local_folder(folder: Folder) -> Path:
    """`Path` would take a URL for a local folder, which may vanish with the machine."""
    if "://" in os.fspath(folder):
        raise ValueError(
            f"A checkpoint is in a local or mounted folder, not at {folder}. Use such a folder, "
            "and copy it to or from there."
        )
    return Path(folder)


def save_name(entry: Entry) -> str:
    """The folder, beside the manifest, that holds a checkpoint's files."""
    return f"save-{entry['save']}"


def find_entries(folder: Path) -> tuple[Path, list[Entry]]:
    """A folder and its checkpoints. A `save-N` in it stands for that one alone."""
    if not (folder / MANIFEST).exists() and (folder.parent / MANIFEST).exists():
        entries = read_manifest(folder.parent)
        if own := [each for each in entries if save_name(each) == folder.name]:
            return folder.parent, own
    return folder, read_manifest(folder)


def read_manifest(root: Path) -> list[Entry]:
    """The checkpoints in a folder, the latest first."""
    path = root / MANIFEST
    if not path.exists():
        raise FileNotFoundError(f"{root} holds no finished checkpoint: it has no {MANIFEST}.")
    try:
        latest = json.loads(path.read_bytes())
        version, entries = latest["version"], [latest, *latest.pop("earlier", ())]
        missing = [key for key in ("save", "step", "tables") if any(key not in e for e in entries)]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}.") from error
    if version not in range(1, VERSION + 1):
        raise ValueError(f"{path} has format version {version}. Upgrade merlin-loader to use it.")
    if missing:
        raise ValueError(f"{path} is damaged: it lacks {missing}.")
    return entries


def write_manifest(root: Path, entries: list[Entry]) -> None:
    with naming(root / MANIFEST), atomic_path(root / MANIFEST) as path:
        path.write_text(json.dumps(entries[0] | {"earlier": entries[1:]}, indent=1) + "\n")


def checksum(path: Path) -> int:
    """The CRC-32 of a whole file."""
    crc = 0
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_READ_BYTES):
            crc = zlib.crc32(block, crc)
    return crc
