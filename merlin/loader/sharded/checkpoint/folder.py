"""A folder of checkpoints. Each `save-N` in it is a published folder that can be loaded alone."""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from merlin.loader.storage.manifest import (
    MANIFEST,
    Manifest,
    is_plain,
    read_manifest,
    write_manifest,
)

FORMAT, VERSION = "merlin-loader checkpoint", 3
MARK = "sharded-tables.json"
"""Says that a save has finished. Up to version 2 it described all the folder's checkpoints."""
_SAVE = re.compile(r"save-(0|[1-9]\d*)")
_REMOVING = ".removing.json"  # The manifest of a checkpoint whose files are being deleted.

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Saved:
    """One checkpoint. Its manifest also has `step`, `finite`, `keep` and `tables`."""

    folder: Path
    manifest: Manifest

    @property
    def number(self) -> int:
        return _number(self.folder.name)

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @property
    def is_finite(self) -> bool:
        return bool(self.manifest["finite"])


def save_names(root: Path) -> list[str]:
    """The names like `save-N`, whoever made them, the latest first."""
    names = os.listdir(root) if root.exists() else []
    return sorted(filter(_SAVE.fullmatch, names), key=_number, reverse=True)


def saved_in(root: Path) -> list[Saved]:
    """The checkpoints, the latest first. A `save-N` that is damaged or not ours is none."""
    listed = _listed_in_mark(root)  # First, since a save gives them manifests and then drops it.
    found = {each.number: each for each in listed}
    for name in save_names(root):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
            found[_number(name)] = _described(root / name)
    return [found[number] for number in sorted(found, reverse=True)]


def to_load(folder: Path, *, latest: bool) -> list[Saved]:
    """The checkpoints in `folder`, or the one that it is. Raises if the `latest` is damaged."""
    found = saved_in(folder)
    if not found and (folder / MANIFEST).exists():
        return [_described(folder)]
    if not found and _SAVE.fullmatch(folder.name):
        found = [each for each in _listed_in_mark(folder.parent) if each.folder == folder]
    if not found or (latest and not _listed_in_mark(folder)):
        for name in save_names(folder):
            is_later = not found or _number(name) > found[0].number
            if is_later and any((folder / name).glob("table-*.weights.*.npy")):
                _refuse_damaged(folder / name, found)
    if not found:
        raise FileNotFoundError(f"{folder} holds no finished checkpoint.")
    return found


def mark(root: Path) -> None:
    """Write `MARK`, once the checkpoints that it described have manifests of their own."""
    for each in _listed_in_mark(root):
        if each.folder.is_dir() and not (each.folder / MANIFEST).exists():
            write_manifest(each.folder / MANIFEST, each.manifest)
    write_manifest(root / MARK, {"version": VERSION})


def remove(root: Path, checkpoints: list[Saved]) -> None:
    """Delete these checkpoints' own files, and finish what a killed save had begun to delete."""
    for each in checkpoints:
        with contextlib.suppress(OSError):  # Another job was quicker, or it is another user's.
            if not each.folder.is_symlink():  # What that leads to was saved somewhere else.
                os.rename(each.folder / MANIFEST, each.folder / _REMOVING)
    for folder in (root / name for name in save_names(root)):
        with contextlib.suppress(OSError, ValueError):
            for name in [*read_manifest(folder / _REMOVING, FORMAT, VERSION)["files"], _REMOVING]:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()  # Unless the user has put something there.


def _number(name: str) -> int:
    return int(found[1]) if (found := _SAVE.fullmatch(name)) else -1


def _described(folder: Path) -> Saved:
    manifest = read_manifest(folder / MANIFEST, FORMAT, VERSION)
    kinds = {"step": int, "finite": bool, "keep": int, "tables": dict}
    if missing := [key for key, kind in kinds.items() if not isinstance(manifest.get(key), kind)]:
        raise ValueError(f"{folder / MANIFEST} is damaged: it lacks {missing}.")
    return Saved(folder, manifest)


def _refuse_damaged(folder: Path, earlier: list[Saved]) -> None:
    """Going back to an earlier checkpoint is for the user to choose."""
    try:
        _described(folder)
        problem = f"{folder} was still being saved."
    except FileNotFoundError:
        problem = f"{folder} is no finished checkpoint: it has no {MANIFEST}."
    except ValueError as error:
        problem = str(error)
    remedy = f", or pass step={earlier[0].step} to load the one before" if earlier else ""
    raise ValueError(f"{problem} Restore it from a copy{remedy}.")


def _listed_in_mark(root: Path) -> list[Saved]:
    """The checkpoints of versions 1 and 2, as version 3 describes them."""
    path = root / MARK
    try:
        latest = json.loads(path.read_bytes())
        if (version := latest["version"]) == VERSION:
            return []
        if version in range(1, VERSION):
            entries = [latest, *latest.get("earlier", ())]
            return [_upgraded(root, entry, len(entries)) for entry in entries]
    except FileNotFoundError:
        return []
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        if any((root / name / MANIFEST).exists() for name in save_names(root)):
            return []  # They describe themselves.
        raise ValueError(f"{path} is damaged: {error!r}.") from error
    raise ValueError(f"{path} has format version {version}. Upgrade merlin-loader to use it.")


def _upgraded(root: Path, entry: dict[str, Any], keep: int) -> Saved:
    folder, files = root / f"save-{int(entry['save'])}", {}
    for table in entry["tables"].values():
        pieces = [piece for pieces in table["arrays"].values() for piece in pieces]
        for piece in [*pieces, table["ids"]] if "ids" in table else pieces:
            piece["file"] = name = piece["file"].removeprefix(f"{folder.name}/")
            if not is_plain(name):
                raise ValueError(f"{name} is not in {folder.name}")
            files[name] = {"crc32": piece.pop("crc32")} if entry["version"] > 1 else {}
    facts = {"step": int(entry["step"]), "finite": entry.get("finite", True), "keep": keep}
    header = {"format": FORMAT, "version": VERSION, **facts, "tables": entry["tables"]}
    return Saved(folder, header | {"files": files})
