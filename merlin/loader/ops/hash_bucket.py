"""Ids to a fixed number of buckets."""

from typing import Any

from merlin.loader.arguments import check_integer
from merlin.loader.graph import Columns
from merlin.loader.ops.base import ValueOperator
from merlin.loader.ops.codes import Buckets, lower_as_ids
from merlin.loader.program import Emit, Value
from merlin.loader.program.codes import Hash
from merlin.loader.schema import ColumnSchema
from merlin.loader.tables.ids import described_as_ids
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

    def _lower(self, buckets: Buckets, emit: Emit, x: Value) -> Value:
        return emit(Hash(buckets.size, blank=buckets.null), lower_as_ids(x, emit))
