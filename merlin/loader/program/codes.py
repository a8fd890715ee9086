"""The elementwise instructions that give codes: hashes, buckets and places in a vocabulary."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from merlin.loader.arrays import Array, Strings
from merlin.loader.arrays.device import dtype_of
from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.convert import DType
from merlin.loader.kernels import opcodes
from merlin.loader.kernels.hashing import hash_integers, hash_strings
from merlin.loader.kernels.memory import HostArray, address
from merlin.loader.kernels.opcodes import Operation
from merlin.loader.program.elementwise import Elementwise, cast, like

_INT64 = np.dtype(np.int64)
_FEW = 64
"""Up to here, comparing with every boundary beats a search, whose branches are unpredictable."""


class Index(Protocol):
    """What `tables/index.py` has."""

    def find(self, ids: ScalarColumn) -> Array: ...

    @property
    def ids(self) -> HostArray | pa.Array: ...

    @property
    def signed_slots(self) -> HostArray | None: ...


def scrambled(x: Array) -> Array:
    """`hash_integers`, by the array API."""
    x = cast(x, np.uint64)
    x = x + like(x, 0x9E3779B97F4A7C15)
    x = (x ^ (x >> like(x, 30))) * like(x, 0xBF58476D1CE4E5B9)
    x = (x ^ (x >> like(x, 27))) * like(x, 0x94D049BB133111EB)
    return x ^ (x >> like(x, 31))


@dataclass(frozen=True, eq=False)
class Hash(Elementwise):
    """Integers or strings to `range(buckets)`. Trained models depend on these exact bits."""

    buckets: int

    def result_type(self, dtype: DType) -> DType:
        return _INT64

    def apply(self, xp: Any, x: Array) -> Array:
        x = scrambled(x)
        return cast(x % like(x, self.buckets), np.int64)

    def on_host(self, x: HostArray | Strings) -> Array:
        bits = (
            hash_strings(x.data, x.offsets) if isinstance(x, Strings) else hash_integers(x.ravel())
        )
        count = np.uint64(self.buckets)
        bits -= bits // count * count  # NumPy vectorises // by one number, but not %.
        return bits.view(np.int64).reshape(x.shape)

    def operations(self, dtype: DType) -> list[Operation] | None:
        return [Operation(opcodes.HASH, self.buckets)] if self.buckets < 2**63 else None


@dataclass(frozen=True, eq=False)
class Bucket(Elementwise):
    """How many of some ascending boundaries, which are a constant, are at or below each value."""

    dtype: DType

    def result_type(self, dtype: DType) -> DType:
        return self.dtype

    def apply(self, xp: Any, x: Array, boundaries: Array) -> Array:
        counts = xp.searchsorted(boundaries, xp.reshape(x, (x.size,)), side="right")
        return cast(xp.reshape(counts, x.shape), self.dtype)

    def on_host(self, x: Array, boundaries: Array) -> Array:
        if len(boundaries) > _FEW:
            return self.apply(np, x, boundaries)
        counts = np.zeros(x.shape, np.uint8)
        for boundary in boundaries:
            counts += (x >= boundary).view(np.uint8)
        return counts.astype(self.dtype)

    def missing(self, xp: Any, x: Array) -> Array | None:
        return xp.isnan(x) if dtype_of(x).kind == "f" else None

    def operations(self, dtype: DType, boundaries: HostArray) -> list[Operation]:
        return [opcodes.with_table(opcodes.BUCKET, boundaries, dtype)]


@dataclass(frozen=True, eq=False)
class Find(Elementwise):
    """The row of each integer or string in `index`, or a negative number."""

    index: Index

    def result_type(self, dtype: DType) -> DType:
        return _INT64

    def apply(self, xp: Any, x: Array) -> Array:
        return self.index.find(ScalarColumn.unchecked(x))

    def operations(self, dtype: DType) -> list[Operation] | None:
        if (slots := self.index.signed_slots) is None:
            return None
        code = opcodes.FIND if slots.ndim == 2 else opcodes.INDEX
        return [Operation(code, address(slots), len(slots), keeps=slots)]


@dataclass(frozen=True, eq=False)
class Code(Elementwise):
    """`Find`'s rows as codes, which count from `start` and pass over the `skipped` ones."""

    start: int
    unknown: int
    skipped: tuple[int, ...]
    dtype: DType

    def result_type(self, dtype: DType) -> DType:
        return self.dtype

    def apply(self, xp: Any, rows: Array) -> Array:
        codes = rows + self.start
        for code in self.skipped:
            codes = codes + cast(codes >= code, np.int64)
        return cast(xp.where(rows < 0, like(rows, self.unknown), codes), self.dtype)

    def operations(self, dtype: DType) -> list[Operation] | None:
        return None if self.skipped else [Operation(opcodes.CODE, self.start, self.unknown)]
