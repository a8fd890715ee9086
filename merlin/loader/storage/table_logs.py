"""Finds the logs of tables above listed files, since a table's folder holds more than its rows."""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from urllib.parse import unquote

import fsspec

from merlin.loader.extras import install_command
from merlin.loader.storage.file import File
from merlin.loader.storage.formats import CSV, JSONL, NPY
from merlin.loader.storage.remote import OPENING_CONCURRENCY, retry
from merlin.loader.storage.stores import speaks
from merlin.loader.storage.urls import without_secrets
from merlin.loader.threads import map_in_threads

_STREAM = "_spark_metadata"
_TABLES = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}
_STREAM_BATCH = re.compile(r"([0-9]+)(\.compact)?")
_ICEBERG_VERSION = re.compile(r"v?[0-9]+(-[-0-9a-f]+)?(\.gz)?\.metadata\.json(\.gz)?")
_CONFIRM = "To read certain files as they are, pass a list of them with engine="


class TableLogs:
    """For one listing, in which it asks a store about each folder once."""

    def __init__(self) -> None:
        self._is_log, self._committed = cache(_is_log), cache(_committed)
        self._above = cache(_folders_above)

    def live(
        self, files: Sequence[File], searched: str | None = None, seen: Collection[str] = ()
    ) -> list[File]:
        """`files`, less those that a Spark stream left behind. Those of a table are an error.

        If a folder was `searched` to any depth, `seen` are all the paths that were found there.
        """
        if not files or speaks(filesystem := files[0].filesystem, "http"):  # It has no folders.
            return list(files)
        is_local = files[0].is_local
        folders = {file: self._above(*_folders_of(file), is_local) for file in files}
        logs = {
            f"{one}/{name}"
            for one in frozenset().union(*set(folders.values()))
            for name in (*_TABLES, _STREAM)
        }
        if speaks(filesystem, "hf"):  # Above a repository there are only other repositories.
            repository = filesystem.resolve_path(files[0].path)
            depth = files[0].path.removesuffix(repository.path_in_repo).count("/")
            logs = {log for log in logs if log.count("/") >= depth}
        if searched and not is_local:  # What the search did not show need not be asked for.
            shown = {one for path in seen for one in _ancestors(posixpath.dirname(path))}
            logs = {log for log in logs if log in shown or not log.startswith(f"{searched}/")}
        threads = 1 if is_local else OPENING_CONCURRENCY
        exist = map_in_threads(lambda log: self._is_log(filesystem, log), [*logs], threads)
        for log in sorted(log for log, exists in zip(logs, exist, strict=True) if exists):
            root, name = posixpath.split(log)
            if name == _STREAM:
                listed = self._committed(filesystem, log)
                kept = [one for one in files if root not in folders[one] or _name(one) in listed]
                if not kept:
                    raise ValueError(
                        f"{files[0].name} lies in the folder of a Spark stream, whose log does not "
                        "list it, so a batch that failed may have left it. Pass the folder "
                        f"{root}. {_CONFIRM}."
                    )
                files = kept
            elif inside := [one for one in files if root in folders[one] and _may_be_rows(one)]:
                raise ValueError(_refusal(_TABLES[name], inside[0], root))
        return list(files)


def table_around(folder: str) -> str | None:
    """The folder of the table or stream whose rows the files in a local `folder` would pass for."""
    local, above = fsspec.filesystem("file"), sorted(_folders_above(folder, folder, True))
    logs = (f"{one}/{name}" for one in above for name in (*_TABLES, _STREAM))
    return next((posixpath.dirname(log) for log in logs if _is_log(local, log)), None)


def _refusal(table: str, file: File, root: str) -> str:
    root = root if file.is_local else without_secrets(file.filesystem.unstrip_protocol(root))
    install = "" if find_spec("deltalake") else f"First run {install_command('delta')}. "
    remedies = {
        "Delta": f"{install}Pass only its folder, {root}, and choose rows with filters=",
        "Iceberg": "Pass the table from its pyiceberg catalog, or its current file in "
        f"{root}/metadata, and choose its rows with filters=",
        "Hudi": "Have a library for Hudi write the current rows as Parquet",
    }
    return (
        f"{file.name} belongs to a table of the {table} format, whose files also hold rows that "
        f"were removed or replaced. {remedies[table]}. {_CONFIRM}'parquet'."
    )


def _folders_of(file: File) -> tuple[str, str]:
    """Its own folder, and that of its target if it is a link."""
    target = (
        os.path.realpath(file.path) if file.is_local and os.path.islink(file.path) else file.path
    )
    return posixpath.dirname(file.path), posixpath.dirname(target)


def _name(file: File) -> str:
    return posixpath.basename(os.path.realpath(file.path) if file.is_local else file.path)


def _may_be_rows(file: File) -> bool:
    return not any(format.has_suffix(file.path) for format in (CSV, JSONL, NPY))


def _ancestors(folder: str) -> Iterator[str]:
    while folder.strip("/"):
        yield folder
        folder = posixpath.dirname(folder)


def _folders_above(folder: str, target: str, is_local: bool) -> frozenset[str]:
    """Those that could be the table of a file in `folder`. Links may lead into one."""
    found = set()
    for start in {folder, os.path.realpath(target) if is_local else target}:
        for one in _ancestors(start):
            name = posixpath.basename(one)
            if is_local or "=" not in name:  # Requests for every partition would be too dear.
                found.add(one)
            if name.startswith(("_", ".")) and "=" not in name:  # No table keeps rows in there.
                break
    return frozenset(found)


def _is_log(filesystem: fsspec.AbstractFileSystem, log: str) -> bool:
    with contextlib.suppress(PermissionError):  # A reader may have no right to look there.
        if not retry(lambda: filesystem.isdir(log)):
            return False
        if posixpath.basename(log) != "metadata":
            return True
        names = retry(lambda: filesystem.ls(log, detail=False))
        return any(_ICEBERG_VERSION.fullmatch(posixpath.basename(name)) for name in names)
    return False


def _committed(filesystem: fsspec.AbstractFileSystem, log: str) -> set[str]:
    """The names of a stream's files, which are unique. Their paths change if the folder moves."""
    paths = retry(lambda: filesystem.ls(log, detail=False))
    matches = {path: _STREAM_BATCH.fullmatch(posixpath.basename(path)) for path in paths}
    batches = sorted((int(one[1]), bool(one[2]), path) for path, one in matches.items() if one)
    first = max((number for number, is_compacted, _ in batches if is_compacted), default=0)

    def read(path: str) -> list[tuple[str, bool]]:
        lines = retry(lambda: filesystem.cat_file(path)).splitlines()[1:]  # After the version.
        try:
            entries = [json.loads(line) for line in lines if line.strip()]
            return [(unquote(one["path"]), one.get("action") != "delete") for one in entries]
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"The Spark stream's log {path} is damaged. {_CONFIRM}.") from None

    wanted = [path for number, _, path in batches if number >= first]
    entries = map_in_threads(read, wanted, OPENING_CONCURRENCY)
    is_live = {posixpath.basename(path): added for batch in entries for path, added in batch}
    return {name for name, added in is_live.items() if added}
