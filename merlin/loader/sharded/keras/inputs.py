"""Tells routed inputs from plain ones, and what shapes either will give."""

from collections.abc import Mapping
from typing import Any

import keras

from merlin.loader.columns.flat import ROW_MASK, flat_names
from merlin.loader.sharded.keras.tables import is_exporting
from merlin.loader.sharded.routing.array_router import KEY_PREFIX, ArrayRouter
from merlin.loader.sharded.routing.router import Features, Weights, check_routed_for, routed_twice


def is_routed(inputs: Mapping[str, Any]) -> bool:
    return any(key.startswith(KEY_PREFIX) for key in inputs)


def may_hold_filler(inputs: Mapping[str, Any]) -> bool:
    """`fit` keeps the mask of `pad_last` from the model. Only a gradient of 0 shows filler."""
    return not is_routed(inputs) and ROW_MASK not in inputs


def is_placeholder(inputs: Mapping[str, Any]) -> bool:
    """Keras rebuilds a saved model on floats, shaped as on the devices that it was saved from."""
    routed = (entry for key, entry in inputs.items() if key.startswith(KEY_PREFIX))
    rows = [buffers["rows"] for tables in routed for buffers in tables.values()]
    return bool(rows) and keras.backend.is_float_dtype(rows[0].dtype) and not is_exporting()


def checked_features(
    router: ArrayRouter, inputs: Mapping[str, Any], weights: Weights, features: Features
) -> list[str]:
    """The names of the features to look up. Raises unless the arguments of a call agree."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must map feature names to tensors, got a {type(inputs)}.")
    names = router.select(features)
    if not is_routed(inputs):
        for name, entry in inputs.items():
            if isinstance(entry, Mapping) and router.key in entry:
                raise routed_twice(name)
        if unknown := [name for name in weights or () if name not in router.feature_names]:
            raise ValueError(f"There are weights for {unknown}, not among {router.feature_names}.")
        return names
    if weights is not None:
        raise ValueError("Routed ids already hold their weights. Give those to preprocess.")
    if router.key not in inputs and not is_placeholder(inputs):
        raise ValueError(
            "These ids were routed for other tables, features or shards. Call preprocess on the "
            "DistributedEmbedding that looks them up."
        )
    routed = list(inputs["bags"])
    if features is not None:
        check_routed_for(names, routed)
    return [name for name in names if name in routed]


def bag_shape(inputs: Mapping[str, Any], name: str, length: int | None) -> list[int | None]:
    """How one sample's bags are arranged, as far as is known before any ids are."""
    if is_routed(inputs):
        return list(inputs["bags"][name].shape[1:-1])
    values, offsets = find(inputs, name)
    axes = [None] * len(offsets) + list(values.shape[1:])
    return [length, *axes[1:-1]] if length else axes[:-1]


def find(inputs: Mapping[str, Any], name: str) -> tuple[Any, list[Any]]:
    """An input's values, and if it is a flat list, its offsets from the outermost level in."""
    if f"{name}__values" not in inputs:
        if name not in inputs:
            raise ValueError(f"{name!r} is not among the inputs {list(inputs)}.")
        return inputs[name], []
    depth = max(1, sum(key.startswith(f"{name}__offsets") for key in inputs))
    values, *offsets = (find(inputs, key)[0] for key in flat_names(name, depth))
    return values, offsets
