"""The ways to state a column's shape, reduced to one."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Shape = tuple[int | None, ...]
ShapeLike = Iterable[int | tuple[int, int | None] | None]
"""Each axis is a size, None, or the least and greatest size."""


def checked_shape(name: str, given: ShapeLike) -> tuple[Shape, dict[str, Any] | None]:
    """The shape, and the range of the lists' lengths if `given` states one."""
    try:
        axes = [_bounds(axis) for axis in getattr(given, "dims", given)]  # merlin-core's Shape.
    except (TypeError, ValueError):
        axes = []
    if not axes:
        raise ValueError(
            f"Column {name!r}: a shape has the rows first, then a size or None for each axis, "
            f"such as (None, 8); got {given!r}."
        )
    shape = (None, *(least if least == most else None for least, most in axes[1:]))
    if shape[1:2] == (None,) and axes[1] != (0, None):
        return shape, {"min": axes[1][0], "max": axes[1][1]}
    return shape, None


def implied_shape(
    name: str, count: Mapping[str, Any] | None, is_list: bool | None, is_ragged: bool | None
) -> Shape:
    """The shape that Merlin's `value_count` property and flags describe."""
    if not count:
        return (None, None) if is_list or is_ragged else (None,)
    least, most = count.get("min"), count.get("max")
    if is_ragged is False and None in (least, most):
        least = most = least or most
    return checked_shape(name, (None, (least or 0, most or None)))[0]


def held_shape(shape: Shape) -> Shape:
    """`shape` as columns hold it: only the axes after the last ragged one can be dense."""
    last = max(axis for axis, size in enumerate(shape) if size is None)
    return (None,) * last + shape[last:]


def _bounds(axis: Any) -> tuple[int, int | None]:
    if axis is None:
        return 0, None
    if hasattr(axis, "is_bounded"):  # merlin-core's Dimension.
        axis = (axis.min, axis.max)
    least, most = axis if isinstance(axis, tuple | list) else (axis, axis)
    sizes = [least] if most is None else [least, most]
    if not all(isinstance(size, int | np.integer) and size >= max(least, 0) for size in sizes):
        raise ValueError(axis)
    return int(least), None if most is None else int(most)
