"""One table on TensorFlow: a variable for each shard, its lookup and its sparse update."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from merlin.loader.arrays import Array
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.update import Rule
from merlin.loader.sharded.optimizers import FTRL, Optimizer
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, initial_values
from merlin.loader.sharded.routing.array_router import LookupMatrix


class TableVariables:
    """`arrays[name][shard]` is a Keras variable that `add_weight` made.

    None is trainable in Keras' sense, since its optimizers would make dense slots and updates.
    """

    def __init__(self, table: PlacedTable, add_weight: Callable[..., Any]) -> None:
        self.table = table
        self.arrays = {
            name: {
                shard: add_weight(
                    name=f"{table.name.replace('/', '_')}_{name}_{shard}",
                    shape=table.shape_of(shard, name),
                    initializer=partial(self._initializer, name, shard),
                    dtype="float32",
                    trainable=False,
                    autocast=False,
                )
                for shard in table.layout.owners
            }
            for name in table.array_names
        }

    def look_up(self, lookup: LookupMatrix, bags: Sequence[Array]) -> list[Array]:
        """The activations of the features whose bags have the shapes of these empty tensors."""
        dim, rows, widths = self.table.dim, tf.shape(bags[0])[0], list(map(bags_per_sample, bags))
        vectors = self._read(WEIGHTS, self._by_shard(lookup.rows, lookup.sizes))
        pooled = tf.sparse.sparse_dense_matmul(_sparse(lookup, rows * sum(widths)), vectors)
        parts = tf.split(tf.reshape(pooled, [rows, sum(widths), dim]), widths, axis=1)
        return [
            tf.ensure_shape(
                tf.reshape(part, tf.concat([tf.shape(like)[:-1], [dim]], 0)),
                [*like.shape[:-1], dim],
            )
            for part, like in zip(parts, bags, strict=True)
        ]

    def by_bag(self, gradients: Iterable[Array]) -> Array:
        """The gradients of the table's features, side by side as their bags are."""
        dim = self.table.dim
        parts = [tf.reshape(g, [tf.shape(g)[0], bags_per_sample(g), dim]) for g in gradients]
        return tf.reshape(tf.concat(parts, axis=1), [-1, dim])

    def is_finite(self, lookup: LookupMatrix, by_bag: Array) -> Array:
        """Whether every gradient that reaches a row is. An empty bag's reaches none."""
        finite = tf.reduce_all(tf.math.is_finite(by_bag), axis=1)
        return tf.reduce_all(tf.gather(finite, lookup.indices[:, 0]))

    def update(self, lookup: LookupMatrix, by_bag: Array, step: Array, applies: Array) -> list[Any]:
        """Update the rows that `look_up` read, if `applies`. Returns the operations that do so."""
        assert self.table.optimizer
        rows = self._by_shard(lookup.rows, lookup.sizes)
        matrix = _sparse(lookup, tf.shape(by_bag)[0])
        sums = tf.sparse.sparse_dense_matmul(matrix, by_bag, adjoint_a=True)
        weight, *slots = (self._read(name, rows) for name in self.arrays)
        rule, constants = _formula(self.table.optimizer, step)
        updated = rule(weight, sums, *slots, *constants, xp=keras.ops)
        sizes = lookup.sizes * tf.cast(applies, tf.int64)  # A skipped step writes to no row.
        stop = tf.reduce_sum(sizes)
        written = self._by_shard(lookup.rows[:stop], sizes)
        return [
            tf.raw_ops.ResourceScatterUpdate(
                resource=shards[shard].value.handle, indices=written[shard], updates=values
            )
            for shards, new in zip(self.arrays.values(), updated, strict=True)
            for shard, values in self._by_shard(new[:stop], sizes).items()
        ]

    def _initializer(self, array_name: str, shard: int, shape: Any, dtype: Any = None) -> HostArray:
        values = np.empty(shape, np.float32)
        self.table.fill(values, array_name, shard, initial_values)
        return values

    def _by_shard(self, tensor: Array, sizes: Array) -> dict[int, Array]:
        layout = self.table.layout
        parts = tf.split(tensor, sizes, num=layout.shards)
        return {shard: parts[shard] for shard in layout.owners}

    def _read(self, array_name: str, rows: dict[int, Array]) -> Array:
        shards = self.arrays[array_name]
        return tf.concat([tf.gather(shards[shard].value, rows[shard]) for shard in rows], axis=0)


def bags_per_sample(tensor: Array) -> Array:
    """The bags in a sample of a `(batch, ..., dim)` tensor."""
    return tf.reduce_prod(tf.shape(tensor)[1:-1])


def _sparse(lookup: LookupMatrix, bags: Array) -> Any:
    shape = tf.cast(tf.stack([bags, tf.size(lookup.rows)]), tf.int64)
    return tf.SparseTensor(lookup.indices, lookup.weights, shape)


def _formula(optimizer: Optimizer, step: Array) -> tuple[Rule, list[Array]]:
    """Worked out in float64, since float32 loses most of the digits of Adam's `1 - beta**step`."""
    if callable(schedule := optimizer.learning_rate):
        rate = tf.cast(schedule(tf.cast(step, tf.float32)), tf.float64)
        if isinstance(optimizer, FTRL):
            message = "FTRL's learning_rate must be above 0, since the update divides by it."
            with tf.control_dependencies([tf.debugging.assert_positive(rate, message)]):
                rate = tf.identity(rate)
        optimizer = replace(optimizer, learning_rate=lambda _: rate)
    rule, constants = optimizer.formula(tf.cast(step, tf.float64))
    return rule, [tf.cast(each, tf.float32) for each in constants]
