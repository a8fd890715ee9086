"""One table of the Keras layer: a variable for each shard, its lookup and its sparse update."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from merlin.loader.arrays import Array
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.array_router import Entries
from merlin.loader.sharded.optimizers import FTRL, Optimizer, Rule
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, Source, initial_values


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
                    shape=(len(table.layout.rows(shard)), table.dim),
                    initializer=partial(self._initializer, name, shard),
                    dtype="float32",
                    trainable=False,
                    autocast=False,
                )
                for shard in table.layout.owners
            }
            for name in table.array_names
        }

    def look_up(self, entries: Entries, bags: Sequence[Array]) -> list[Array]:
        """The activations of the features whose bags have the shapes of these empty tensors."""
        dim, rows, widths = self.table.dim, tf.shape(bags[0])[0], list(map(_width, bags))
        vectors = self._read(WEIGHTS, self._by_shard(entries.rows, entries))
        pooled = tf.sparse.sparse_dense_matmul(_matrix(entries, rows * sum(widths)), vectors)
        parts = tf.split(tf.reshape(pooled, [rows, sum(widths), dim]), widths, axis=1)
        return [
            tf.ensure_shape(
                tf.reshape(part, tf.concat([tf.shape(like)[:-1], [dim]], 0)),
                [*like.shape[:-1], dim],
            )
            for part, like in zip(parts, bags, strict=True)
        ]

    def update(self, entries: Entries, gradients: Sequence[Array], step: Array) -> list[Any]:
        """Update the rows that `look_up` read. Returns the operations that do so."""
        assert self.table.optimizer
        dim, rows = self.table.dim, self._by_shard(entries.rows, entries)
        parts = [tf.reshape(each, [tf.shape(each)[0], _width(each), dim]) for each in gradients]
        by_bag = tf.reshape(tf.concat(parts, axis=1), [-1, dim])
        matrix = _matrix(entries, tf.shape(by_bag)[0])
        sums = tf.sparse.sparse_dense_matmul(matrix, by_bag, adjoint_a=True)
        weight, *slots = (self._read(name, rows) for name in self.arrays)
        rule, constants = _formula(self.table.optimizer, step)
        updated = rule(weight, sums, *slots, *constants)
        return [
            tf.raw_ops.ResourceScatterUpdate(
                resource=shards[shard].value.handle, indices=rows[shard], updates=values
            )
            for shards, new in zip(self.arrays.values(), updated, strict=True)
            for shard, values in self._by_shard(new, entries).items()
        ]

    def collect(self, array_name: str) -> HostArray:
        shards = self.arrays[array_name]
        return self.table.collect((shard, each.numpy()) for shard, each in shards.items())

    def fill(self, source: Source) -> None:
        for name, shards in self.arrays.items():
            for shard, variable in shards.items():
                variable.assign(self._values(name, shard, source))

    def _initializer(self, array_name: str, shard: int, shape: Any, dtype: Any = None) -> HostArray:
        return self._values(array_name, shard, initial_values)

    def _values(self, array_name: str, shard: int, source: Source) -> HostArray:
        values = np.empty((len(self.table.layout.rows(shard)), self.table.dim), np.float32)
        self.table.fill(values, array_name, shard, source)
        return values

    def _by_shard(self, tensor: Array, entries: Entries) -> dict[int, Array]:
        layout = self.table.layout
        parts = tf.split(tensor, entries.sizes, num=layout.shards)
        return {shard: parts[shard] for shard in layout.owners}

    def _read(self, array_name: str, rows: dict[int, Array]) -> Array:
        shards = self.arrays[array_name]
        return tf.concat([tf.gather(shards[shard].value, rows[shard]) for shard in rows], axis=0)


def _width(tensor: Array) -> Array:
    """The bags in a sample of a `(batch, ..., dim)` tensor."""
    return tf.reduce_prod(tf.shape(tensor)[1:-1])


def _matrix(entries: Entries, bags: Array) -> Any:
    shape = tf.cast(tf.stack([bags, tf.size(entries.rows)]), tf.int64)
    return tf.SparseTensor(entries.indices, entries.weights, shape)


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
