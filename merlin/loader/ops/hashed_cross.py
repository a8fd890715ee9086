"""Combinations of ids to a fixed number of buckets."""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from merlin.loader.arguments import check_integer
from merlin.loader.arrays import Strings
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import HOST, to_host
from merlin.loader.columns.leaves import all_offsets, leaf, nest, valid_values
from merlin.loader.graph import Columns
from merlin.loader.kernels.hashing import hash_integers, hash_strings
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.base import Derived, DerivingOperator, as_codes, host_values, row_numbers
from merlin.loader.ops.codes import Buckets
from merlin.loader.ops.schemas import check_name, derived
from merlin.loader.program import Emit, Nulls, Step, Value
from merlin.loader.program.values import schema_of
from merlin.loader.tables.ids import as_ids, described_as_ids
from merlin.loader.tables.index import id_kind


class HashedCross(DerivingOperator, builtin=True):
    """Hashes the combination of the selected columns' ids to `range(num_buckets)`.

    A combination's bucket is the same on every machine and in every release, in whichever order
    the columns are selected. It is null if any of its ids is. Lists must have the same lengths,
    and a column with one id for each row is crossed with every item of them.

    Args:
        num_buckets: how many buckets there are.
        name: the name of the new column; by default the columns' names joined by `_X_`.
        columns: the names or tags of the columns to cross, which then stay beside the cross. By
            default it takes the place of all that are selected.
        null_code: what nulls and padding hold; by default `num_buckets`, after the last bucket.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["city", "hour"] >> ops.HashedCross(1000, "city_hour")
        >>> graph.transform({"city": ["Lima", "Lima"], "hour": [9, 9]})["city_hour"].to_list()
        [980, 980]
    """

    nulls = Nulls.CHOSEN
    unshown = ("columns", "null_code")

    def __init__(
        self,
        num_buckets: int,
        name: str | None = None,
        *,
        columns: Columns | None = None,
        null_code: int | None = None,
    ) -> None:
        super().__init__(columns, num_buckets=num_buckets, name=name, null_code=null_code)
        self._buckets = Buckets.of(check_integer("num_buckets", num_buckets, 1, 2**63), null_code)
        self._name = None if name is None else check_name(name)

    @property
    def buckets(self) -> Buckets:
        return self._buckets

    def _derive(
        self, selected: Mapping[str, Value], columns: Mapping[str, Value], emit: Emit
    ) -> list[Derived]:
        schema = schema_of(selected)
        if len(schema) < 2:
            raise ValueError(f"A cross needs two or more columns, got {list(selected)}.")
        widest = max(schema, key=lambda column: len(column.shape))
        for column in schema:
            if column.dtype is not None:
                id_kind(described_as_ids(column))
            if column.is_list and column.shape != widest.shape:
                raise ValueError(f"Crossed lists need one shape, got {widest} and {column}.")
        name = "_X_".join(selected) if self._name is None else self._name
        reads = [selected[each] for each in sorted(selected)]
        (cross,) = emit.step(self, reads, [self._buckets.describe(derived(widest, name, None))])
        return [(cross, reads)]

    def evaluate(self, step: Step, rows: Batch, *given: Column) -> list[Column]:
        columns = {x.name: to_host(column) for x, column in zip(step.reads, given, strict=True)}
        name, widest = max(columns.items(), key=lambda item: len(item[1].shape))
        parts = []
        for other, column in columns.items():
            if len(column.shape) < len(widest.shape):
                column = HOST.take(host_values(column), row_numbers(widest).ravel())
            elif not HOST.same_lists(widest, column):
                raise ValueError(f"The lists in columns {name!r} and {other!r} differ in length.")
            parts.append(as_ids(host_values(column), other))
        shape = leaf(widest).stored.shape
        masks = [
            valid.reshape(shape) for part in parts if (valid := valid_values(part)) is not None
        ]
        buckets = (hash_together(parts) % np.uint64(self._buckets.size)).view(np.int64)
        valid = np.array(reduce(np.logical_and, masks)) if masks else None
        cross = as_codes(buckets.reshape(shape), valid, self._buckets.null)
        return [nest(cross, all_offsets(widest))]


def hash_together(columns: Sequence[ScalarColumn]) -> HostArray:
    """A flat uint64 hash of the values at each place. Trained models depend on these exact bits.

    Numbers hash by value, whatever their width. All nulls and NaNs hash alike.
    """
    hashes = np.zeros(1, np.uint64)
    for column in columns:
        data, valid = column.stored, HOST.valid_values(column).ravel()
        if isinstance(data, Strings):
            own = hash_strings(data.data, data.offsets)
        elif column.dtype.kind == "f":
            floats = column.numbers.ravel().astype(np.float64) + 0.0  # No -0.
            own, valid = hash_integers(floats.view(np.uint64)), valid & ~np.isnan(floats)
        else:
            own = hash_integers(column.numbers.ravel())
        hashes = hash_integers(hashes + own * valid)
    return hashes
