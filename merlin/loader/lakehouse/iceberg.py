"""The live files of an Iceberg table, from `pyiceberg`."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.extras import install_command

try:
    from pyiceberg import expressions
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.expressions import literals
    from pyiceberg.io import FileIO
    from pyiceberg.io.fsspec import FsspecInputFile
    from pyiceberg.serializers import FromInputFile
    from pyiceberg.table import StaticTable
    from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
    from pyiceberg.table.puffin import PuffinFile
    from pyiceberg.transforms import IdentityTransform
except ModuleNotFoundError as error:
    error.add_note(f"To read Iceberg tables, run: {install_command('iceberg')}")
    raise

from merlin.loader.arrow.nested import whole_array
from merlin.loader.kernels.memory import HostArray
from merlin.loader.lakehouse.snapshot import DTypes, LiveFile, Snapshot, found_file
from merlin.loader.lakehouse.table_schema import Key, Member, MemberPath, TableSchema, field_id
from merlin.loader.sources.views.conditions import Condition
from merlin.loader.sources.views.filters import Filters, Test
from merlin.loader.sources.views.hive import folder_values, typed_columns
from merlin.loader.storage.file import locate
from merlin.loader.storage.remote import OPENING_CONCURRENCY
from merlin.loader.storage.urls import without_secrets
from merlin.loader.threads import map_in_threads

_COMPARISONS = {
    "==": expressions.EqualTo,
    "<": expressions.LessThan,
    "<=": expressions.LessThanOrEqual,
    ">": expressions.GreaterThan,
    ">=": expressions.GreaterThanOrEqual,
}
# The types that pyiceberg compares as we do. It has other rules for NaN and for decimals.
_COMPARABLE = {"int", "long", "string", "date", "timestamp", "timestamptz"}


class IcebergSnapshot(Snapshot):
    """`data` is a table, or the path of its metadata file. `version` is a snapshot's id."""

    def __init__(self, data: Any, version: int | None, options: Mapping[str, Any] | None) -> None:
        table = _from_metadata(data, options) if isinstance(data, str) else data
        snapshot = table.current_snapshot() if version is None else table.snapshot_by_id(version)
        if snapshot is None and version is not None:
            known = [one.snapshot_id for one in table.snapshots()]
            raise ValueError(
                f"The Iceberg table {table.location()} has no snapshot {version}. Its latest are "
                f"{known[-10:]}."
            )
        self._table, self._scan, self._options = table, table.scan(snapshot_id=version), options
        self.version, self.root = (
            snapshot and snapshot.snapshot_id,
            locate(table.location(), options)[1],
        )
        self._name = without_secrets(table.location())
        self.reopen = functools.partial(IcebergSnapshot, table.metadata_location, version, options)
        self._columns = self._scan.projection()
        aliases = dict(_mapped_names(table.name_mapping() or []))

        def key_of(_: MemberPath, field: pa.Field) -> Key:
            return Key(field_id(field), aliases.get(field_id(field), ()))

        self.schema = TableSchema(self._columns.as_arrow(), key_of)
        self._members = {member.key.number: member for member in _walk(self.schema.members)}
        self.defaults = {
            member.path: default
            for member in self._members.values()
            if (default := self._default(member)).is_valid
        }

    def live_files(self, filters: Filters | None, dtypes: DTypes) -> list[LiveFile]:
        scan = self._scan.filter(self._expression(filters, dtypes)) if filters else self._scan
        try:
            tasks = scan.plan_files()
        except ValueError as error:
            if "equality deletes" not in str(error):
                raise
            raise ValueError(
                f"The Iceberg table {self._name} has equality deletes, which are not "
                "supported. Apply them with rewrite_data_files, or read a snapshot without any."
            ) from None
        identities = {
            number: [
                (position, self._members[key.source_id])
                for position, key in enumerate(spec.fields)
                if isinstance(key.transform, IdentityTransform) and key.source_id in self._members
            ]
            for number, spec in self._table.specs().items()
        }
        live = []
        for task in tasks:
            file = task.file
            self._check_formats([file], ["PARQUET"])
            self._check_formats(task.delete_files, ["PARQUET", "PUFFIN"])
            partition = {
                member.path: _scalar(file.partition[position], member.kind)
                for position, member in identities[file.spec_id]
            }
            deletes = (file.file_path, task.delete_files) if task.delete_files else None
            live.append(LiveFile(*locate(file.file_path, self._options), partition, deletes))
        return live

    def deleted_rows(self, files: Sequence[LiveFile]) -> list[HostArray]:
        """One delete file may name several data files, and so is read once for all."""
        each = list({deletes for file in files for deletes in file.deletes[1]})
        found = dict(zip(each, map_in_threads(self._read, each, OPENING_CONCURRENCY), strict=True))
        none = np.empty(0, np.int64)
        return [
            np.concatenate([found[one].get(path, none) for one in deletes])
            for path, deletes in (file.deletes for file in files)
        ]

    def folder_columns(self, files: Sequence[LiveFile], dtypes: DTypes) -> dict[str, pa.Array]:
        folders = [folder_values(file.path.removeprefix(self.root)) for file in files]
        keys = [key for key in folders[0] if all(key in row for row in folders)]
        hidden = [key for key in keys if key not in self.schema.arrow.names]
        return typed_columns(
            [{key: row[key] for key in hidden} for row in folders], self.root, {}
        ) | {
            key: pa.array([file.partition[key,] for file in files])
            for key in keys
            if key not in dtypes and all((key,) in file.partition for file in files)
        }

    def _default(self, member: Member) -> pa.Scalar:
        number = member.key.number
        value = None if number is None else self._columns.find_field(number).initial_default
        if value is not None and pa.types.is_struct(member.kind):  # Its members have their own.
            value = {inner.path[-1]: self._default(inner).as_py() for inner in member.members}
        return _scalar(value, member.kind)

    def _read(self, deletes: Any) -> dict[str, HostArray]:
        """The positions that a delete file names, by the path of their data file."""
        file = found_file(*locate(deletes.file_path, self._options))
        try:
            if deletes.file_format == "PUFFIN":
                vectors = deletion_vectors_from_puffin_file(PuffinFile(file.read(0, file.size)))
                return {one.referenced_data_file: one.to_vector().to_numpy() for one in vectors}
            with file.open([(0, file.size)]) as opened:
                reader = pq.ParquetFile(opened, read_dictionary=["file_path"])
                rows = reader.read(["file_path", "pos"], use_threads=False).unify_dictionaries()
        except Exception as error:
            error.add_note(f"While reading the table's delete file {file.name}.")
            raise
        paths = whole_array(rows["file_path"])
        numbers = paths.indices.to_numpy()
        ends = np.bincount(numbers, minlength=len(paths.dictionary)).cumsum()
        positions = np.split(rows["pos"].to_numpy()[np.argsort(numbers, kind="stable")], ends)
        return dict(zip(paths.dictionary.to_pylist(), positions, strict=False))

    def _check_formats(self, files: Iterable[Any], formats: Sequence[str]) -> None:
        if other := next((file for file in files if file.file_format not in formats), None):
            raise ValueError(
                f"The Iceberg table {self._name} has files that are not Parquet, such "
                f"as {other.file_path}. Rewrite them with write.format.default=parquet."
            )

    def _expression(self, filters: Filters, dtypes: DTypes) -> Any:
        """What every row that passes `filters` meets. It may hold for other rows too."""

        def predicate(test: Test) -> Any:
            if isinstance(test, Condition) and test.name not in dtypes:
                return self._predicate(test)
            return expressions.AlwaysTrue()

        return filters.combine(predicate, expressions.And, expressions.Or)

    def _predicate(self, condition: Condition) -> Any:
        field, operator = self.schema.fields.get(condition.name), condition.operator
        members = (one for one in self._members.values() if field and one.path == field.path)
        if field is None or len(field.shape) > 1 or (member := next(members, None)) is None:
            return expressions.AlwaysTrue()
        # pyiceberg looks names up in the latest schema, even for an earlier snapshot.
        latest, number = self._table.schema(), member.key.number
        name, kind = latest.find_column_name(number), self._columns.find_type(number)
        if name is None or latest.find_type(name) != kind or str(kind) not in _COMPARABLE:
            return expressions.AlwaysTrue()
        values = condition.exact_values(member.kind)
        if not values or (operator == "in" and None in condition.value):
            return expressions.AlwaysTrue()
        plain = [literals.literal(value.as_py()) for value in values]
        if operator == "in":
            return expressions.In(name, plain)
        compare = _COMPARISONS.get(operator)
        return compare(name, plain[0]) if compare else expressions.AlwaysTrue()


def _walk(members: Iterable[Member]) -> Iterator[Member]:
    for member in members:
        yield member
        yield from _walk(member.members)


def _scalar(value: Any, kind: pa.DataType) -> pa.Scalar:
    """Manifests hold dates and times as integers, which Arrow takes too."""
    return pa.scalar(getattr(value, "bytes", value), kind)  # A UUID is its bytes.


def _mapped_names(members: Iterable[Any]) -> Iterator[tuple[int | None, Sequence[str]]]:
    """Every name that a member has had, for files that other writers made and the table took in."""
    for member in members:
        yield member.field_id, member.names
        yield from _mapped_names(member.fields)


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
