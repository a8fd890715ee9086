"""One version of a table, and its Parquet files seen through the table's own schema."""

import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import fsspec
import pyarrow as pa

from merlin.loader.io.source import FileSource, Source
from merlin.loader.io.types.fields import fields_of, is_list
from merlin.loader.io.views.chain import Chain
from merlin.loader.storage.file import File
from merlin.loader.storage.listing import Listing, natural_key
from merlin.loader.storage.remote import OPENING_CONCURRENCY
from merlin.loader.threads import map_in_threads

_FIELD_ID = b"PARQUET:field_id"


@dataclass(frozen=True)
class LiveFile:
    """`values` are what the table's log says of columns that the file may not store."""

    filesystem: fsspec.AbstractFileSystem
    path: str
    values: Mapping[str, Any] = field(default_factory=dict)


class Snapshot:
    """The live files, in the order in which their folder would be listed.

    `partitions(files, dtypes)` gives the columns that have one value a file. `known_ids` are
    Iceberg's numbers for the columns, by name, of files that store no numbers.
    """

    def __init__(
        self,
        version: int | None,
        schema: pa.Schema,
        root: str,
        live: Sequence[LiveFile],
        partitions: Callable[[Sequence[LiveFile], Mapping[str, Any]], dict[str, pa.Array]],
        known_ids: Mapping[str, int] | None = None,
    ) -> None:
        self.schema, self._partitions, self._known_ids = schema, partitions, known_ids or {}
        self._live = sorted(live, key=lambda one: natural_key(one.path))
        self._values = {one.path: one.values for one in live}
        self._fields, self._ids = fields_of(schema), dict(_field_ids(schema, {}))
        files = map_in_threads(_found, self._live, OPENING_CONCURRENCY)
        self.listing = Listing(files, "parquet", root, version)

    def constants(self, dtypes: Mapping[str, Any]) -> dict[str, pa.Array]:
        return self._partitions(self._live, dtypes)

    def chain(
        self, parts: Sequence[FileSource], labels: Sequence[str], constants: Mapping[str, pa.Array]
    ) -> Source:
        """`parts` with the table's columns: neither those that were dropped, nor hidden ones."""
        chain = Chain([self._completed(part, constants) for part in parts], labels, constants)
        chain.fields = {name: one for name, one in chain.fields.items() if name in self._fields}
        chain.later_names = [name for name in chain.later_names if name in self._fields]
        return chain

    def _completed(self, part: FileSource, constants: Mapping[str, pa.Array]) -> Source:
        """A column that was added after a file was written is null there."""
        values = self._values[part.file.path]
        added = {
            name: pa.array([values.get(name)]).cast(one.column_type())
            for name, one in self._fields.items()
            if name not in part.fields and name not in constants
        }
        problems = dict(self._renamed(part)) if self._ids else {}  # Delta has no numbers.
        if not (added or problems):
            return part
        view = _OneFile([part], [part.file.name], added)
        view.fields = {
            name: replace(one, problem=problems[name]) if name in problems else one
            for name, one in view.fields.items()
        }
        return view

    def _renamed(self, part: FileSource) -> Iterator[tuple[str, str]]:
        """Iceberg knows a column by its number, and we by its name. Where they differ, and why."""
        stored = dict(_field_ids(part.stored_schema, self._known_ids))
        names = {number: name for name, number in stored.items()}
        for name, number in self._ids.items():
            if names.get(number, name) != name:
                change = f"was renamed from {names[number]!r}"
            elif stored.get(name, number) != number:
                change = "took the name of another column"
            else:
                continue
            problem = (
                f"{name!r} {change} after {part.file.name} was written, and renamed columns are "
                "not supported until the table's files are rewritten"
            )
            members = (one for one in self._fields if f"{one}.".startswith(f"{name}."))
            yield from ((member, problem) for member in members)


class _OneFile(Chain):
    def identity(self) -> Any:
        """The file's own, so that adding a column to the table leaves saved states valid."""
        return self.parts[0].identity()


def _found(live: LiveFile) -> File:
    try:
        return File.at(live.filesystem, live.path)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"This version of the table needs {posixpath.basename(live.path)}, which is no longer "
            f"in {posixpath.dirname(live.path)}. If it was vacuumed, read a later version."
        ) from None


def _field_ids(
    members: pa.Schema | pa.StructType, known: Mapping[str, int], prefix: str = ""
) -> Iterator[tuple[str, int]]:
    for member in members:
        name, kind = prefix + member.name, member.type
        if number := (member.metadata or {}).get(_FIELD_ID) or known.get(name):
            yield name, int(number)
        while is_list(kind):
            kind = kind.value_type
        if pa.types.is_map(kind):
            name, kind = f"{name}.value", kind.item_type
        if pa.types.is_struct(kind):
            yield from _field_ids(kind, known, f"{name}.")
