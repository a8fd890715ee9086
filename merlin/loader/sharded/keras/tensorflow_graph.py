"""TensorFlow's part in routing within a graph, and the two forms that its routed ids take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from merlin.loader.arrays import Tensor
from merlin.loader.sharded.keras.graph_routing import Entries, Fault, Items
from merlin.loader.sharded.layouts import Layout
from merlin.loader.sharded.routing.array_router import LookupMatrix
from merlin.loader.sharded.routing.router import TableRouting


class TensorFlowGraph:
    """See `Graph`. A table's ids are put in a hash table when a graph first needs them."""

    integer = "int64"

    def __init__(self, hash_tables: Any) -> None:
        self._hash_tables = hash_tables

    def unpack(self, value: Any) -> Items | tuple[Tensor, list[Tensor]]:
        if isinstance(value, tf.RaggedTensor):
            return value.flat_values, list(value.nested_row_splits)
        if isinstance(value, tf.SparseTensor):
            sizes = tf.unstack(tf.cast(value.dense_shape, tf.int32), value.shape.rank)
            sizes = [known or size for known, size in zip(value.shape, sizes, strict=True)]
            value = tf.sparse.reorder(value)
            places = tf.unstack(tf.cast(value.indices, tf.int32), len(sizes), 1)
            return Items(value.values, places, sizes, [tf.size(value.values)])
        if not tf.is_tensor(value):
            raise TypeError(f"In a graph, ids and weights must be tensors, got {value!r}.")
        return value, []

    def search(self, table: TableRouting, ids: Tensor) -> Tensor:
        assert table.ids is not None
        if not len(table.ids):
            return tf.fill(tf.shape(ids), np.int64(-1))
        if not hasattr(self._hash_tables, name := f"ids_{table.ids.digest}"):
            own: Any = table.ids.values
            keys = (
                own.to_numpy(zero_copy_only=False) if table.ids.are_strings else own.view(np.int64)
            )
            with tf.init_scope():
                rows = tf.lookup.KeyValueTensorInitializer(keys, np.arange(len(keys)))
                setattr(self._hash_tables, name, tf.lookup.StaticHashTable(rows, -1))
        return getattr(self._hash_tables, name).lookup(ids)

    def checked(self, weights: Tensor, faults: Sequence[Fault]) -> Tensor:
        for found, before, example, after in faults:
            message = tf.strings.join(
                [before, "" if example is None else tf.as_string(example), after]
            )
            # This fails with the message as it is. An Assert would escape its quotes and accents.
            weights += tf.strings.to_number(tf.where(found, message, "0"))
        return weights


def as_matrix(entries: Entries, layout: Layout) -> LookupMatrix:
    used = tf.where(entries.keys >= 0)[:, 0]
    keys, bags, weights = (tf.gather(each, used) for each in entries)
    distinct, places = tf.unique(keys)
    shards = tf.cast(distinct // layout.height, tf.int32)
    numbers = tf.dynamic_partition(tf.range(tf.size(distinct)), shards, layout.shards)
    order = tf.concat(numbers, 0)
    indices = tf.stack([bags, tf.gather(tf.math.invert_permutation(order), places)], axis=1)
    sizes = tf.stack([tf.size(each, tf.int64) for each in numbers])
    rows = tf.gather(distinct % layout.height, order)
    return LookupMatrix(rows, sizes, tf.cast(indices, tf.int64), weights)


def narrowed(lookup: LookupMatrix, kept: Tensor, layout: Layout) -> LookupMatrix:
    """With only those of each sample's bags that `kept` marks, and only the rows that they read."""
    keys, bags, weights = as_entries(lookup, layout)
    counts, samples, places = tf.cast(kept, tf.int32), bags // tf.size(kept), bags % tf.size(kept)
    bags = samples * tf.reduce_sum(counts) + tf.gather(tf.cumsum(counts, exclusive=True), places)
    return as_matrix(Entries(tf.where(tf.gather(kept, places), keys, -1), bags, weights), layout)


def as_entries(lookup: LookupMatrix, layout: Layout) -> Entries:
    starts = tf.repeat(np.arange(layout.shards) * layout.height, lookup.sizes)
    keys = tf.gather(starts + lookup.rows, lookup.indices[:, 1])
    return Entries(keys, tf.cast(lookup.indices[:, 0], tf.int32), lookup.weights)
