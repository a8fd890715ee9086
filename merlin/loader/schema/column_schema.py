"""The description of one column."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from merlin.loader.schema.facts import Facts
from merlin.loader.schema.shapes import Shape as Shape
from merlin.loader.schema.shapes import ShapeLike, checked_shape, implied_shape
from merlin.loader.schema.tags import Tag, TagsLike, tag_set, with_overrides

TIME_UNIT = "time_unit"
"""The property of a column of times that says what its integers count: D, s, ms, us or ns."""
TIME_ZONE = "time_zone"
"""That which names the zone of timestamps that have one. Their integers still count from UTC."""
TIME_KIND = "time_kind"
"""That which says "duration" or "time of day" of times that are no moments."""

_NO_FACTS = Facts()
_FRAME_NAMES = {"boolean": "bool", "Boolean": "bool", "string": "object", "String": "object"} | {
    f"{kind}{bits}": f"{kind.lower()}{bits}"
    for kind in ("Int", "UInt", "Float")
    for bits in (8, 16, 32, 64)
}


class Domain(NamedTuple):
    """An inclusive range; None where an end is unknown."""

    min: Any = None
    max: Any = None
    name: str | None = None


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ColumnSchema:
    """A column's name, tags, value type and shape.

    Schemas share it, so do not write into `properties`: the `with_` methods return changed copies.

    Args:
        name: The column's name.
        tags: One tag or several, each a member of `Tags` or a string of your own.
        properties: Anything else. `"domain"` and `"value_count"` map `"min"` and `"max"` to the
            range of the values and of the lists' lengths. Times have `"time_unit"`, and may have
            `"time_zone"`, or a `"time_kind"` of "duration" or "time of day".
        dtype: The type of the innermost values, as NumPy, pandas or Arrow names it. It is kept as
            a NumPy dtype, `object` for strings. None leaves it to the data.
        shape: The rows first, and None where a size varies: `(None,)` is one value per row,
            `(None, 8)` eight, and `(None, None)` a ragged list.
        dims: Merlin's name for `shape`.
        is_list: Merlin's way to say that each row is a list.
        is_ragged: Merlin's way to say that the lists vary in length.

    Examples:
        >>> from merlin.loader import ColumnSchema
        >>> history = ColumnSchema("history", dtype="int32", shape=(None, None))
        >>> history.is_ragged
        True
        >>> history.with_shape((None, 8))
        ColumnSchema('history', dtype=int32, shape=(None, 8))
    """

    name: str
    tags: frozenset[Tag]
    properties: Mapping[str, Any]
    dtype: np.dtype[Any] | None
    shape: Shape
    _facts = None

    def __init__(
        self,
        name: str,
        tags: TagsLike | None = None,
        properties: Mapping[str, Any] | None = None,
        dtype: DTypeLike | None = None,
        shape: ShapeLike | None = None,
        *,
        dims: ShapeLike | None = None,
        is_list: bool | None = None,
        is_ragged: bool | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A column's name must be a string, got {name!r}.")
        if shape is not None and dims is not None:
            raise TypeError(f"Column {name!r}: dims= is another name for shape=; give one.")
        properties = dict(properties or {})
        given = dims if shape is None else shape
        if given is None:
            given = implied_shape(name, properties.get("value_count"), is_list, is_ragged)
        sizes, count = checked_shape(name, given)
        vars(self).update(
            name=name,
            tags=tag_set(tags),
            properties=properties | ({"value_count": count} if count else {}),
            dtype=None if dtype is None else value_dtype(dtype),
            shape=_with_flags(name, sizes, is_list, is_ragged),
        )

    @property
    def is_list(self) -> bool:
        """Whether the shape has an axis after the rows."""
        return len(self.shape) > 1

    @property
    def is_ragged(self) -> bool:
        """Whether an axis after the rows varies in size."""
        return None in self.shape[1:]

    @property
    def int_domain(self) -> Domain | None:
        """The range of the ids, from `properties["domain"]`."""
        return self._domain(floats=False)

    @property
    def float_domain(self) -> Domain | None:
        """The range of a column of floats, from `properties["domain"]`."""
        return self._domain(floats=True)

    @property
    def value_count(self) -> Domain | None:
        """The range of the lists' lengths, from the shape or `properties["value_count"]`."""
        if self.is_list and self.shape[1] is not None:
            return Domain(self.shape[1], self.shape[1])
        count = self.is_list and self.properties.get("value_count")
        return Domain(count.get("min"), count.get("max")) if count else None

    @property
    def facts(self) -> Facts:
        """What the loader has recorded of the column among its properties."""
        if not self.properties:
            return _NO_FACTS
        if self._facts is None:  # Operators ask for each batch.
            vars(self)["_facts"] = Facts.of(self.properties)
        return cast(Facts, self._facts)

    def with_facts(self, **changes: Any) -> Self:
        """A copy with other `facts`.

        Args:
            **changes: The new value of each fact, by name.
        """
        return self._with(properties=replace(self.facts, **changes).stated_in(self.properties))

    def with_name(self, name: str) -> Self:
        """A copy with another name.

        Args:
            name: The new name.
        """
        return replace(self, name=name)

    def with_tags(self, tags: TagsLike) -> Self:
        """A copy that has `tags` as well as those of its own that do not contradict them.

        Args:
            tags: One tag or several.
        """
        return self._with(tags=with_overrides(self.tags, tags))

    def with_properties(self, properties: Mapping[str, Any]) -> Self:
        """A copy that has `properties` as well as its own.

        Args:
            properties: They replace any of the same name.
        """
        if not (count := properties.get("value_count")):
            return self._with(properties={**self.properties, **properties})
        shape, implied = self.shape, implied_shape(self.name, count, None, None)
        if implied[1] is not None or not self.is_list:
            shape = implied + shape[2:]
        return replace(self, properties={**self.properties, **properties}, shape=shape)

    def with_dtype(
        self, dtype: DTypeLike | None, is_list: bool | None = None, is_ragged: bool | None = None
    ) -> Self:
        """A copy of another type.

        Args:
            dtype: The new type, or None to leave it to the data.
            is_list: Merlin's way to change the shape too: whether each row is a list.
            is_ragged: Likewise, whether the lists vary in length.
        """
        column = self._with(dtype=None if dtype is None else value_dtype(dtype))
        if is_list in (None, self.is_list) and is_ragged in (None, self.is_ragged):
            return column
        flagged = ColumnSchema(self.name, is_list=is_list, is_ragged=is_ragged)
        return column.with_shape(flagged.shape)

    def with_shape(self, shape: ShapeLike) -> Self:
        """A copy of another shape. `value_count` goes if it no longer describes the lists.

        Args:
            shape: The rows first, then a size or None for each axis.
        """
        sizes, count = checked_shape(self.name, shape)
        properties = dict(self.properties)
        if sizes[1:2] != self.shape[1:2]:
            properties.pop("value_count", None)
        if count:
            properties["value_count"] = count
        return self._with(properties=properties, shape=sizes)

    def _with(self, **checked: Any) -> Self:
        """Binding a graph makes many copies, and would spend its time on checking them again."""
        column = object.__new__(type(self))
        vars(column).update(self.__getstate__(), properties=dict(self.properties))
        vars(column).update(checked)
        return column

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_facts"}

    def _domain(self, floats: bool) -> Domain | None:
        if not (stated := self.properties.get("domain")):
            return None
        domain = Domain(stated.get("min"), stated.get("max"), stated.get("name"))
        if self.dtype is None:
            holds_floats = any(isinstance(end, float | np.floating) for end in domain)
        else:
            holds_floats = self.dtype.kind == "f"
        return domain if holds_floats == floats else None

    def _identity(self) -> tuple[Any, ...]:
        dtype = None if self.dtype is None else self.dtype.str  # To NumPy, None is float64.
        return self.name, self.tags, dtype, self.shape

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ColumnSchema):
            return NotImplemented
        return self._identity() == other._identity() and self.properties == other.properties

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        text = f"ColumnSchema({self.name!r}, dtype={self.dtype}, shape={self.shape}"
        if self.tags:
            text += f", tags={sorted(self.tags, key=str)}"
        if self.properties:
            text += f", properties={self.properties}"
        return text + ")"


