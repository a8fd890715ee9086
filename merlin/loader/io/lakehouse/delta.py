"""The live files of a Delta table, from `deltalake`."""

import contextlib
import posixpath
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from merlin.loader.io.lakehouse.snapshot import LiveFile, Snapshot
from merlin.loader.io.views.hive import folder_values, typed_columns
from merlin.loader.storage.file import locate
from merlin.loader.storage.remote import OPENING_CONCURRENCY, retry
from merlin.loader.storage.stores import speaks
from merlin.loader.threads import map_in_threads

_LOG_ENTRY = re.compile(r"([0-9]{20})\.(json|checkpoint\..*)")


def snapshot_of(table: Any, version: int | None, options: Mapping[str, Any] | None) -> Snapshot:
    """A `DeltaTable` stands for the version that it has loaded."""
    location = table.table_uri
    if version is not None:
        raise ValueError(f"Give version= to DeltaTable, or pass the folder {location} instead.")
    is_local = location.startswith("file://")
    return _snapshot(table, *locate(unquote(location) if is_local else location, options))


def snapshot_at(
    location: str, version: int | None, options: Mapping[str, Any] | None
) -> Snapshot | None:
    """None if `location` is not the folder of a Delta table."""
    filesystem, root = locate(location, options)
    if not (entries := _log_entries(filesystem, root)):
        return None
    import deltalake

    with tempfile.TemporaryDirectory() as scratch:
        # deltalake has its own clients and credentials for stores, so it gets a copy of the log.
        is_local = isinstance(filesystem, LocalFileSystem)
        place = root if is_local else _copy_log(filesystem, root, entries, version, scratch)
        try:
            return _snapshot(deltalake.DeltaTable(place, version), filesystem, root)
        except (deltalake.exceptions.DeltaError, OverflowError) as error:
            wanted = "the log" if version is None else f"version {version}"
            raise ValueError(
                f"Cannot read {wanted} of the Delta table {location}, whose log has the versions "
                f"{min(entries.values())} to {max(entries.values())}. ({error})"
            ) from None


def _log_entries(filesystem: fsspec.AbstractFileSystem, root: str) -> dict[str, int]:
    """The commits and checkpoints in the log, each with its version."""
    names, log = [], f"{root}/_delta_log"
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        if not speaks(filesystem, "http"):  # It has no folders.
            names = retry(lambda: filesystem.ls(log, detail=False))
    matches = (_LOG_ENTRY.fullmatch(posixpath.basename(name)) for name in names)
    return {match[0]: int(match[1]) for match in matches if match}


def _copy_log(
    filesystem: fsspec.AbstractFileSystem,
    root: str,
    entries: Mapping[str, int],
    version: int | None,
    scratch: str,
) -> str:
    last = max(entries.values()) if version is None else version
    checkpoints = sorted(
        {at for name, at in entries.items() if "checkpoint" in name and at <= last}
    )
    first = checkpoints[-2] if len(checkpoints) > 1 else 0  # The last may be half written.
    names = [name for name, at in entries.items() if first <= at <= last]
    log = f"{root}/_delta_log"
    sidecars = retry(lambda: filesystem.find(f"{log}/_sidecars"))
    names += [f"_sidecars/{posixpath.basename(path)}" for path in sidecars]
    Path(scratch, "_delta_log", "_sidecars").mkdir(parents=True)

    def copy(name: str) -> None:
        content = retry(lambda: filesystem.cat_file(f"{log}/{name}"))
        Path(scratch, "_delta_log", name).write_bytes(content)

    map_in_threads(copy, names, OPENING_CONCURRENCY)
    return scratch


def _snapshot(table: Any, filesystem: fsspec.AbstractFileSystem, root: str) -> Snapshot:
    metadata, actions = table.metadata(), pa.table(table.get_add_actions(flatten=False))
    if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
        raise ValueError(
            f"The Delta table {root} has column mapping, for renamed columns, which is not "
            "supported. Write a copy of it without delta.columnMapping.mode."
        )
    if "deletion_vector" in actions.column_names and len(actions["deletion_vector"].drop_null()):
        raise ValueError(
            f"The Delta table {root} has deletion vectors, which are not supported. Apply them "
            "with REORG TABLE ... APPLY (PURGE), or read a version without any."
        )
    keys = metadata.partition_columns if len(actions) else []
    logged = actions.flatten()
    texts = {key: logged[f"partition.{key}"].cast(pa.string()).to_pylist() for key in keys}
    live = []
    for number, encoded in enumerate(actions["path"].to_pylist() if len(actions) else []):
        name = unquote(encoded)
        path = filesystem._strip_protocol(name) if ":/" in name else posixpath.join(root, name)
        # Folders spell the same values. Theirs are kept, so that types and fingerprints are the
        # same as when the files are read as plain Parquet.
        spelled = folder_values(name)
        values = {key: spelled.get(key, texts[key][number]) for key in keys}
        live.append(LiveFile(filesystem, path, values))

    def partitions(files: Sequence[LiveFile], dtypes: Mapping[str, Any]) -> dict[str, pa.Array]:
        return typed_columns([file.values for file in files], root, dtypes)

    return Snapshot(table.version(), pa.schema(table.schema().to_arrow()), root, live, partitions)
