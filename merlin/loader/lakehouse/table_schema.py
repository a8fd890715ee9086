"""A table's schema, and how the columns of a file that was written under another one fit it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow as pa

from merlin.loader.arrow.fields import Field, fields_of, is_list
from merlin.loader.arrow.nested import conform, items_of, ragged, unwrapped, with_items
from merlin.loader.sources.source import FileSource

_FIELD_ID = b"PARQUET:field_id"
MemberPath = tuple[str, ...]
Values = Mapping[MemberPath, pa.Scalar]
"""What the table's log says of columns and members, for a file that does not store them."""


class Key(NamedTuple):
    """How files know a member: by its `number` if both have one, or else by one of `names`."""

    number: int | None = None
    names: Sequence[str] = ()
    ignores_case: bool = False


@dataclass(frozen=True)
class Member:
    """A column of the table, or a member of a struct at any depth.

    Its `path` is as in a `Field`. `members` are those of the struct that it is, or that its lists
    hold; a map counts as a list of structs of a "key" and a "value".
    """

    path: MemberPath
    kind: pa.DataType
    key: Key
    members: tuple["Member", ...] = ()

    @property
    def field(self) -> pa.Field:
        return pa.field(self.path[-1], self.kind)


KeyOf = Callable[[MemberPath, pa.Field], Key]


def _members(fields: Sequence[pa.Field], key_of: KeyOf, above: MemberPath) -> tuple[Member, ...]:
    members = []
    for field in fields:
        path = (*above, field.name)
        inner = _members(_inner_fields(field.type), key_of, path)
        if pa.types.is_map(_within_lists(field.type)):  # Its two halves can never be renamed.
            inner = tuple(replace(one, key=Key(None, one.path[-1:])) for one in inner)
        members.append(Member(path, _around(field.type, inner), key_of(path, field), inner))
    return tuple(members)


class TableSchema:
    """`key_of(path, field)` gives the key of each column of `schema`, and of each member."""

    def __init__(self, schema: pa.Schema, key_of: KeyOf) -> None:
        self.members = _members(list(schema), key_of, ())
        self.arrow = pa.schema([member.field for member in self.members])
        self.fields = fields_of(self.arrow)


class _Match(NamedTuple):
    """`stored` is the path of `member` in a file, or None if the file lacks it."""

    member: Member
    stored: MemberPath | None
    inner: tuple["_Match", ...]


class Projection:
    """Makes the columns of `table` from those of any file that has the schema of `file`.

    Attributes:
        stored: For each flat column that the file stores, its name there.
        unchanged: Those of them that need no cast.
        needed: For each flat column that is made from one in the file, the name of that.
    """

    def __init__(self, table: TableSchema, file: FileSource) -> None:
        self.table, self._file_fields = table, file.fields
        columns = list(file.stored_schema)
        if not any(member.key.names for member in table.members) and not any(
            map(field_id, columns)
        ):
            raise ValueError(
                f"{file.file.name} has no field ids, so the table cannot tell which columns it "
                "holds. Have the table rewrite that file."
            )
        matches = _match(table.members, columns, (), file.file.name)
        self._matches = {match.member.path[0]: match for match in matches}
        self.stored: dict[str, str] = {}
        self.needed: dict[str, str] = {}
        for match in matches:
            self._find_needs(match, None)
        self.unchanged = {
            name: stored
            for name, stored in self.stored.items()
            if _is_same(table.fields[name], file.fields[stored])
        }

    def needs(self, names: Sequence[str]) -> list[str]:
        """The file's flat columns from which `names` are made."""
        fields = self.table.fields
        if vectors := {fields[name].path[:-1] for name in names if fields[name].packing}:
            names = [*names, *(name for name, one in fields.items() if one.path[:-1] in vectors)]
        return list(dict.fromkeys(self.needed[name] for name in names if name in self.needed))

    def is_flat(self, name: str) -> bool:
        """Whether a flat column can be made without the structs that it lies in."""
        if (stored := self.stored.get(name)) is None:
            return name not in self.needed
        return self.table.fields[name].packing == self._file_fields[stored].packing

    def is_stored(self, column: str) -> bool:
        return self._matches[column].stored is not None

    def column(
        self, column: str, stored: pa.Table | None, rows: int, values: Values
    ) -> pa.Array | pa.ChunkedArray:
        """One of the table's columns, with the members whose `needs` are in `stored`."""
        match = self._matches[column]
        if stored is None or match.stored is None:
            return _absent(match.member, rows, values)
        found = stored.column(match.stored[0])
        if column in self.unchanged and self._file_fields[match.stored[0]].plain:
            return found
        try:
            chunks = found.chunks or [pa.nulls(0, found.type)]
            return pa.chunked_array(
                [_project(one, match.member.kind, match, values) for one in chunks]
            )
        except ValueError as error:
            error.add_note(f"In column {column!r}, which the table says is {match.member.kind}.")
            raise

    def _find_needs(self, match: _Match, around: MemberPath | None) -> None:
        """`around` is the innermost struct of the file in which the member would lie."""
        name = ".".join(match.member.path)
        for inner in match.inner:
            self._find_needs(inner, match.stored or around)
        if match.inner or name not in self.table.fields:
            return
        if match.stored:
            self.stored[name] = self.needed[name] = ".".join(match.stored)
        elif around:  # Any other member shows how long the lists are, and which structs are null.
            fields = self._file_fields
            others = (other for other, one in fields.items() if one.path[: len(around)] == around)
            self.needed[name] = min(others, key=lambda other: fields[other].varies_in_size)


