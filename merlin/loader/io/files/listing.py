"""From a path, a list, a glob or a folder to the files that hold the data."""

import glob
import os
import posixpath
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import fsspec

from merlin.loader.io.files.file import File
from merlin.loader.io.files.formats import choose_format, is_side_file
from merlin.loader.io.files.remote import retry

Location = str | os.PathLike[str]
_EXTRAS = {"s3": "'merlin-loader[s3]'", "s3a": "'merlin-loader[s3]'", "gs": "gcsfs", "gcs": "gcsfs"}


@dataclass(frozen=True)
class Listing:
    """`files` of one `format`, in order. Partitions are the folders below `root`."""

    files: list[File]
    format: str
    root: str


def list_files(
    locations: Sequence[Location], engine: str | None, storage_options: Mapping[str, Any] | None
) -> Listing:
    """A list keeps its order; the files of a folder or a glob come in natural order."""
    files: list[File] = []
    formats: dict[str, str] = {}
    folders = []
    for location in map(os.fspath, locations):
        filesystem, path = _resolve(location, storage_options)
        found, folder, named = _expand(filesystem, path, location)
        format, chosen = choose_format(found, engine, location, named)
        files += chosen
        folders.append(folder)
        formats.setdefault(format, location)
    if len(formats) > 1:
        found_formats = " and ".join(f"{where} is {format}" for format, where in formats.items())
        raise ValueError(f"The files of a data set must have one format, but {found_formats}.")
    root = "/".join(os.path.commonprefix([folder.split("/") for folder in folders]))
    if len(locations) > 1 or not (named or folder == path):
        while "=" in posixpath.basename(root):  # Chosen files keep the columns of their folders.
            root = posixpath.dirname(root)
    return Listing(files, format, root)


def natural_key(path: str) -> list[Any]:
    """Sorts `part-2` before `part-10`."""
    pieces = re.split(r"([0-9]+)", path)
    return [[int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], path]


def _resolve(
    location: str, storage_options: Mapping[str, Any] | None
) -> tuple[fsspec.AbstractFileSystem, str]:
    if not location:
        raise FileNotFoundError("The path of the data is empty.")
    if "://" not in location:  # fsspec would take "::" in a local name for a chain of stores.
        local = fsspec.filesystem("file")
        return local, local._strip_protocol(location)
    try:
        filesystem, path = fsspec.core.url_to_fs(location, **(storage_options or {}))
    except ImportError as error:
        if package := _EXTRAS.get(location.partition("://")[0]):
            raise ImportError(f"To read {location}, run: pip install {package}") from error
        raise
    filesystem.invalidate_cache()
    return filesystem, path.rstrip("/")


def _expand(
    filesystem: fsspec.AbstractFileSystem, path: str, location: str
) -> tuple[list[File], str, bool]:
    """The candidates, the folder that they lie under, and whether `path` named one file."""
    try:
        info = retry(lambda: filesystem.info(path))
    except FileNotFoundError:
        if not glob.has_magic(path):
            raise FileNotFoundError(f"There is no file or folder at {location}.") from None
        folder = posixpath.dirname(re.split(r"[*?\[]", path)[0])
        entries = retry(lambda: filesystem.glob(path, detail=True))
        if not entries:
            raise FileNotFoundError(f"Nothing matches {location}.") from None
    else:
        if not _is_folder(filesystem, path, info):
            return [File.at(filesystem, path, info)], posixpath.dirname(path), True
        folder, entries = path, {path: info}
    found = _descend(filesystem, entries)
    _warn_of_table_formats(found, location)
    pattern = "" if folder == path else posixpath.basename(path)
    names = [name for name in found if not is_side_file(name[len(folder) :], pattern)]
    files = [File.at(filesystem, name, found[name]) for name in sorted(names, key=natural_key)]
    return files, folder, False


def _is_folder(filesystem: fsspec.AbstractFileSystem, path: str, info: Mapping[str, Any]) -> bool:
    linked = info.get("islink") or info["type"] == "link"
    return bool(filesystem.isdir(path) if linked else info["type"] == "directory")


def _descend(
    filesystem: fsspec.AbstractFileSystem, entries: Mapping[str, Any], above: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The files among and under `entries`. Links to folders are followed, but not in circles."""
    found = {}
    for path, info in entries.items():
        if not _is_folder(filesystem, path, info):
            found[path] = info
        elif not any(f"{seen}/".startswith(os.path.realpath(path) + "/") for seen in above):
            inside = retry(lambda: filesystem.find(path + "/", detail=True))  # noqa: B023
            inside = {name: entry for name, entry in inside.items() if name.rstrip("/") != path}
            found |= _descend(filesystem, inside, (*above, os.path.realpath(path)))
    return found


def _warn_of_table_formats(paths: Iterable[str], location: str) -> None:
    marks = {"Delta": "/_delta_log/", "Hudi": "/.hoodie/", "Iceberg": ".metadata.json"}
    for table, mark in marks.items():
        if any(mark in path and (table != "Iceberg" or "/metadata/" in path) for path in paths):
            warnings.warn(
                f"{location} is a table in the {table} format, but is read as plain Parquet, so "
                f"files and rows that were removed from the table are included. Ask a {table} "
                "library for the current rows or files, and pass those.",
                stacklevel=2,
            )
