"""Settle each column's type over all the files, then convert the column to it."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from merlin.loader.io.text.cells import Spelling, requested_type
from merlin.loader.io.text.kinds import Kinds
from merlin.loader.io.text.options import TextError

_VALUE, _LIST, _OBJECT = "a single value", "a list", "an object"

_Map = Callable[..., Iterator[Any]]


@dataclass
class Survey:
    """What has been seen of a column, or of a whole table, which is an object without a name.

    A list has one child, under "". `name` is the dotted name that `dtypes` knows the column by.
    `cells` counts all but nulls, `values` leaves out words such as NA too, and `strings` counts
    the values that JSON has in quotes.
    """

    spelling: Spelling
    name: str = ""
    shape: str | None = None
    children: dict[str, "Survey"] = field(default_factory=dict)
    kinds: Kinds = field(default_factory=Kinds)
    cells: int = 0
    values: int = 0
    strings: int = 0

    def add(self, array: pa.Array, path: str, map_members: _Map = map) -> None:
        """Take note of `array`. `map_members` can spread an object's members over threads."""
        if pa.types.is_struct(array.type):
            self._take_shape(_OBJECT)
            members = [self._child(member.name) for member in array.type]
            list(map_members(Survey.add, members, array.flatten(), itertools.repeat(path)))
        elif pa.types.is_list(array.type):
            self._take_shape(_LIST)
            self._child("").add(array.flatten(), path)
        elif array.null_count < len(array):
            self._take_shape(_VALUE)
            self.cells += len(array) - array.null_count
            plain = self.spelling.plain(array)
            self.values += len(plain) - plain.null_count
            self.strings += self.spelling.strings(array, plain)
            self.kinds.add(plain.drop_null(), path)

    @property
    def width(self) -> int:
        """The number of columns once objects are flattened."""
        return sum(child.width for child in self.children.values()) or 1

    def settle(self, dtypes: Mapping[str, Any], note: Callable[[str], None]) -> pa.DataType:
        """Return the type that holds every value, or the one that `dtypes` asks for."""
        types = {key: child.settle(dtypes, note) for key, child in self.children.items()}
        if types:
            return pa.list_(types[""]) if self.shape == _LIST else pa.struct(types.items())
        found, surprise = self._found_type()
        wanted = requested_type(dtypes[self.name]) if self.name in dtypes else None
        if wanted is not None:
            return _type_to_parse(found, wanted)
        if surprise:
            note(
                f"Column {self.name!r} is read as text: {surprise}. Pass "
                f"dtypes={{{self.name!r}: 'string'}} to confirm it, or another type."
            )
        return pa.float64() if found is None else found

    def convert(self, array: pa.Array, type: pa.DataType, map_members: _Map = map) -> pa.Array:
        if array.null_count == len(array) or (self.shape == _OBJECT and not self.children):
            return pa.nulls(len(array), type)
        if self.shape == _LIST:
            items = self.children[""].convert(array.flatten(), type.value_type)
            offsets = array.offsets.to_numpy()
            return pa.ListArray.from_arrays(offsets - offsets[0], items, mask=array.is_null())
        if self.shape == _OBJECT:
            keys = (member.name for member in array.type)
            present = dict(zip(keys, array.flatten(), strict=True))
            absent = pa.nulls(len(array))

            def convert_member(member: pa.Field) -> pa.Array:
                values = present.get(member.name, absent)
                return self.children[member.name].convert(values, member.type)

            members = list(map_members(convert_member, type))
            return pa.StructArray.from_arrays(members, fields=list(type), mask=array.is_null())
        return self.spelling.parse(array, type, self.name)

    def _found_type(self) -> tuple[pa.DataType | None, str]:
        found, surprise = self.kinds.settle()
        if found is None:  # At most words such as NA, which are missing values only among others.
            return pa.string() if self.cells else None, ""
        if not self.strings or pa.types.is_temporal(found):
            return found, surprise
        if self.strings < self.values:
            return pa.string(), surprise or "some of its values are in quotes and some are not"
        if found == pa.float64():
            return pa.string(), f"numbers such as {self.kinds.examples['real']} are in quotes"
        return pa.string(), surprise

    def _child(self, key: str) -> "Survey":
        if key not in self.children:
            self.children[key] = Survey(self.spelling, ".".join(filter(None, [self.name, key])))
        return self.children[key]

    def _take_shape(self, shape: str) -> None:
        if self.shape not in (None, shape):
            raise TextError(
                f"column {self.name!r} holds {shape} in one row and {self.shape} in an earlier "
                "one. Write it the same way in every row."
            )
        self.shape = shape


def _type_to_parse(found: pa.DataType | None, wanted: pa.DataType) -> pa.DataType:
    """Parse straight to the wanted type where Arrow can. The data set casts the others later."""
    is_number = pa.types.is_integer(wanted) or wanted in (pa.float32(), pa.float64())
    if wanted == pa.string():
        return wanted
    if found is None or found == pa.string():
        if pa.types.is_floating(wanted) and not is_number:
            return pa.float64()
        is_time = wanted == pa.date32() or pa.types.is_timestamp(wanted)
        return wanted if is_number or is_time or wanted == pa.bool_() else pa.string()
    is_numeric = pa.types.is_integer(found) or pa.types.is_floating(found)
    return wanted if is_number and is_numeric else found
