"""The graph's inputs, read as `request/` reads a request."""

import contextlib

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import time_unit
from merlin.loader.columns.convert import holds
from merlin.loader.columns.flat import flat_names
from merlin.loader.export import array_api as xp
from merlin.loader.export.checks import after, check
from merlin.loader.export.columns import Column, sliced
from merlin.loader.export.shaping import (
    concat,
    expand,
    fixed,
    integers,
    length,
    reshape,
    sizes_of,
    take,
)
from merlin.loader.export.tensor import (
    BOOL,
    INT64,
    TEXT,
    Tensor,
    UnexportableError,
    astype,
    constant,
    taken_in,
)
from merlin.loader.export.translation import Translation
from merlin.loader.request import Input
from merlin.loader.request.inputs import OTHER_UNIT
from merlin.loader.schema.shapes import held_shape


def declared(each: Input) -> list[Tensor]:
    """The values, the offsets, and but for floats the optional mask of those that are valid."""
    shape, dtype = held_shape(each.spec.shape), each.spec.dtype
    depth = shape.count(None) - 1
    first, *others = flat_names(each.name, depth)
    tensors = [Tensor("Input", (), dtype, shape[depth:], name=first)]
    tensors += [Tensor("Input", (), INT64, (None,), name=name) for name in others]
    if dtype.kind != "f":
        default = np.ones((1, *fixed(shape[depth + 1 :])), BOOL)
        name = f"{each.name}__valid"
        tensors.append(Tensor("Input", (), BOOL, shape[depth:], name=name, default=default))
    return tensors


def read(each: Input, graph: Translation) -> Column:
    spec, name, (given, *levels) = each.spec, each.name, declared(each)
    if pa.types.is_binary(spec.kind) or pa.types.is_large_binary(spec.kind):
        raise UnexportableError(
            f"It holds bytes, and ONNX only text. Fit with Dataset(dtypes={{{name!r}: str}})."
        )
    values = taken_in(given)
    valid = ~xp.isnan(values) if spec.dtype.kind == "f" else levels.pop()
    graph.rows.counts[name] = length(levels[0]) - 1 if levels else length(given)
    if valid.op == "Input" and (levels or given.ndim > 1):  # A longer one would lengthen them.
        valid = reshape(expand(valid, *sizes_of(given)), *sizes_of(given))
    elif valid.op == "Input":
        graph.rows.masks.append(valid)
    for null in _spelled_nulls(each):
        valid = valid & (values != null)
    column = Column(values, valid, _checked(levels, given, name), frozenset([name]))
    if spec.fill is not None and not holds(spec.dtype, spec.fill):
        message = f"Column {{}} has nulls, and cannot hold the fill_null {spec.fill!r}."
        graph.refuse(~valid, column.holding(values, None), name, message)
    elif spec.fill is not None:
        column = column.holding(values, column.valid, spec.fill)
    elif spec.dtype.kind != "f":
        column = column.holding(values, column.valid, 0)
    elif spec.cells:
        column = column.holding(values, column.valid, np.nan)
    if each.times:
        size, (least, greatest) = xp.abs(astype(values, np.float64)), each.times
        is_odd = (size * OTHER_UNIT < least) | (size > float(greatest * OTHER_UNIT))
        unit = time_unit(spec.stored.arrow_type)
        message = f"Column {{}} counts {unit!r} since 1970, but has a time in another unit."
        graph.refuse(is_odd & (size != 0), column, name, message)
    return sliced(column, -spec.length, 2**62) if spec.length and levels else column


def _checked(levels: list[Tensor], values: Tensor, name: str) -> tuple[Tensor, ...]:
    """No other node sees offsets that are wrong."""
    message = f"The offsets of column {name!r} must rise from 0 to the number of its values."
    counts = [*(length(offsets) - 1 for offsets in levels[1:]), length(values)]
    checked = []
    for offsets, count in zip(levels, counts, strict=False):
        ends, proper = take(offsets, integers(0, -1)), [integers(0), count]
        # None is less than the one before it, and the ends are neither less nor more than proper.
        later, earlier = [offsets, count, ends, *proper], [integers(0), offsets, *proper, ends]
        checked.append(after(offsets, [check(concat(later) < concat(earlier), message)]))
    return tuple(checked)


def _spelled_nulls(each: Input) -> list[Tensor]:
    """The values that stand for nulls in a text file, such as "" or -1."""
    if not (cells := each.spec.cells):
        return []
    texts = [text.strip() for text in cells.null_values]
    if each.spec.dtype == TEXT:
        is_cell = not (each.row_axes or cells.is_json)
        return [constant(text, TEXT) for text in texts + [""] * is_cell]
    nulls = []
    for text in texts if pa.types.is_integer(each.spec.kind) or each.spec.dtype.kind == "f" else ():
        with contextlib.suppress(pa.ArrowInvalid):
            number = pa.array([text]).cast(each.spec.kind)
            if cells.blanked(number.cast(pa.string())).null_count:
                nulls.append(constant(number[0].as_py(), each.spec.dtype))
    return nulls
