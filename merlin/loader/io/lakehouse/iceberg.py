"""The live files of an Iceberg table, from `pyiceberg`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

try:
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.io import FileIO
    from pyiceberg.io.fsspec import FsspecInputFile
    from pyiceberg.serializers import FromInputFile
    from pyiceberg.table import StaticTable
    from pyiceberg.transforms import IdentityTransform
except ModuleNotFoundError as error:
    error.add_note("To read Iceberg tables, run: pip install 'merlin-loader[iceberg]'")
    raise

from merlin.loader.io.lakehouse.snapshot import LiveFile, Snapshot
from merlin.loader.io.views.hive import folder_values, typed_columns
from merlin.loader.storage.file import locate


def iceberg_snapshot(data: Any, version: int | None, options: Mapping[str, Any] | None) -> Snapshot:
    """`data` is a table, or the path of its metadata file. `version` is a snapshot's id."""
    table = _from_metadata(data, options) if isinstance(data, str) else data
    snapshot = table.current_snapshot() if version is None else table.snapshot_by_id(version)
    if snapshot is None and version is not None:
        known = [one.snapshot_id for one in table.snapshots()]
        raise ValueError(
            f"The Iceberg table {table.location()} has no snapshot {version}. Its latest are "
            f"{known[-10:]}."
        )
    scan = table.scan(snapshot_id=version)
    schema, root = scan.projection(), locate(table.location(), options)[1]
    columns = schema.as_arrow()
    live = list(_live_files(table, schema, columns, scan.plan_files(), options))

    def partitions(files: Sequence[LiveFile], dtypes: Mapping[str, Any]) -> dict[str, pa.Array]:
        # Hidden partitions are never columns, but the fingerprint of the plain folder has them.
        folders = [folder_values(file.path.removeprefix(root)) for file in files]
        hidden = [key for key in folders[0] if all(key in row for row in folders)]
        rows = [{key: row[key] for key in hidden if key not in columns.names} for row in folders]
        keys = [key for key in hidden if key not in dtypes and all(key in f.values for f in files)]
        return typed_columns(rows, root, {}) | {
            key: pa.array([file.values[key] for file in files]).cast(columns.field(key).type)
            for key in keys
            if key in columns.names
        }

    known_ids = dict(_mapped_ids(table.name_mapping() or []))
    return Snapshot(snapshot and snapshot.snapshot_id, columns, root, live, partitions, known_ids)


def _mapped_ids(members: Iterable[Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    """Every name that a column has had, for files that other writers made and the table took in."""
    for member in members:
        for name in member.names:
            yield prefix + name, member.field_id
            inner = prefix if prefix and name == "element" else f"{prefix}{name}."
            yield from _mapped_ids(member.fields, inner)


def _live_files(
    table: Any,
    schema: Any,
    arrow: pa.Schema,
    tasks: Iterable[Any],
    options: Mapping[str, Any] | None,
) -> Iterator[LiveFile]:
    defaults = {column.name: column.initial_default for column in schema.fields}
    defaults = {name: value for name, value in defaults.items() if value is not None}
    for task in tasks:
        _check_readable(table, task)
        file, values = task.file, dict(defaults)
        for position, key in enumerate(table.specs()[file.spec_id].fields):
            name = schema.find_column_name(key.source_id)
            if isinstance(key.transform, IdentityTransform) and name in arrow.names:
                # Manifests hold dates and times as integers.
                values[name] = pa.scalar(file.partition[position], arrow.field(name).type).as_py()
        yield LiveFile(*locate(file.file_path, options), values)


def _check_readable(table: Any, task: Any) -> None:
    file = task.file
    if task.delete_files:
        raise ValueError(
            f"The Iceberg table {table.location()} has delete files, which are not supported. "
            "Apply them with rewrite_data_files, or read a snapshot without any."
        )
    if file.file_format != "PARQUET":
        raise ValueError(
            f"The Iceberg table {table.location()} has files that are not Parquet, such as "
            f"{file.file_path}. Rewrite them with write.format.default=parquet."
        )


def _from_metadata(location: str, options: Mapping[str, Any] | None) -> Any:
    io = _Files(options)
    metadata = FromInputFile.table_metadata(io.new_input(location))
    return StaticTable(("static", location), metadata, location, io, NoopCatalog("static"))


class _Files(FileIO):  # type: ignore[misc]
    """Has pyiceberg read its manifests through the same file systems as the data."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        super().__init__()
        self._options = options

    def new_input(self, location: str) -> Any:
        filesystem, path = locate(location, self._options)
        return FsspecInputFile(path, filesystem)

    def new_output(self, location: str) -> Any:
        raise PermissionError(f"A Dataset never writes to its table, as at {location}.")

    delete = new_output
