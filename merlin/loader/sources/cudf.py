"""cuDF frames, and Parquet that cuDF decodes. Every call into cuDF is in this file.

Only numbers and lists of numbers are taken on the GPU. The reader asks the host for the rest.
"""

import glob
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrays.device import CupyDevice, Device
from merlin.loader.columns import Column, ScalarColumn
from merlin.loader.columns.backends.device import DeviceBackend
from merlin.loader.columns.leaves import nest
from merlin.loader.sources.memory import HostSlices, MemorySource
from merlin.loader.sources.parquet.footers import Footers
from merlin.loader.sources.parquet.source import ParquetSource
from merlin.loader.storage.file import File

try:
    import cudf
    import cupy
    import pylibcudf
except ModuleNotFoundError as error:
    error.add_note("Install cuDF with: pip install cudf-cu13 (or -cu12). Or omit engine='cudf'.")
    raise


def current_gpu() -> Device:
    if not cupy.cuda.is_available():
        raise ValueError(
            "cuDF needs a GPU, but none is visible. Check the driver and CUDA_VISIBLE_DEVICES, "
            "or leave out engine='cudf'."
        )
    return CupyDevice(cupy.cuda.Device().id)


class CudfParquetSource(ParquetSource):
    device: Device

    def __init__(self, file: File, footers: Footers, device: Device) -> None:
        super().__init__(file, footers)
        self.device = device

    def read_on_device(self, group: int, names: Sequence[str]) -> dict[str, Column]:
        # cuDF takes a dot in a name for a struct's member, and expands patterns in a path.
        names = [name for name in names if "." not in name and len(self.fields[name].shape) <= 2]
        if not names or not self.file.is_local or glob.has_magic(self.file.path):
            return {}
        with self.diagnosed(group, names):
            frame = cudf.read_parquet(
                self.file.path,
                columns=names,
                row_groups=[[group]],
                use_pandas_metadata=False,
                dataset_kwargs={"format": "parquet", "partitioning": None},
            )
        self.file.check_unchanged()
        return _columns(self.device, frame, names) if len(frame) == self.group_rows[group] else {}


class CudfFrameSource(MemorySource):
    """Has the groups and the identity that the same frame would have on the host."""

    device: Device

    def __init__(self, frame: Any) -> None:
        self.device, columns = current_gpu(), list(frame.columns)
        if levels := [name for name in frame.index.names if name not in (None, *columns)]:
            frame = frame.reset_index(level=levels)[[*columns, *levels]]
        self._frame = frame
        super().__init__(HostSlices(len(frame), partial(_host_rows, self.device, frame)))

    def read_on_device(self, group: int, names: Sequence[str]) -> dict[str, Column]:
        start = group * self.rows_per_group
        with self.device.active():
            rows = self._frame.iloc[start : start + self.group_rows[group]]
            return _columns(self.device, rows, names)


def _host_rows(device: Device, frame: Any, rows: slice) -> pa.Table:
    with device.active():
        part = frame.iloc[rows]
        return pa.table({str(name): _to_arrow(part[name]) for name in part.columns})


def _to_arrow(series: Any) -> pa.Array:
    """cuDF gives lists and structs the null type when there is nothing in them."""
    array, dtype = series.to_arrow(), series.dtype
    if isinstance(dtype, cudf.ListDtype | cudf.StructDtype):
        return array.cast(dtype.to_arrow())
    return array.cast(getattr(dtype, "pyarrow_dtype", array.type))


def _columns(device: Device, frame: Any, names: Sequence[str]) -> dict[str, Column]:
    found = {name: _column(device, frame[name]) for name in names if name in frame.columns}
    return {name: column for name, column in found.items() if column is not None}


def _column(device: Device, series: Any) -> Column | None:
    if not isinstance(series.dtype, cudf.ListDtype):
        return _numbers(series)
    if isinstance(series.dtype.element_type, cudf.ListDtype):
        return None
    values = _numbers(series.list.leaves)
    lengths = device.cast(series.list.len().fillna(0).values, np.int64)
    offsets = DeviceBackend(device).offsets_of(lengths)
    # The counts differ if values lie under a null list.
    return nest(values, [offsets]) if values and int(offsets[-1]) == len(values) else None


def _numbers(series: Any) -> ScalarColumn | None:
    dtype = series.dtype
    if not (isinstance(dtype, np.dtype) and dtype.kind in "biuf" and len(series)):
        return None
    if not series.null_count:
        return ScalarColumn.unchecked(series.values)
    # `notna` would count a NaN as a null, and `values` would make floats of integers with nulls.
    valid = cudf.Series.from_pylibcudf(pylibcudf.unary.is_valid(series.to_pylibcudf()[0]))
    filled = series if dtype.kind == "f" else series.fillna(dtype.type(0).item())
    return ScalarColumn.unchecked(filled.values, valid.values)
