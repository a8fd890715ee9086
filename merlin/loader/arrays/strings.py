"""An array of strings that kernels can move and hash."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.kernels.memory import HostArray

LARGE_TEXT = {
    **{kind.id: pa.large_string() for kind in (pa.string(), pa.large_string(), pa.string_view())},
    **{kind.id: pa.large_binary() for kind in (pa.binary(), pa.large_binary(), pa.binary_view())},
    pa.binary(1).id: pa.large_binary(),
}


@dataclass(frozen=True, eq=False)
class Strings:
    """Strings in C order: number `i` is `data[offsets[i]:offsets[i + 1]]`.

    `data` is uint8, UTF-8 unless `binary`. `offsets` is int64, has `prod(shape) + 1` entries,
    never decreases and stays within `data`; it need not start at 0. Neither is ever written to.
    """

    data: HostArray
    offsets: HostArray
    shape: tuple[int, ...]
    binary: bool = False
    writable: bool = True  # Of `objects`.

    dtype = np.dtype(object)

    @classmethod
    def from_arrow(cls, array: pa.Array) -> Self:
        """Share the bytes of a string or binary array. A null holds whatever its slot holds."""
        large = LARGE_TEXT[array.type.id]
        if array.type not in (large, pa.string(), pa.binary()):  # A cast would give up the GIL.
            array = array.cast(large)
        binary = large == pa.large_binary()
        if len(array) == 0:
            return cls(np.empty(0, np.uint8), np.zeros(1, np.int64), (0,), binary)
        _, bounds, data = array.buffers()
        width = np.dtype(np.int64 if array.type == large else np.int32)
        offsets = np.frombuffer(bounds, width, len(array) + 1, array.offset * width.itemsize)
        text = np.frombuffer(data or b"", np.uint8)
        return cls(text, offsets.astype(np.int64, copy=False), (len(array),), binary)

    @classmethod
    def from_numpy(cls, array: HostArray) -> Self:
        """Encode an array that holds only `str` or only `bytes`."""
        flat = array.astype(object, copy=False).ravel()
        kinds = set(map(type, flat))  # Arrow would take a mixture for bytes.
        for kind, arrow_type in [(str, pa.large_string()), (bytes, pa.large_binary())]:
            if all(issubclass(each, kind) for each in kinds):
                return cls.from_arrow(pa.array(flat, arrow_type)).reshape(array.shape)
        names = sorted(each.__name__ for each in kinds)
        raise TypeError(f"Expected only strings or only bytes, got {names}, like {flat[:3]}.")

    def to_arrow(self) -> pa.Array:
        """A flat Arrow array over the same bytes."""
        kind = pa.large_binary() if self.binary else pa.large_string()
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(kind, self.size, buffers)

    @cached_property
    def objects(self) -> HostArray:
        """The strings as a NumPy array of Python objects."""
        objects: HostArray = self.to_arrow().to_numpy(zero_copy_only=False, writable=True)
        objects.flags.writeable = self.writable
        return objects.reshape(self.shape)

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return int(self.offsets[-1] - self.offsets[0]) + self.offsets.nbytes

    def reshape(self, shape: tuple[int, ...]) -> Self:
        if math.prod(shape) != self.size:
            raise ValueError(f"Cannot reshape {self.size} strings to {shape}.")
        return replace(self, shape=shape)

    def copy(self) -> Self:
        """The same bytes, which never change, with `objects` of its own."""
        return replace(self, writable=True)

    def where(self, keep: HostArray, other: str | bytes) -> Self:
        """These strings, with `other` wherever `keep`, of the same shape, is false."""
        array = self.to_arrow()
        chosen = pc.if_else(pa.array(keep.ravel()), array, pa.scalar(other, array.type))
        return self.from_arrow(chosen).reshape(self.shape)

    def take(self, rows: HostArray) -> Self:
        """A copy of these rows. Trusts them."""
        per_row = math.prod(self.shape[1:])
        items = (rows[:, None] * per_row + np.arange(per_row)).ravel()
        return self.from_arrow(self.to_arrow().take(items)).reshape((len(rows), *self.shape[1:]))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Self:
        """A view of consecutive rows."""
        start, stop, _ = rows.indices(len(self))
        stop, per_row = max(start, stop), math.prod(self.shape[1:])
        offsets = self.offsets[start * per_row : stop * per_row + 1]
        return type(self)(self.data, offsets, (stop - start, *self.shape[1:]), self.binary)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return self.objects.astype(dtype or object, copy=bool(copy))