def _match(
    members: Sequence[Member], fields: Sequence[pa.Field], above: MemberPath, file: str
) -> tuple[_Match, ...]:
    by_number = {field_id(field): field for field in fields}
    by_name = {field.name: field for field in fields}
    by_lower_name = {field.name.lower(): field for field in fields}

    def candidates(key: Key) -> Iterator[pa.Field]:
        if key.number is not None and key.number in by_number:
            yield by_number[key.number]
        for name in key.names:
            found = by_name.get(name)
            if found is None and key.ignores_case:
                found = by_lower_name.get(name.lower())
            if found is not None and None in (key.number, field_id(found)):
                yield found

    def match(member: Member, field: pa.Field | None) -> _Match:
        if field is None or pa.types.is_null(field.type):
            return _Match(member, None, _match(member.members, [], (), file))
        path, inner = (*above, field.name), _inner_fields(field.type)
        if _nesting(field.type) != _nesting(member.kind):
            raise ValueError(
                f"The table says that {'.'.join(member.path)!r} is {member.kind}, but {file} "
                f"stores it as {field.type}. Have the table rewrite that file."
            )
        return _Match(member, path, _match(member.members, inner, path, file))

    return tuple(match(member, next(candidates(member.key), None)) for member in members)


def _project(array: pa.Array, kind: pa.DataType, match: _Match, values: Values) -> pa.Array:
    """`array` as `kind`, less the members that the file has but that were not read."""
    if not match.inner:
        return conform(array, kind)
    if (plain := unwrapped(array)) is not array:
        return _project(plain, kind, match, values)
    if is_list(kind):
        lists = ragged(array)
        return with_items(lists, _project(items_of(lists), kind.value_type, match, values))
    structs, members = items_of(array) if pa.types.is_map(kind) else array, {}
    for inner in match.inner:
        member = inner.member
        if inner.stored is None:
            members[member.path[-1]] = _absent(member, len(structs), values)
        elif (position := structs.type.get_field_index(inner.stored[-1])) >= 0:
            members[member.path[-1]] = _project(structs.field(position), member.kind, inner, values)
    if pa.types.is_map(kind):
        kind = pa.map_(members["key"].type, members["value"].type)
        entries = pa.StructArray.from_arrays([*members.values()], fields=list(kind.field(0).type))
        return with_items(array, entries, kind)
    mask = array.is_null() if array.null_count else None
    return pa.StructArray.from_arrays([*members.values()], [*members], mask=mask)


def _absent(member: Member, rows: int, values: Values) -> pa.Array:
    value = values.get(member.path)
    return pa.nulls(rows, member.kind) if value is None else pa.repeat(value, rows)


def _is_same(first: Field, second: Field) -> bool:
    return (first.arrow_type, first.shape, first.packing) == (
        second.arrow_type,
        second.shape,
        second.packing,
    )


def field_id(field: pa.Field) -> int | None:
    number = (field.metadata or {}).get(_FIELD_ID)
    return None if number is None else int(number)


def _within_lists(kind: pa.DataType) -> pa.DataType:
    return _within_lists(kind.value_type) if is_list(kind) else kind


def _inner_fields(kind: pa.DataType) -> list[pa.Field]:
    kind = _within_lists(kind)
    if pa.types.is_map(kind):
        return [kind.key_field.with_name("key"), kind.item_field.with_name("value")]
    return list(kind) if pa.types.is_struct(kind) else []


def _nesting(kind: pa.DataType) -> tuple[int, bool, bool]:
    """How many lists there are, and whether they hold maps or structs."""
    depth = 0
    while is_list(kind):
        kind, depth = kind.value_type, depth + 1
    return depth, pa.types.is_map(kind), pa.types.is_struct(kind)


def _around(kind: pa.DataType, members: Sequence[Member]) -> pa.DataType:
    """`kind` around `members`, without the notes and the promises of no nulls in its fields."""
    if is_list(kind):
        make = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return make(_around(kind.value_type, members))
    if pa.types.is_map(kind):
        return pa.map_(members[0].kind, members[1].kind)
    return pa.struct(member.field for member in members) if members else kind
