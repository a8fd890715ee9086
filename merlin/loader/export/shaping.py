"""Tensors moved, cut, joined and summed. Only a first axis can have a size that varies."""

from collections.abc import Sequence

import numpy as np

from merlin.loader.export.tensor import BOOL, INT64, Sizes, Tensor, astype, constant, taken_in
from merlin.loader.kernels.memory import HostArray

Size = int | Tensor
"""A tensor has the shape (1,)."""

END = 2**63 - 1


def integers(*sizes: Size) -> Tensor:
    if not any(isinstance(size, Tensor) for size in sizes):
        return constant(sizes, INT64)
    return concat([size if isinstance(size, Tensor) else integers(size) for size in sizes])


def length(x: Tensor) -> Tensor:
    return Tensor("Shape", [x], INT64, (1,), end=1)


def shape_of(x: Tensor) -> Tensor:
    return Tensor("Shape", [x], INT64, (x.ndim,))


def sizes_of(x: Tensor) -> tuple[Size, ...]:
    return length(x), *fixed(x.shape[1:])


def fixed(shape: Sequence[int | None]) -> list[int]:
    sizes = [size for size in shape if size is not None]
    assert len(sizes) == len(shape)
    return sizes


def reshape(x: Tensor, *sizes: Size) -> Tensor:
    return Tensor("Reshape", [x, integers(*sizes)], x.dtype, _shape(sizes), allowzero=1)


def expand(x: Tensor, *sizes: Size) -> Tensor:
    if x.op == "Where" and any(each.value is not None for each in x.inputs[1:]):
        # It broadcasts anyway, and many columns can share one expanded constant.
        inputs = [each if each.value is None else expand(each, *sizes) for each in x.inputs]
        return Tensor("Where", inputs, x.dtype, _shape(sizes))
    return Tensor("Expand", [x, integers(*sizes)], x.dtype, _shape(sizes))


def broadcast_to(x: Tensor, shape: Sizes, /) -> Tensor:
    return Tensor("Expand", [x, shape_of(shape.of)], x.dtype, shape)


def with_axes(x: Tensor, ndim: int) -> Tensor:
    """With last axes of size 1, up to `ndim`."""
    if x.ndim == ndim:
        return x
    axes = range(x.ndim, ndim)
    return Tensor("Unsqueeze", [x, integers(*axes)], x.dtype, x.shape + (1,) * len(axes))


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    sizes, shape = [each.shape[axis] for each in parts], list(parts[0].shape)
    shape[axis] = None if None in sizes else sum(fixed(sizes))
    return Tensor("Concat", parts, parts[0].dtype, tuple(shape), axis=axis)


def between(x: Tensor, start: Size, stop: Size = END) -> Tensor:
    return Tensor("Slice", [x, integers(start), integers(stop)], x.dtype, (None, *x.shape[1:]))


def tile(x: Tensor, times: Tensor) -> Tensor:
    return Tensor("Tile", [x, integers(times, *[1] * (x.ndim - 1))], x.dtype, (None, *x.shape[1:]))


def split(x: Tensor, count: int, size: Tensor) -> list[Tensor]:
    """`count` parts, each of that `size`."""
    node = Tensor("Split", [x, expand(size, count)], x.dtype, x.shape, outputs=count)
    return [Tensor("Output", [node], x.dtype, (None, *x.shape[1:]), at=at) for at in range(count)]


def take(x: Tensor, rows: Tensor) -> Tensor:
    """A negative row counts from the end."""
    if x.ndim > 1 or rows.shape.count(None) != 1 or 0 in rows.shape:
        return Tensor("Gather", [x, rows], x.dtype, rows.shape + x.shape[1:])
    if rows.ndim > 1:
        return reshape(take(x, reshape(rows, -1)), *(size or -1 for size in rows.shape))
    return Tensor("GatherElements", [x, rows], x.dtype, rows.shape)  # It is five times as quick.


def take_from(table: HostArray, rows: Tensor) -> Tensor:
    """The table is stored in its own type, however narrow."""
    return taken_in(take(Tensor("Constant", (), table.dtype, table.shape, value=table), rows))


def arange(size: Size) -> Tensor:
    if isinstance(size, int):
        return constant(np.arange(size))
    return Tensor("Range", [constant(0), reshape(size), constant(1)], INT64, (None,))


def cumulative_sum(x: Tensor) -> Tensor:
    return Tensor("CumSum", [x, constant(0)], x.dtype, x.shape)


def reduced(op: str, x: Tensor, axis: int) -> Tensor:
    """By "Sum", "Min" or "Max". A vector gives a size, and booleans count as integers."""
    x = astype(x, INT64) if x.dtype == BOOL else x
    shape = x.shape[:axis] + x.shape[axis + 1 :] or (1,)
    return Tensor(f"Reduce{op}", [x, integers(axis)], x.dtype, shape, keepdims=int(x.ndim == 1))


def any_beyond(mask: Tensor, ndim: int) -> Tensor:
    """Whether anything is true along the axes after the first `ndim`."""
    while mask.ndim > ndim:
        mask = reduced("Sum", mask, mask.ndim - 1) > 0
    return mask


def add_up(parts: Tensor, rows: Tensor, count: Size) -> Tensor:
    """`count` rows, each the sum of the `parts` that `rows` send there."""
    zeros = expand(constant(0, parts.dtype), count, *fixed(parts.shape[1:]))
    # ScatterND needs fewer indices, but ONNX Runtime's threads race for a row that repeats.
    places = expand(with_axes(rows, parts.ndim), *sizes_of(parts))
    inputs = [zeros, places, parts]
    return Tensor("ScatterElements", inputs, parts.dtype, zeros.shape, reduction="add")


def _shape(sizes: Sequence[Size]) -> tuple[int | None, ...]:
    return tuple(None if isinstance(size, Tensor) or size == -1 else size for size in sizes)
