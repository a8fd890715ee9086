"""The live files of a Delta table, from `deltalake`."""

import contextlib
import posixpath
import re
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from merlin.loader.arrow.times import parse_times
from merlin.loader.kernels.memory import HostArray
from merlin.loader.lakehouse.deletion_vectors import DeletionVector, deleted_rows
from merlin.loader.lakehouse.snapshot import DTypes, LiveFile, Snapshot
from merlin.loader.lakehouse.table_schema import Key, MemberPath, TableSchema
from merlin.loader.sources.views.filters import Filters
from merlin.loader.sources.views.hive import folder_values, typed_columns
from merlin.loader.storage.file import locate
from merlin.loader.storage.remote import OPENING_CONCURRENCY, retry
from merlin.loader.storage.stores import speaks
from merlin.loader.threads import map_in_threads

_LOG_ENTRY = re.compile(r"([0-9]{20})\.(json|checkpoint\..*)")
# A reader must refuse a table that needs any other.
_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
_SPELLED = (pa.types.is_temporal, pa.types.is_decimal, pa.types.is_floating, pa.types.is_boolean)


def snapshot_of(table: Any, version: int | None, options: Mapping[str, Any] | None) -> Snapshot:
    """A `DeltaTable` stands for the version that it has loaded."""
    location = table.table_uri
    if version is not None:
        raise ValueError(f"Give version= to DeltaTable, or pass the folder {location} instead.")
    is_local = location.startswith("file://")
    return DeltaSnapshot(table, unquote(location[7:]) if is_local else location, options)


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
            return DeltaSnapshot(deltalake.DeltaTable(place, version), location, options)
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


class DeltaSnapshot(Snapshot):
    def __init__(self, table: Any, location: str, options: Mapping[str, Any] | None) -> None:
        self._filesystem, self.root = locate(location, options)
        self.version, self.defaults, self._options = table.version(), {}, options
        where = self.root if isinstance(self._filesystem, LocalFileSystem) else location
        self.reopen = partial(_reopened, where, self.version, options)
        metadata, protocol = table.metadata(), table.protocol()
        features = set(protocol.reader_features or ())
        if unknown := sorted(features - _FEATURES):
            raise ValueError(
                f"The Delta table {self.root} needs a reader with the features {unknown}, which "
                "are not supported. Write a copy of it without them."
            )
        can_map = protocol.min_reader_version == 2 or "columnMapping" in features
        mode = metadata.configuration.get("delta.columnMapping.mode") if can_map else None
        self._keys = metadata.partition_columns
        self._columns, self._key_of = pa.schema(table.schema().to_arrow()), partial(self._key, mode)
        self.schema = TableSchema(self._columns, self._key_of)
        self._actions = pa.table(table.get_add_actions(flatten=False))

    def schema_for(self, dtypes: DTypes) -> TableSchema:
        if not (texts := self._read_as_text(dtypes)):
            return self.schema
        columns = [
            one.with_type(pa.string()) if one.name in texts else one for one in self._columns
        ]
        return TableSchema(pa.schema(columns), self._key_of)

    def live_files(self, filters: Filters | None, dtypes: DTypes) -> list[LiveFile]:
        actions = self._actions
        if not len(actions):
            return []
        logged = actions.select(["partition"] if self._keys else []).flatten()
        values = {(key,): logged[f"partition.{key}"] for key in self._keys}
        places = [self._place(path) for path in actions["path"].to_pylist()]
        for key in self._read_as_text(dtypes):
            values[key,] = self._as_written(key, values[key,], [path for _, path in places])
        vectors: list[DeletionVector | None] = [None] * len(actions)
        if "deletion_vector" in actions.column_names:
            pairs = actions["deletion_vector"].to_pylist(), actions["num_records"].to_pylist()
            vectors = [one and DeletionVector(one, rows) for one, rows in zip(*pairs, strict=True)]
        return [
            LiveFile(*place, {key: column[at] for key, column in values.items()}, vectors[at])
            for at, place in enumerate(places)
        ]

    def deleted_rows(self, files: Sequence[LiveFile]) -> list[HostArray]:
        return deleted_rows([file.deletes for file in files], self._place)

    def folder_columns(self, files: Sequence[LiveFile], dtypes: DTypes) -> dict[str, pa.Array]:
        def spelled(file: LiveFile) -> dict[str, str | None]:
            folders = folder_values(file.path.removeprefix(f"{self.root}/"))
            logged = {key: file.partition[key,].cast(pa.string()).as_py() for key in self._keys}
            return {key: folders.get(key, text) for key, text in logged.items()}

        return typed_columns([spelled(file) for file in files], self.root, dtypes)

    def _read_as_text(self, dtypes: DTypes) -> list[str]:
        """The partitions that are asked for as text, and whose values have several spellings."""
        kinds = {key: self._columns.field(key).type for key in self._keys}
        return [
            key
            for key, kind in kinds.items()
            if key in dtypes and dtypes[key].kind == "O" and any(test(kind) for test in _SPELLED)
        ]

    def _as_written(self, key: str, logged: pa.ChunkedArray, paths: Sequence[str]) -> pa.Array:
        """The writer's own text, as in a plain folder. Another spelling would be another id."""

        @cache
        def check(text: str, value: pa.Scalar) -> str:
            if not _stands_for(text, value):
                raise ValueError(
                    f"The Delta table {self.root} has a folder {key}={text} where its log says "
                    f"{value}, so column {key!r} has no one text. Leave it out of dtypes=."
                )
            return text

        folders = (folder_values(path.removeprefix(f"{self.root}/")).get(key) for path in paths)
        texts = [
            check(text, value) if text and value.is_valid else value.cast(pa.string()).as_py()
            for text, value in zip(folders, logged, strict=True)
        ]
        return pa.array(texts, pa.string())

    def _key(self, mode: str | None, path: MemberPath, field: pa.Field) -> Key:
        notes = field.metadata or {}
        if len(path) == 1 and field.name in self._keys:  # The log decides, whatever files store.
            return Key()
        if mode == "id":
            return Key(int(notes.get(b"delta.columnMapping.id", -1)))
        physical = notes.get(b"delta.columnMapping.physicalName") if mode == "name" else None
        return Key(None, [physical.decode() if physical else field.name], ignores_case=True)

    def _place(self, logged: str) -> tuple[fsspec.AbstractFileSystem, str]:
        """The log holds URIs. Those of a shallow clone lead out of the table's folder."""
        name = unquote(logged)
        if ":/" not in name:
            return self._filesystem, posixpath.join(self.root, name)
        if speaks(self._filesystem, name.partition(":")[0]):
            return self._filesystem, self._filesystem._strip_protocol(name)
        return locate(re.sub("^file:/+", "/", name), self._options)


def _stands_for(text: str, value: pa.Scalar) -> bool:
    try:
        texts = pa.array([text])
        parsed = parse_times(texts, False) if pa.types.is_temporal(value.type) else texts
        return str(parsed.cast(value.type)[0]) == str(value)  # NaN equals nothing.
    except ValueError:
        return False


def _reopened(location: str, version: int, options: Mapping[str, Any] | None) -> Snapshot:
    if (snapshot := snapshot_at(location, version, options)) is None:
        raise FileNotFoundError(f"The log of the Delta table {location} is gone.")
    return snapshot
