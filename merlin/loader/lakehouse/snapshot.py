"""One version of a table, and how its live files become a source."""

import posixpath
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import fsspec
import pyarrow as pa

from merlin.loader.arrow.cast import cast, declared_kind
from merlin.loader.kernels.memory import HostArray
from merlin.loader.lakehouse.table_file import TableFile
from merlin.loader.lakehouse.table_schema import Projection, TableSchema, Values
from merlin.loader.sources.memory import MemorySource
from merlin.loader.sources.source import FileSource, Revised, Source
from merlin.loader.sources.views.chain import Chain
from merlin.loader.sources.views.deleted import Undeleted
from merlin.loader.sources.views.filters import Filters
from merlin.loader.storage.file import File
from merlin.loader.storage.listing import Listing, natural_key
from merlin.loader.storage.remote import OPENING_CONCURRENCY
from merlin.loader.threads import map_in_threads

DTypes = Mapping[str, Any]
OpenFiles = Callable[[list[File]], list[FileSource]]


@dataclass(frozen=True)
class LiveFile:
    """`deletes` says where to find the file's deleted rows, in the terms of the table's format."""

    filesystem: fsspec.AbstractFileSystem
    path: str
    partition: Values
    deletes: Any = None

    def found(self) -> File:
        return found_file(self.filesystem, self.path)


class Snapshot(ABC):
    """What a table's own library says of one version.

    Attributes:
        defaults: The values of columns and members in files that were written without them.
        reopen: Gives this snapshot again. Unlike the snapshot, it is small and can be pickled.
    """

    version: int | None
    root: str
    schema: TableSchema
    defaults: Values
    reopen: Callable[[], "Snapshot"]

    @abstractmethod
    def live_files(self, filters: Filters | None, dtypes: DTypes) -> list[LiveFile]:
        """The files in any order. Those in which no row passes `filters` may be left out."""

    @abstractmethod
    def deleted_rows(self, files: Sequence[LiveFile]) -> list[HostArray]:
        """For each of `files`, which all have `deletes`, the positions of its deleted rows."""

    @abstractmethod
    def folder_columns(self, files: Sequence[LiveFile], dtypes: DTypes) -> dict[str, pa.Array]:
        """The partitions as release 0.1 took them from folders. Its fingerprints have them."""

    def schema_for(self, dtypes: DTypes) -> TableSchema:
        """`schema`, with the types of the partitions that `live_files` gives for `dtypes`."""
        return self.schema

    def open(
        self, filters: Filters | None, dtypes: DTypes, open_files: OpenFiles
    ) -> tuple[Source, Listing]:
        """The live rows, in the order in which their files' folder would be listed."""
        live, schema = _in_order(self.live_files(filters, dtypes)), self.schema_for(dtypes)
        if filters and live:  # One file stays in any case, to say where the table lies.
            live = [live[at] for at in self.possible(live, filters, dtypes) or [0]]
        files = map_in_threads(LiveFile.found, live, OPENING_CONCURRENCY)
        listing = Listing(files, "parquet", self.root, self.version)
        if not files:
            return MemorySource(schema.arrow.empty_table()), listing
        with_deletes = [one for one in live if one.deletes]
        paths = [one.path for one in with_deletes]
        deleted = dict(zip(paths, self.deleted_rows(with_deletes), strict=True))
        projections: dict[int, Projection] = {}
        parts: list[Source] = []
        for one, file in zip(live, open_files(files), strict=True):
            if (key := id(file.fields)) not in projections:  # Files of one schema share them.
                projections[key] = Projection(schema, file)
            part = TableFile(file, projections[key], {**self.defaults, **one.partition})
            rows = deleted.pop(one.path, None)
            parts.append(part if rows is None or not len(rows) else Undeleted(part, rows))
        former = _FormerTable(self.reopen, filters, dtypes, open_files)
        partitions = [one.partition for one in live]
        return _Table(parts, [file.name for file in files], partitions, former), listing

    def possible(
        self,
        files: Sequence[LiveFile],
        filters: Filters,
        dtypes: DTypes,
        among: Sequence[str] | None = None,
    ) -> list[int]:
        """The files whose partitions, or those `among` them, do not rule out every row."""
        columns = {}
        for name in filters.names:
            field = self.schema.fields.get(name)
            if field is None or (among is not None and name not in among):
                continue
            if all(field.path in file.partition for file in files):
                values = pa.array([file.partition[field.path] for file in files])
                kind = declared_kind(name, field, dtypes.get(name, field.dtype))
                columns[name] = cast(values, kind)
        return filters.possible_rows(columns, len(files))


def found_file(filesystem: fsspec.AbstractFileSystem, path: str) -> File:
    try:
        return File.at(filesystem, path)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"This version of the table needs {posixpath.basename(path)}, which is no longer "
            f"in {posixpath.dirname(path)}. If it was vacuumed, read a later version."
        ) from None


def _in_order(files: Sequence[LiveFile]) -> list[LiveFile]:
    return sorted(files, key=lambda one: natural_key(one.path))


@dataclass
class _FormerTable:
    """A table as release 0.1 opened it, with all the files that their folders did not rule out."""

    reopen: Callable[[], Snapshot]
    filters: Filters | None
    dtypes: DTypes
    open_files: OpenFiles

    def identity(self) -> Any:
        return self._chain.identity()

    def group_ids(self, groups: Sequence[tuple[str, int]]) -> list[int]:
        """The numbers that groups had, from the name of each one's file and its number there."""
        files = self._chain.files()
        firsts = accumulate((len(file.group_rows) for file in files), initial=0)
        first_of = dict(zip((file.file.name for file in files), firsts, strict=False))
        return [first_of[name] + number for name, number in groups]

    @cached_property
    def _chain(self) -> Chain:
        snapshot = self.reopen()
        live = _in_order(snapshot.live_files(None, self.dtypes))
        constants = snapshot.folder_columns(live, self.dtypes)
        if self.filters:
            wanted = snapshot.possible(live, self.filters, self.dtypes, list(constants)) or [0]
            live = [live[at] for at in wanted]
            constants = {name: values.take(wanted) for name, values in constants.items()}
        files = map_in_threads(LiveFile.found, live, OPENING_CONCURRENCY)
        return Chain(self.open_files(files), [file.name for file in files], constants)


class _Table(Chain):
    def __init__(
        self,
        parts: Sequence[Source],
        names: Sequence[str],
        partitions: Sequence[Values],
        former: _FormerTable,
    ) -> None:
        super().__init__(parts, names)
        self._names, self._partitions, self._former = names, partitions, former

    def identity(self) -> Any:
        """Of the schema it has only the partitions, so other changes leave saved states valid."""
        values = defaultdict(list)
        for partition in self._partitions:
            for path, value in partition.items():
                values[".".join(path)].append(value.as_py())
        files = [part.identity() for part in self.parts if any(part.group_rows)]
        return Revised([files, values], self._former.identity)

    def group_ids(self, groups: Sequence[int]) -> Any:
        parts = zip(self._names, self.parts, strict=True)
        every = [(name, number) for name, part in parts for number in range(len(part.group_rows))]
        places = [every[group] for group in groups]
        return Revised(groups, partial(self._former.group_ids, places))
