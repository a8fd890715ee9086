"""The twins of the operators' arithmetic, for columns on the active `device`.

A twin returns None for values that it cannot take. The operator then works on a copy on the host,
which gives the result, or the error with its usual words.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.arrays.device import Device
from merlin.loader.columns import Column, ScalarColumn
from merlin.loader.columns.convert import EXACT_IN_FLOAT64, DType, integer_range
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.columns.on_device import same_lists, to_device, valid_values
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.index import IdIndex
from merlin.loader.tables.on_device import find_rows


def clip(device: Device, values: ScalarColumn, low: Any, high: Any) -> ScalarColumn | None:
    if values.dtype == bool:
        return None
    least, most = device.scalar(low, values.dtype), device.scalar(high, values.dtype)
    xp = device.xp
    return _where_valid(device, values, xp.minimum(xp.maximum(values._data, least), most))


def log(device: Device, values: ScalarColumn, dtype: DType) -> ScalarColumn | None:
    xp, floats = device.xp, device.cast(values._data, dtype)
    valid = valid_values(device, values)
    if bool(xp.any((floats <= -1.0) & valid)):
        return None
    logs = xp.log1p(xp.where(valid, floats, device.scalar(0, dtype)))
    return ScalarColumn._of(xp.where(valid, logs, floats), values._valid)


def normalize(
    device: Device, values: ScalarColumn, moments: Sequence[HostArray], dtype: DType
) -> ScalarColumn | None:
    xp, exact = device.xp, dtype if values.dtype.kind == "f" else np.dtype(np.float64)
    data, valid = device.cast(values._data, exact), valid_values(device, values)
    with np.errstate(all="ignore"):
        mean, std = (device.put(moment.astype(exact)) for moment in moments)
        scores = device.cast((data - mean) / std, dtype)
    if bool(xp.any(xp.isfinite(data) & ~xp.isfinite(scores) & valid)):
        return None
    return ScalarColumn._of(xp.where(valid, scores, device.cast(data, dtype)), values._valid)


def fill_missing(device: Device, values: ScalarColumn, value: Any) -> ScalarColumn:
    xp, present = device.xp, valid_values(device, values)
    if values.dtype.kind == "f":
        present = present & ~xp.isnan(values._data)
    return ScalarColumn._of(xp.where(present, values._data, device.scalar(value, values.dtype)))


def cast(device: Device, values: ScalarColumn, dtype: DType) -> ScalarColumn | None:
    if dtype.kind == "O":
        return None
    xp = device.xp
    with np.errstate(all="ignore"):
        result = device.cast(values._data, dtype)
    if not np.can_cast(values.dtype, dtype):
        fitting = _fitting(device, values, result, dtype)
        if bool(xp.any(~fitting & valid_values(device, values))):
            return None
        result = xp.where(fitting, result, device.scalar(0, dtype))
    return ScalarColumn._of(result, values._valid)


def bucketize(device: Device, values: ScalarColumn, boundaries: HostArray) -> ScalarColumn | None:
    if values.dtype == bool:
        return None
    xp, data = device.xp, values._data
    if values.dtype.kind == "f":
        values = ScalarColumn._of(data, valid_values(device, values) & ~xp.isnan(data))
    flat = xp.searchsorted(device.put(boundaries), xp.reshape(data, (data.size,)), side="right")
    return _as_codes(device, values, xp.reshape(flat, data.shape))


def hash_bucket(device: Device, values: ScalarColumn, num_buckets: int) -> ScalarColumn:
    """The bits of `kernels.hashing.hash_integers`."""

    def word(number: int) -> Array:
        return device.scalar(number, np.uint64)

    bits = device.cast(values._data, np.uint64) + word(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> word(30))) * word(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> word(27))) * word(0x94D049BB133111EB)
    return _as_codes(device, values, (bits ^ (bits >> word(31))) % word(num_buckets))


def categorify(
    device: Device, values: ScalarColumn, vocabulary: IdIndex, start: int, unknown: int
) -> ScalarColumn:
    rows = find_rows(device, vocabulary, values)
    codes = device.xp.where(rows < 0, device.scalar(unknown, np.int64), rows + start)
    return _as_codes(device, values, codes, 0 if start else unknown)


def stack(device: Device, columns: Sequence[Column]) -> Column | None:
    xp, columns = device.xp, [to_device(column, device) for column in columns]
    parts, dtype = [leaf(each) for each in columns], np.result_type(*{c.dtype for c in columns})
    if not all(same_lists(device, columns[0], other) for other in columns[1:]):
        return None
    for part in parts if dtype.kind == "f" else ():
        wide = part.dtype.kind in "iu" and part.dtype.itemsize == 8
        if wide and not bool(xp.all(_between(device, part, -EXACT_IN_FLOAT64, EXACT_IN_FLOAT64))):
            return None
    data, valid = xp.stack([device.cast(part._data, dtype) for part in parts], axis=-1), None
    if any(part._valid is not None for part in parts):
        valid = xp.stack([valid_values(device, part) for part in parts], axis=-1)
    return nest(ScalarColumn._of(data, valid), all_offsets(columns[0]))


def _where_valid(device: Device, values: ScalarColumn, new: Array) -> ScalarColumn:
    """Values that are not valid keep what they hold."""
    if values._valid is not None:
        new = device.xp.where(valid_values(device, values), new, values._data)
    return ScalarColumn._of(new, values._valid)


def _as_codes(device: Device, values: ScalarColumn, codes: Array, absent: int = 0) -> ScalarColumn:
    codes = device.cast(codes, np.int64)
    if values._valid is not None:
        valid = valid_values(device, values)
        codes = device.xp.where(valid, codes, device.scalar(absent, np.int64))
    return ScalarColumn._of(codes, values._valid)


def _fitting(device: Device, values: ScalarColumn, result: Array, dtype: DType) -> Array:
    xp, data = device.xp, values._data
    if dtype.kind == "b":
        return ~xp.isnan(data)
    if dtype.kind == "f":
        return xp.isinf(result) == xp.isinf(data)
    low, high = integer_range(dtype)
    if values.dtype.kind in "iu":
        return _between(device, values, low, high)
    whole = xp.trunc(device.cast(data, np.float64))
    return (whole >= float(low)) & (whole < float(high + 1))


def _between(device: Device, integers: ScalarColumn, low: int, high: int) -> Array:
    """Compared in the integers' own type, which is exact."""
    data, dtype = integers._data, integers.dtype
    least, most = integer_range(dtype)
    above = data >= device.scalar(max(low, least), dtype)
    return above & (data <= device.scalar(min(high, most), dtype))
