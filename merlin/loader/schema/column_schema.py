"""The description of one column."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader.schema.shapes import Shape as Shape
from merlin.loader.schema.shapes import ShapeLike, checked_shape, implied_shape
from merlin.loader.schema.tags import Tag, TagsLike, tag_set, with_overrides


class Domain(NamedTuple):
    """An inclusive range; None where an end is unknown."""

    min: Any = None
    max: Any = None
    name: str | None = None


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ColumnSchema:
    """A column's name, tags, value type and shape.

    `dtype` is a NumPy dtype (`object` for strings), or None when it is left to the data.
    `shape` has the rows first and None where a size varies: `(None,)` is one value per row,
    `(None, 8)` eight, and `(None, None)` a ragged list. `dims`, `is_list`, `is_ragged` and
    `properties["value_count"]` are Merlin's ways to state it.
    """

    name: str
    tags: frozenset[Tag]
    properties: Mapping[str, Any]
    dtype: np.dtype[Any] | None
    shape: Shape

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
        return len(self.shape) > 1

    @property
    def is_ragged(self) -> bool:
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

    def with_name(self, name: str) -> Self:
        return replace(self, name=name)

    def with_tags(self, tags: TagsLike) -> Self:
        """A copy that has `tags` as well as those of its own that do not contradict them."""
        return replace(self, tags=with_overrides(self.tags, tags))

    def with_properties(self, properties: Mapping[str, Any]) -> Self:
        """A copy that has `properties` as well as its own."""
        shape = self.shape
        if count := properties.get("value_count"):
            implied = implied_shape(self.name, count, None, None)
            if implied[1] is not None or not self.is_list:
                shape = implied + shape[2:]
        return replace(self, properties={**self.properties, **properties}, shape=shape)

    def with_dtype(
        self, dtype: DTypeLike | None, is_list: bool | None = None, is_ragged: bool | None = None
    ) -> Self:
        column = replace(self, dtype=None if dtype is None else value_dtype(dtype))
        if is_list in (None, self.is_list) and is_ragged in (None, self.is_ragged):
            return column
        flagged = ColumnSchema(self.name, is_list=is_list, is_ragged=is_ragged)
        return column.with_shape(flagged.shape)

    def with_shape(self, shape: ShapeLike) -> Self:
        """A copy of another shape. `value_count` goes if it no longer describes the lists."""
        sizes, count = checked_shape(self.name, shape)
        properties = dict(self.properties)
        if sizes[1:2] != self.shape[1:2]:
            properties.pop("value_count", None)
        if count:
            properties["value_count"] = count
        return replace(self, properties=properties, shape=sizes)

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
        return self.name, self.tags, str(self.dtype), self.shape  # To NumPy, None is float64.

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


def value_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """`dtype` as columns report it: every kind of string is `object`."""
    dtype = getattr(dtype, "to_numpy", dtype)  # merlin-core's DType.
    resolved = np.dtype(object if isinstance(dtype, str) and dtype == "string" else dtype)
    return np.dtype(object) if resolved.kind in "UST" else resolved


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
