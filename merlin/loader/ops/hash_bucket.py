"""Ids to a fixed number of buckets."""

from typing import Any

import numpy as np

from merlin.loader.arguments import check_integer
from merlin.loader.arrays import Strings
from merlin.loader.arrays.device import Device
from merlin.loader.columns import ScalarColumn
from merlin.loader.kernels.hashing import hash_integers, hash_strings
from merlin.loader.ops import on_device
from merlin.loader.ops.base import ValueOperator, as_codes, with_codes
from merlin.loader.schema import ColumnSchema
from merlin.loader.tables.index import id_kind


class HashBucket(ValueOperator[int]):
    """Hashes integers or strings to `range(num_buckets)`.

    An id's bucket is the same on every machine, in every release and for every integer width.
    """

    def __init__(self, num_buckets: Any, *, columns: Any = None) -> None:
        super().__init__(columns, num_buckets=num_buckets)

    def _settle(self, num_buckets: Any) -> int:
        return check_integer("num_buckets", num_buckets, 1, 2**63)

    def _describe(self, column: ColumnSchema, num_buckets: int) -> ColumnSchema:
        if column.dtype is not None:
            id_kind(column)
        return with_codes(column, 0, num_buckets - 1)

    def _map(self, values: ScalarColumn, num_buckets: int, name: str) -> ScalarColumn:
        data, count = values._data, np.uint64(num_buckets)
        if isinstance(data, Strings):
            hashes = hash_strings(data.data, data.offsets)
        else:
            hashes = hash_integers(data.ravel())
        hashes -= hashes // count * count  # NumPy vectorises // by one number, but not %.
        return as_codes(hashes.view(np.int64).reshape(data.shape), values.valid)

    def _map_on_device(
        self, device: Device, values: ScalarColumn, num_buckets: int
    ) -> ScalarColumn | None:
        return on_device.hash_bucket(device, values, num_buckets)
