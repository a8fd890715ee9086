"""From a path, a list, a glob or a folder to the files that hold the data."""

import glob
import os
import posixpath
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import fsspec

from merlin.loader.storage.file import File, Location, locate
from merlin.loader.storage.formats import PARQUET, Format, choose_format, is_side_file
from merlin.loader.storage.manifest import check_complete
from merlin.loader.storage.remote import OPENING_CONCURRENCY, retry, without_query
from merlin.loader.storage.table_logs import TableLogs
from merlin.loader.storage.urls import secrets_hidden, without_secrets
from merlin.loader.threads import map_in_threads

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT = re.compile(r"(train|test|val|valid|validation|dev|eval|evaluation|holdout)(ing|set|data)*")


@dataclass(frozen=True)
class Listing:
    """`files` of one `format`, in order. Partitions are the folders below `root`.

    `version` is that of the Delta or Iceberg table whose live files they are.
    """

    files: list[File]
    format: str
    root: str
    version: int | None = None


@secrets_hidden()
def list_files(
    locations: Sequence[Location],
    engine: str | None,
    storage_options: Mapping[str, Any] | None,
    formats: Sequence[Format] = (PARQUET,),
    default: Format | None = None,
) -> Listing:
    """A list keeps its order; the files of a folder or a glob come in natural order.

    Without `engine`, the format is the first of `formats` that a folder holds, or else `default`.
    Files of a table are refused, unless each is named and there is an `engine`.
    """
    logs = TableLogs()

    def list_one(location: Location) -> Listing:
        if not os.fspath(location):
            raise FileNotFoundError("The path of the data is empty.")
        filesystem, path = locate(location, storage_options)
        shown = without_secrets(location)
        found, folder, named = _expand(filesystem, path, shown, logs)
        if named and engine is None:
            found = logs.live(found)
        format, files = choose_format(found, formats, engine, shown, named, default)
        if folder == path:
            _refuse_splits(files, folder, shown)
        # Files that were picked out keep the columns of their folders.
        picked = len(locations) > 1 or not (named or folder == path)
        return Listing(files, format, _above_partitions(folder) if picked else folder)

    threads = OPENING_CONCURRENCY if "://" in os.fspath(locations[0]) else 1
    first, *others = listings = map_in_threads(list_one, locations, threads)
    root = first.root
    for other in others:
        if other.format != first.format:
            raise ValueError(
                f"The files of a data set must have one format, but {first.files[0].name} is "
                f"{first.format} and {other.files[0].name} is {other.format}."
            )
        while root.strip("/") and not f"{other.root}/".startswith(f"{root}/"):
            root = posixpath.dirname(root)
    files = [file for listing in listings for file in listing.files]
    for repeated, original in _repeats(files) if others else ():
        raise ValueError(
            f"{original.name} is in the list twice, the second time as {repeated.name}. List it "
            "once, or to repeat its rows, join data sets: Dataset([first, second])."
        )
    return Listing(files, first.format, root)


def natural_key(path: str) -> list[Any]:
    """Sorts `part-2` before `part-10`."""
    pieces = re.split(r"([0-9]+)", path)
    return [[int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], path]


def _refuse_splits(files: Sequence[File], folder: str, location: str) -> None:
    found = {_split_of(file.path[len(folder) :]): file.name for file in reversed(files)}
    if "train" in found and (others := sorted(found.keys() - {"train", ""})):
        raise ValueError(
            f"{location} has both training files and held-out ones, such as {found['train']} and "
            f"{found[others[0]]}. Name one split's folder or files, or to read them as one data "
            f'set, pass the glob "{glob.escape(location.rstrip("/"))}/*".'
        )


def _split_of(relative: str) -> str:
    """The last word that names a split. A folder such as `split=train` is a column."""
    words = _WORD.findall(re.sub(r"[^/]*=[^/]*/", "", relative))
    matches = (_SPLIT.fullmatch(word.lower()) for word in reversed(words))
    return next((match[1] for match in matches if match), "")


