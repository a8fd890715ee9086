"""Ids to a fixed number of buckets."""

from typing import Any

import numpy as np

from merlin.loader.arguments import check_integer
from merlin.loader.arrays import Array, Strings
from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.backends import HOST, Backend
from merlin.loader.columns.convert import DType
from merlin.loader.graph import Columns
from merlin.loader.kernels.arithmetic import BLANK, HASH, Instruction
from merlin.loader.kernels.hashing import hash_integers, hash_strings
from merlin.loader.ops.base import Instructions, ValueOperator, as_codes
from merlin.loader.ops.codes import Buckets
from merlin.loader.schema import ColumnSchema
from merlin.loader.tables.ids import as_ids, described_as_ids
from merlin.loader.tables.index import id_kind


class HashBucket(ValueOperator[Buckets], builtin=True):
    """Hashes integers or strings to `range(num_buckets)`.

    An id's bucket is the same on every machine, in every release and for every integer width.

    Args:
        num_buckets: how many buckets there are, or a dict of that by column.
        columns: the names or tags of the columns to work on; by default all that are selected.
        null_code: what nulls and padding hold; by default `num_buckets`, which no id gets.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["item"] >> ops.HashBucket(1000)
        >>> graph.transform({"item": [0, 7, 0]})["item"].to_list()
        [535, 487, 535]
    """

    handles_nulls = True
    unshown = ("columns", "null_code")

    def __init__(
        self, num_buckets: Any, *, columns: Columns | None = None, null_code: Any = None
    ) -> None:
        super().__init__(columns, num_buckets=num_buckets, null_code=null_code)

    def _prepare(self, num_buckets: Any, null_code: int | None) -> Buckets:
        return Buckets.of(check_integer("num_buckets", num_buckets, 1, 2**63), null_code)

    def _output_schema(self, column: ColumnSchema, buckets: Buckets) -> ColumnSchema:
        if column.dtype is not None:
            id_kind(described_as_ids(column))
        return buckets.describe(column)

    def _compute(self, values: ScalarColumn, buckets: Buckets, name: str) -> ScalarColumn:
        values = as_ids(values, name)
        data, count = values.stored, np.uint64(buckets.size)
        if isinstance(data, Strings):
            hashes = hash_strings(data.data, data.offsets)
        else:
            hashes = hash_integers(data.ravel())
        hashes -= hashes // count * count  # NumPy vectorises // by one number, but not %.
        return as_codes(HOST, hashes.view(np.int64).reshape(data.shape), values.valid, buckets.null)

    def _instructions(self, before: DType, after: DType, buckets: Buckets) -> Instructions:
        if buckets.size == 2**63 or before.kind == "f":
            return None
        return [Instruction(HASH, (buckets.size, 0)), Instruction(BLANK, (buckets.null, 0))]

    def _compute_on_device(
        self, backend: Backend, values: ScalarColumn, buckets: Buckets
    ) -> ScalarColumn | None:
        if values.dtype.kind in "bf":
            return None

        def word(number: int) -> Array:
            return backend.device.scalar(number, np.uint64)

        # The same bits as `hash_integers`.
        bits = backend.device.cast(values.stored, np.uint64) + word(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> word(30))) * word(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> word(27))) * word(0x94D049BB133111EB)
        codes = (bits ^ (bits >> word(31))) % word(buckets.size)
        return as_codes(backend, backend.device.cast(codes, np.int64), values.valid, buckets.null)
