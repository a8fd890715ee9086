"""The tables' update on TensorFlow: one for each backward pass, however many calls it reaches.

Every call depends on one node of the graph, and leaves its gradients with that. The backward pass
comes to the node last, and its gradient is spent on the update.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager.record import should_record_backprop

from merlin.loader.arrays import Tensor
from merlin.loader.sharded.engine import SkippedRun
from merlin.loader.sharded.keras.graph_routing import Entries
from merlin.loader.sharded.keras.optimizers import check_nearby_optimizers
from merlin.loader.sharded.keras.tables import is_exporting
from merlin.loader.sharded.keras.tensorflow_graph import as_entries, as_matrix
from merlin.loader.sharded.keras.tensorflow_table import TableVariables
from merlin.loader.sharded.layouts import Layout
from merlin.loader.sharded.routing.array_router import LookupMatrix

_Gradient = tuple[LookupMatrix, Tensor]
"""What a call read of a table, and the gradient of each of its bags."""


class Updates:
    def __init__(self, layer: Any, tables: Mapping[str, TableVariables], step: Any) -> None:
        self._layer, self._tables, self._step = layer, tables, step
        self.skipped_steps, self._skipped_run = 0, SkippedRun()
        self._node: Tensor = None
        self._gradients: dict[str, list[_Gradient]] = {}  # Those that are left with `_node`.

    def tie(
        self,
        activations: Mapping[str, Mapping[str, Tensor]],
        lookups: Mapping[str, LookupMatrix],
        may_hold_filler: bool,
    ) -> dict[str, Tensor]:
        """By feature, the `activations` of each table, whose gradients will join the update."""
        anchor = tf.identity(self._layer.anchor.value)
        if not self._can_share_node(anchor):
            self._gradients = defaultdict(list)
            update = partial(self._update, self._gradients)
            self._node = tf.custom_gradient(lambda anchor: (tf.identity(anchor), update))(anchor)
        flat = {name: each for own in activations.values() for name, each in own.items()}
        found = self._gradients

        def backward(*gradients: Tensor) -> Tensor:
            if is_exporting():  # A function that was traced earlier is saved with its gradient.
                return tf.zeros(())
            by_name = dict(zip(flat, map(tf.convert_to_tensor, gradients), strict=True))
            has_loss = _has_loss(list(by_name.values())) if may_hold_filler else None
            for name, own in activations.items():
                table = self._tables[name]
                gradient = lookups[name], table.by_bag(map(by_name.get, own))
                if has_loss is not None:
                    gradient = _only(gradient, has_loss, table.table.layout)
                found[name].append(gradient)
            return tf.zeros(())

        def forward(node: Tensor) -> tuple[list[Tensor], Any]:
            return list(map(tf.identity, flat.values())), backward

        return dict(zip(flat, tf.custom_gradient(forward)(self._node), strict=True))

    def _can_share_node(self, anchor: Tensor) -> bool:
        """Whether a backward pass through this call could also come to the last call's node."""
        graph = getattr(anchor, "graph", None)
        if self._node is None or getattr(self._node, "graph", None) is not graph:
            return False
        is_untaped_graph = graph is not None and not should_record_backprop([anchor])
        return is_untaped_graph or bool(should_record_backprop([self._node]))

    def _update(self, found: dict[str, list[_Gradient]], _: Tensor) -> Tensor:
        self._node, gradients = None, dict(found)
        found.clear()
        if not gradients:
            return tf.zeros(())
        _check_gradients_are_plain(self._layer)
        work = [
            (table := self._tables[name], *_joined(own, table.table.layout))
            for name, own in gradients.items()
        ]
        finite = tf.reduce_all([table.is_finite(lookup, own) for table, lookup, own in work])
        step = tf.identity(self._step.value)
        updates = [
            op for table, lookup, own in work for op in table.update(lookup, own, step, finite)
        ]
        skip = partial(tf.py_function, self._count_skipped_step, [step], tf.int64)
        taken = tf.cond(finite, lambda: tf.constant(1, tf.int64), lambda: tf.reshape(skip(), []))
        with tf.control_dependencies([*updates, self._step.value.assign(step + taken)]):
            return tf.identity(tf.zeros(()))

    def _count_skipped_step(self, step: Tensor) -> int:
        self.skipped_steps += 1
        self._skipped_run = self._skipped_run.after(int(step))
        self._skipped_run.report()
        return 0


def _has_loss(gradients: Sequence[Tensor]) -> Tensor:
    """For each sample, whether any of its gradients is not 0."""
    by_feature = [tf.reduce_any(one != 0, tf.range(1, tf.rank(one))) for one in gradients]
    return tf.reduce_any(by_feature, 0)


def _only(gradient: _Gradient, samples: Tensor, layout: Layout) -> _Gradient:
    """Without the rows that only other samples read."""
    lookup, by_bag = gradient

    def without_others() -> LookupMatrix:
        keys, bags, weights = as_entries(lookup, layout)
        kept = tf.gather(samples, bags // (tf.shape(by_bag)[0] // tf.size(samples)))
        return as_matrix(Entries(tf.where(kept, keys, -1), bags, weights), layout)

    return tf.cond(tf.reduce_all(samples), lambda: lookup, without_others), by_bag


def _joined(gradients: Sequence[_Gradient], layout: Layout) -> _Gradient:
    """As if one call had read the bags of all, so that a row which several read is updated once."""
    if len(gradients) == 1:
        return gradients[0]
    parts, start = [], 0
    for lookup, by_bag in gradients:
        keys, bags, weights = as_entries(lookup, layout)
        parts.append((keys, bags + start, weights))
        start += tf.shape(by_bag)[0]
    entries = Entries(*(tf.concat(each, 0) for each in zip(*parts, strict=True)))
    return as_matrix(entries, layout), tf.concat([by_bag for _, by_bag in gradients], 0)


def _check_gradients_are_plain(layer: Any) -> None:
    """The update comes before Keras' optimizer would unscale a gradient, or add up replicas'."""
    if "mixed_float16" in (layer.dtype_policy.name, keras.config.dtype_policy().name):
        raise ValueError(
            "DistributedEmbedding cannot train under mixed_float16, which scales the loss. Use "
            "mixed_bfloat16 or float32."
        )
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise ValueError(
            "DistributedEmbedding cannot train on several replicas. For several devices, use "
            "merlin.loader.sharded.jax or merlin.loader.sharded.torch."
        )
    if tf.executing_eagerly():  # In a graph, the optimizer is traced before a row changes.
        check_nearby_optimizers(layer.anchor)