def _repeats(files: Sequence[File]) -> Iterator[tuple[File, File]]:
    """Each file that is an earlier one, or a link to another, with that other.

    Links to one file that is not among them are separate files, as in Hugging Face's cache.
    """
    real_folder = cache(os.path.realpath)

    def entry(path: str) -> str:
        return os.path.join(real_folder(os.path.dirname(path)), os.path.basename(path))

    firsts: dict[Hashable, int] = {}
    for number, file in enumerate(files):
        key = entry(file.path) if file.is_local else (id(file.filesystem), file.path)
        if (first := firsts.setdefault(key, number)) != number:
            yield file, files[first]
    for path, number in firsts.items():
        while isinstance(path, str) and os.path.islink(path):
            path = entry(os.path.join(os.path.dirname(path), os.readlink(path)))
            if path in firsts:
                yield files[number], files[firsts[path]]
                break


def _each_once(files: list[File], folder: str) -> list[File]:
    """Of several paths to a file, keep one without links, since its folders may be columns."""
    if not (files and files[0].is_local):
        return files
    real = cache(os.path.realpath)

    def is_linked(file: File) -> bool:
        own = os.path.dirname(file.path)
        return bool(real(own) != real(folder) + own[len(folder) :])

    repeated = {file.path for file, _ in _repeats(sorted(files, key=is_linked))}
    return [file for file in files if file.path not in repeated]


def _expand(
    filesystem: fsspec.AbstractFileSystem, path: str, location: str, logs: TableLogs
) -> tuple[list[File], str, bool]:
    """The candidates, the folder that they lie under, and whether `path` named one file."""
    try:
        info = retry(lambda: filesystem.info(path))
    except FileNotFoundError:
        if not glob.has_magic(without_query(path)):
            raise FileNotFoundError(f"There is no file or folder at {location}.") from None
        folder = posixpath.dirname(re.split(r"[*?\[]", path)[0])
        entries = retry(lambda: filesystem.glob(path, detail=True))
        if not entries:
            raise FileNotFoundError(f"Nothing matches {location}.") from None
    else:
        if not _is_folder(filesystem, path, info):
            return [File.at(filesystem, path, info)], posixpath.dirname(without_query(path)), True
        folder, entries = path, {path: info}
    found = _descend(filesystem, entries)
    pattern = path[len(folder) :]
    below = {name[len(folder) :]: name for name in found}
    names = [name for short, name in below.items() if not is_side_file(short, pattern, below)]
    files = [File.at(filesystem, name, found[name]) for name in sorted(names, key=natural_key)]
    for name in found:
        check_complete(filesystem, found, name)
    live = logs.live(files, folder if folder == path else None, found)
    return _each_once(live, folder), folder, False


def _is_folder(filesystem: fsspec.AbstractFileSystem, path: str, info: Mapping[str, Any]) -> bool:
    linked = info.get("islink") or info["type"] == "link"
    return bool(filesystem.isdir(path) if linked else info["type"] == "directory")


def _descend(
    filesystem: fsspec.AbstractFileSystem, entries: Mapping[str, Any], above: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The files among and under `entries`.

    Links to folders are followed, but not in circles, nor to where the search goes anyway.
    """
    found = {}
    for path, info in entries.items():
        if not _is_folder(filesystem, path, info):
            found[path] = info
        elif not any(_overlaps(os.path.realpath(path), seen) for seen in above):
            inside = retry(lambda: filesystem.find(path + "/", detail=True))  # noqa: B023
            inside = {name: entry for name, entry in inside.items() if name.rstrip("/") != path}
            found |= _descend(filesystem, inside, (*above, os.path.realpath(path)))
    return found


def _overlaps(target: str, searched: str) -> bool:
    """Whether a link leads to a folder that holds `searched`, or to one of its visible folders."""
    if target.startswith(f"{searched}/") and os.path.isdir(target):
        return not is_side_file(f"{target[len(searched) :]}/data")
    return f"{searched}/".startswith(f"{target}/")


def _above_partitions(folder: str) -> str:
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    return folder
