"""Features, tables and optimizers as the JSON that Keras keeps with a saved model."""

from collections.abc import Sequence
from dataclasses import fields
from numbers import Real
from typing import Any

import keras
import numpy as np

from merlin.loader.sharded.configs import FeatureConfig, TableConfig
from merlin.loader.sharded.optimizers import FTRL, SGD, Adagrad, Adam, Optimizer

_OPTIMIZERS = {kind.__name__: kind for kind in (SGD, Adagrad, Adam, FTRL)}


def write_features(features: Sequence[FeatureConfig]) -> dict[str, Any]:
    tables = {each.table.name: _write_table(each.table) for each in features}
    return {
        "tables": list(tables.values()),
        "features": [_fields(each) | {"table": each.table.name} for each in features],
    }


def read_features(config: dict[str, Any]) -> list[FeatureConfig]:
    tables = {
        each["name"]: TableConfig(**each | {"optimizer": read_optimizer(each["optimizer"])})
        for each in config["tables"]
    }
    return [FeatureConfig(**each | {"table": tables[each["table"]]}) for each in config["features"]]


def write_optimizer(optimizer: Optimizer | None) -> dict[str, Any] | None:
    if optimizer is None:
        return None
    config = _fields(optimizer)
    rate = keras.saving.serialize_keras_object(config["learning_rate"])
    return config | {"kind": type(optimizer).__name__, "learning_rate": rate}


def read_optimizer(config: dict[str, Any] | None) -> Optimizer | None:
    if config is None:
        return None
    options = config | {
        "learning_rate": keras.saving.deserialize_keras_object(config["learning_rate"])
    }
    return _OPTIMIZERS[options.pop("kind")](**options)


def _write_table(table: TableConfig) -> dict[str, Any]:
    # An array or a function is left out: the saved variables replace what it gave.
    initializer = float(table.initializer) if isinstance(table.initializer, Real) else None
    optimizer = write_optimizer(table.optimizer)
    return _fields(table) | {"initializer": initializer, "optimizer": optimizer}


def _fields(config: Any) -> dict[str, Any]:
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    return {
        key: each.item() if isinstance(each, np.generic) else each for key, each in values.items()
    }
