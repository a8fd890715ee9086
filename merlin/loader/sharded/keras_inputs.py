"""Brings what the Keras layer is called with to routed tensors, eagerly or in a graph."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from merlin.loader.sharded.array_router import KEY_PREFIX, ArrayRouter, Entries
from merlin.loader.sharded.bags import ROW_MASK
from merlin.loader.sharded.router import Weights, routed_twice

_ENTRIES = Entries(
    rows=tf.TensorSpec([None], tf.int64),
    sizes=tf.TensorSpec([None], tf.int64),
    indices=tf.TensorSpec([None, 2], tf.int64),
    weights=tf.TensorSpec([None], tf.float32),
)


def routed_tensors(
    router: ArrayRouter, inputs: Mapping[str, Any], weights: Weights
) -> tuple[Mapping[str, Any], dict[str, Entries]]:
    """For each feature an empty tensor with its bags' shape, and for each table its entries."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must map feature names to tensors, got a {type(inputs)}.")
    if not any(key.startswith(KEY_PREFIX) for key in inputs):
        for name, entry in inputs.items():
            if isinstance(entry, Mapping) and router.key in entry:
                raise routed_twice(name)
        route = ArrayRouter.route if tf.executing_eagerly() else _route_in_graph
        inputs = route(router, inputs, weights)
    elif weights is not None:
        raise ValueError("Routed ids already hold their weights. Give those to preprocess.")
    elif router.key not in inputs:
        raise ValueError(
            "These ids were routed for other tables, features or shards. Call preprocess on the "
            "DistributedEmbedding that looks them up."
        )
    # Keras rebuilds a saved model by calling it on floats.
    return inputs["bags"], {
        name: Entries(
            *(tf.cast(parts[key], spec.dtype) for key, spec in _ENTRIES._asdict().items())
        )
        for name, parts in inputs[router.key].items()
    }


def _route_in_graph(router: ArrayRouter, inputs: Mapping[str, Any], weights: Weights) -> Any:
    specs = {
        "bags": {
            name: tf.TensorSpec([None, *_bag_shape(inputs, name, length), 0])
            for table in router.tables
            for name, length in table.features
        },
        router.key: {table.name: _ENTRIES._asdict() for table in router.tables},
    }
    named = {name: each for name, each in (weights or {}).items() if isinstance(each, str)}
    given = {name: each for name, each in (weights or {}).items() if tf.is_tensor(each)}
    if others := [
        k for k, v in (weights or {}).items() if v is not None and k not in named | given
    ]:
        raise TypeError(f"The weights for {others} must be tensors, or the names of inputs.")
    names = [*router.feature_names, *named.values(), ROW_MASK]
    parts = tuple(f"{name}__" for name in names)
    read = {key: each for key, each in inputs.items() if key in names or key.startswith(parts)}
    structure = tf.nest.map_structure(lambda _: None, (read, given))

    def route(*tensors: Any) -> Any:
        ids, weights = tf.nest.pack_sequence_as(structure, tensors)
        routed = router.route(ids, named | weights)
        return tf.nest.flatten({key: routed[key] for key in specs})

    flat = tf.nest.flatten(specs)
    results = tf.py_function(route, tf.nest.flatten((read, given)), [spec.dtype for spec in flat])
    shaped = map(tf.ensure_shape, map(tf.stop_gradient, results), [spec.shape for spec in flat])
    return tf.nest.pack_sequence_as(specs, list(shaped))


def _bag_shape(inputs: Mapping[str, Any], name: str, length: int | None) -> list[int | None]:
    """How one sample's bags are arranged, as far as is known before any ids are."""
    if f"{name}__values" in inputs:
        depth = sum(key.startswith(f"{name}__offsets") for key in inputs)
        axes = [None] * depth + list(inputs[f"{name}__values"].shape[1:])
    elif name in inputs:
        axes = list(inputs[name].shape[1:])
    else:
        raise ValueError(f"Feature {name!r} is not among the inputs {list(inputs)}.")
    return [length, *axes[1:-1]] if length else axes[:-1]
