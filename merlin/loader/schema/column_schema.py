"""The description of one column."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader.schema.tags import Tag, TagsLike, tag_set

Shape = tuple[int | None, ...]


class Domain(NamedTuple):
    """An inclusive range; None where an end is unknown."""

    min: int | None = None
    max: int | None = None
    name: str | None = None


@dataclass(frozen=True, init=False, repr=False)
class ColumnSchema:
    """A column's name, tags, value type and shape.

    `dtype` is a NumPy dtype (`object` for strings), or None when it is left to the data.
    `shape` has the rows first and None where a size varies: `(None,)` is one value per row,
    `(None, 8)` eight, and `(None, None)` a ragged list.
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
        shape: Iterable[int | None] = (None,),
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A column's name must be a string, got {name!r}.")
        vars(self).update(
            name=name,
            tags=tag_set(tags),
            properties=dict(properties or {}),
            dtype=None if dtype is None else value_dtype(dtype),
            shape=_checked_shape(name, tuple(shape)),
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
        domain = self.properties.get("domain")
        if not domain or (self.dtype is not None and self.dtype.kind == "f"):
            return None
        return Domain(domain.get("min"), domain.get("max"), domain.get("name"))

    @property
    def value_count(self) -> Domain | None:
        """The range of the lists' lengths, from the shape or `properties["value_count"]`."""
        if self.is_list and self.shape[1] is not None:
            return Domain(self.shape[1], self.shape[1])
        count = self.properties.get("value_count")
        return Domain(count.get("min"), count.get("max")) if count else None

    def with_name(self, name: str) -> Self:
        return replace(self, name=name)

    def with_tags(self, tags: TagsLike) -> Self:
        """A copy that has `tags` as well as its own."""
        return replace(self, tags=self.tags | tag_set(tags))

    def with_properties(self, properties: Mapping[str, Any]) -> Self:
        """A copy that has `properties` as well as its own."""
        return replace(self, properties={**self.properties, **properties})

    def with_dtype(self, dtype: DTypeLike) -> Self:
        return replace(self, dtype=value_dtype(dtype))

    def with_shape(self, shape: Iterable[int | None]) -> Self:
        return replace(self, shape=tuple(shape))

    def __hash__(self) -> int:
        return hash((self.name, self.tags, self.dtype, self.shape))

    def __repr__(self) -> str:
        text = f"ColumnSchema({self.name!r}, dtype={self.dtype}, shape={self.shape}"
        if self.tags:
            text += f", tags={sorted(self.tags, key=str)}"
        if self.properties:
            text += f", properties={self.properties}"
        return text + ")"


def value_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """`dtype` as columns report it: every kind of string is `object`."""
    resolved = np.dtype(object if isinstance(dtype, str) and dtype == "string" else dtype)
    return np.dtype(object) if resolved.kind in "UST" else resolved


def _checked_shape(name: str, shape: Shape) -> Shape:
    sizes = [size for size in shape if size is not None]
    if not shape or not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise ValueError(
            f"Column {name!r}: a shape has the rows first, then a size or None for each axis, "
            f"such as (None, 8); got {shape}."
        )
    return (None, *(None if size is None else int(size) for size in shape[1:]))
