"""Settle each column's type over all the files, then convert the column to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrow.times import time_type
from merlin.loader.sources.text.cells import CellRules, requested_type
from merlin.loader.sources.text.kinds import Kinds
from merlin.loader.sources.text.options import TextOptions

_VALUE, _LIST, _OBJECT = range(3)
_MAY_ROUND = {pa.float32(): 10**7, pa.float64(): 10**15}


class ShapeChangeError(Exception):
    """A column that was surveyed as one of a value, a list and an object has become another."""


@dataclass
class Survey:
    """What has been seen of a column, or of a whole table, which is an object without a name.

    A list has one child, under "". `keys` lead from the table to the column. `literals` counts, by
    their keys, the values that JSON has without quotes. `cells` counts all but nulls.
    """

    options: TextOptions
    literals: Mapping[tuple[str, ...], int]
    keys: tuple[str, ...] = ()
    shape: int | None = None
    children: dict[str, "Survey"] = field(default_factory=dict)
    kinds: Kinds = field(default_factory=Kinds)
    cells: int = 0
    rounded: int | None = None  # An integer that the float which `dtypes` asks for does not hold.

    @cached_property
    def name(self) -> str:
        return dotted(self.keys)

    @cached_property
    def rules(self) -> CellRules:
        return self.options.rules(self.name)

    def add(self, array: pa.Array, path: str) -> None:
        if pa.types.is_struct(array.type):
            self._take_shape(_OBJECT)
            for member, values in zip(array.type, array.flatten(), strict=True):
                self._child(member.name).add(values, path)
        elif pa.types.is_list(array.type):
            self._take_shape(_LIST)
            self._child("").add(array.flatten(), path)
        elif array.null_count < len(array):
            self._take_shape(_VALUE)
            array = self.rules.blanked(array)
            self.cells += len(array) - array.null_count
            if self.rules.is_hex:
                self._add_hex(array)
            elif self._wanted != pa.string() and not self.rules.time_format:
                self.kinds.add(array, self.rules, path)
                if self._wanted is not None and _is_number(self._wanted):
                    self._add_numbers(array, self._wanted)

    def leaves(self) -> dict[str, "Survey"]:
        """The columns once objects are flattened, by name."""
        below = (child.leaves().items() for child in self.children.values())
        return {name: leaf for leaves in below for name, leaf in leaves} or {self.name: self}

    def settle(self) -> pa.DataType:
        """Return the type that holds every value, or the one that `dtypes` asks for."""
        if types := {key: child.settle() for key, child in self.children.items()}:
            return pa.list_(types[""]) if self.shape == _LIST else pa.struct(types.items())
        if self.rules.is_hex:
            return pa.int64() if self.kinds.highest < 2**63 else pa.uint64()
        if self.rules.time_format:
            return time_type(self.rules.time_format)
        found, _ = self._found_type()
        return found if self._wanted is None else _type_to_parse(found, self._wanted)

    def doubt(self) -> str:
        """Why a leaf's type may not be the one that is meant, if it may not."""
        (found, surprise), wanted = self._found_type(), self._wanted
        if wanted is None:
            text = f"dtypes={{{self.name!r}: 'string'}}"
            return surprise and f"has no clear type: {surprise}. To read it as text, pass {text}"
        if pa.types.is_integer(found) and pa.types.is_timestamp(wanted):
            year = np.timedelta64(365, "D") / np.timedelta64(1, wanted.unit)
            if 1e5 <= self.kinds.highest < year:
                return "would lie in 1970. Give dtypes= its unit, or pass time_format= for digits"
        if pa.types.is_integer(found) and self.rounded:
            return f"holds {self.rounded}, which dtypes= would round. Use int64"
        return ""

    def convert(self, array: pa.Array, type: pa.DataType) -> pa.Array:
        if array.null_count == len(array) or (self.shape == _OBJECT and not self.children):
            return pa.nulls(len(array), type)
        if self.shape == _LIST:
            if self.rules.list_sep and not array.null_count and array.type == pa.list_(pa.string()):
                array = self.rules.without_missing(array, type.value_type)
            items = self.children[""].convert(array.flatten(), type.value_type)
            offsets = array.offsets.to_numpy()
            return pa.ListArray.from_arrays(offsets - offsets[0], items, mask=array.is_null())
        if self.shape == _OBJECT:
            keys = (member.name for member in array.type)
            present = dict(zip(keys, array.flatten(), strict=True))
            absent = pa.nulls(len(array))
            members = [
                self.children[member.name].convert(present.get(member.name, absent), member.type)
                for member in type
            ]
            return pa.StructArray.from_arrays(members, fields=list(type), mask=array.is_null())
        return self.rules.parse(array, type, self.name)

    @cached_property
    def _wanted(self) -> pa.DataType | None:
        dtypes = self.options.dtypes
        return requested_type(dtypes[self.name]) if self.name in dtypes else None

    def _add_numbers(self, cells: pa.Array, wanted: pa.DataType) -> None:
        """Only the first currency sign is dropped, so any other in the column is an error."""
        kinds = self.kinds.counts.keys()
        if not self.rules.currency and kinds & {"amount", "other"}:
            signs = pc.extract_regex(cells, r"(?P<sign>\p{Sc})").drop_null()
            self.rules = replace(self.rules, currency=signs[0][0].as_py() if len(signs) else None)
        widest = max(-self.kinds.lowest, self.kinds.highest)  # No other has more digits.
        if kinds == {"integer"} and widest >= _MAY_ROUND.get(wanted, np.inf):
            exact = self.rules.parse(cells, pa.decimal128(38), self.name)
            held = self.rules.parse(cells, wanted, self.name).cast(exact.type)
            self.rounded = self.rounded or pc.max(exact.filter(pc.not_equal(exact, held))).as_py()

    def _add_hex(self, cells: pa.Array) -> None:
        if (pc.max(pc.binary_length(cells)).as_py() or 0) >= 16:
            highest = pc.max(self.rules.parse(cells, pa.uint64(), self.name)).as_py()
            self.kinds.highest = max(self.kinds.highest, highest or 0)

    def _found_type(self) -> tuple[pa.DataType, str]:
        found, surprise = self.kinds.settle()
        if pa.types.is_temporal(found) or self.keys not in self.literals or not self.cells:
            return found, surprise
        if not (literals := self.literals[self.keys]):  # JSON's strings are text, even "1.5".
            return pa.string(), ""
        if literals < self.kinds.counts.total():
            return pa.string(), surprise or "some of its values are in quotes and some are not"
        return found, surprise

    def _child(self, key: str) -> "Survey":
        if key not in self.children:
            self.children[key] = Survey(self.options, self.literals, (*self.keys, key))
        return self.children[key]

    def _take_shape(self, shape: int) -> None:
        if self.shape not in (None, shape):
            raise ShapeChangeError
        self.shape = shape


def dotted(keys: tuple[str, ...]) -> str:
    """The name that `dtypes` knows a column by."""
    return ".".join(filter(None, keys))


def _type_to_parse(found: pa.DataType, wanted: pa.DataType) -> pa.DataType:
    """Parse straight to the wanted type where Arrow can. The data set casts the others later."""
    is_number = pa.types.is_integer(wanted) or wanted in (pa.float32(), pa.float64())
    if found in (pa.null(), pa.string()):
        if pa.types.is_floating(wanted) and not is_number:
            return pa.float64()
        is_time = wanted == pa.date32() or pa.types.is_timestamp(wanted)
        return wanted if is_number or is_time or wanted == pa.bool_() else pa.string()
    return wanted if is_number and _is_number(found) else found


def _is_number(type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type) or pa.types.is_floating(type))