def value_dtype(dtype: Any) -> np.dtype[Any]:
    """A type as NumPy, pandas, Polars, Arrow or merlin-core names it, as columns report it.

    Every kind of string is `object`. This is the one parser of arguments that name a type.
    """
    if isinstance(dtype, pa.DataType):
        dtype = _from_arrow(dtype)
    dtype = getattr(dtype, "to_numpy", dtype)  # merlin-core's DType.
    library = type(dtype).__module__.partition(".")[0]
    if library == "polars" and str(dtype) not in _FRAME_NAMES:
        raise TypeError(f"NumPy has no type for {dtype}. Name one such as 'float32'.")
    if isinstance(dtype, str) or library in ("pandas", "polars"):
        dtype = _FRAME_NAMES.get(str(dtype), str(dtype))
    if dtype is None:
        raise TypeError("None names no type.")  # NumPy would take it for float64.
    resolved: np.dtype[Any] = np.dtype(dtype)
    if resolved.kind == "O" and isinstance(dtype, type) and dtype not in (object, np.object_):
        # NumPy takes any class for `object`, which here would mean strings.
        raise TypeError(f"NumPy has no type for {dtype.__name__}. Name one such as 'float32'.")
    return np.dtype(object) if resolved.kind in "UST" else resolved


def _from_arrow(kind: pa.DataType) -> Any:
    """pandas holds what NumPy lacks as `object`, which here would mean strings."""
    lacking = pa.types.is_nested, pa.types.is_decimal, pa.types.is_dictionary, pa.types.is_time
    if any(is_one(kind) for is_one in lacking):
        raise TypeError(f"NumPy has no type for {kind}. Name the type of the innermost values.")
    return "datetime64[D]" if kind == pa.date32() else kind.to_pandas_dtype()


def _with_flags(name: str, shape: Shape, is_list: bool | None, is_ragged: bool | None) -> Shape:
    # A list that is not ragged but has no stated length is left to the data.
    open_length = is_ragged is False and shape == (None, None)
    if is_list not in (None, len(shape) > 1) or (
        is_ragged not in (None, None in shape[1:]) and not open_length
    ):
        raise ValueError(
            f"Column {name!r}: is_list={is_list} and is_ragged={is_ragged} contradict the shape "
            f"{shape}. Give only shape=."
        )
    return shape
