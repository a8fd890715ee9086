"""Tables in device arrays. Rows arrive on the table's device, and vectors stay there."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.arrays.device import device_of, dtype_of, is_device_array
from merlin.loader.columns.backends import Backend, backend_on
from merlin.loader.columns.backends.device import take_or
from merlin.loader.kernels.lookup import UNKNOWN
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.table import Bags, Table, describe, pooled_dtype


def adapt(source: Any) -> Table | None:
    if not is_device_array(source):
        return None
    return CupyTable(source, *describe(source.shape, dtype_of(source).name))


@dataclass(frozen=True, eq=False)
class CupyTable:
    array: Array
    shape: tuple[int, int]
    dtype: np.dtype[Any]

    live = False

    @property
    def backend(self) -> Backend:
        return backend_on(device_of(self.array))

    def gather(self, rows: Array, unknown: HostArray) -> Array:
        with self.backend.active() as xp:
            vectors = take_or(self.array, rows, rows >= 0, 0)
            if not unknown.any():
                return vectors
            return xp.where((rows == UNKNOWN)[..., None], self.backend.device.put(unknown), vectors)

    def pool(self, bags: Bags, unknown: HostArray) -> Array:
        backend, dtype = self.backend, pooled_dtype(self.dtype)
        with backend.active() as xp:
            terms = backend.device.cast(self.gather(bags.rows, unknown), dtype)
            if bags.weights is not None:
                terms *= backend.device.cast(bags.weights, dtype)[:, None]
            sums = backend.sum_lists(terms, bags.offsets)
            if bags.divisors is not None:
                sums /= backend.device.cast(bags.divisors, dtype)[:, None]
            return xp.reshape(sums, (*bags.shape, self.shape[1]))
