"""What Keras keeps of the layer in a saved model: its arguments as JSON, and its variables."""

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from numbers import Real
from typing import Any

import keras
import numpy as np
import pyarrow as pa

from merlin.loader.arrays import to_numpy
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.configs import CUT_OF_VERSION_0_1, FeatureConfig, TableConfig
from merlin.loader.sharded.keras.tables import Tables
from merlin.loader.sharded.layouts import Layout, intersect, positions
from merlin.loader.sharded.optimizers import FTRL, SGD, Adagrad, Adam, Optimizer
from merlin.loader.sharded.placement import PlacedTable, Placement, Rows

_OPTIMIZERS = {kind.__name__: kind for kind in (SGD, Adagrad, Adam, FTRL)}


def write_features(features: Sequence[FeatureConfig]) -> dict[str, Any]:
    tables = {each.table.name: _write_table(each.table) for each in features}
    return {
        "tables": list(tables.values()),
        "features": [_fields(each) | {"table": each.table.name} for each in features],
    }


def read_features(config: dict[str, Any]) -> list[FeatureConfig]:
    tables = {each["name"]: _read_table(each) for each in config["tables"]}
    features = (CUT_OF_VERSION_0_1 | each for each in config["features"])
    return [FeatureConfig(**each | {"table": tables[each["table"]]}) for each in features]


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


def write_variables(store: Any, stored: Placement, tables: Tables) -> None:
    """Write `tables` in the layout of `stored`, whichever they have themselves."""
    for key, value in _identity(stored).items():
        store[key] = value
    if digests := stored.id_digests:
        store["ids"] = np.frombuffer(json.dumps(digests).encode(), np.uint8)
    store["step"] = np.array(tables.step, np.int64)
    for (name, array_name), keys in _keys(stored).items():
        table, own = stored.table(name), tables.placement.table(name)
        held = tables.shards(own, array_name)
        for shard, key in keys.items():
            values = np.empty(table.shape_of(shard, array_name), np.float32)
            for places, rows in _rows(table.layout.rows(shard), own.layout, held):
                values[places] = rows
            store[key] = values


def read_variables(store: Any, stored: Placement, tables: Tables, owner: str) -> None:
    identity, keys, found = _identity(stored), _keys(stored), set(store.keys())
    shapes = {
        key: stored.table(name).shape_of(shard, array_name)
        for (name, array_name), own in keys.items()
        for shard, key in own.items()
    }
    remedy = "save_tables and load_tables"
    digests = json.loads(np.asarray(store["ids"]).tobytes()) if "ids" in found else {}
    stored.check_ids(digests, owner, remedy)
    if (
        found - {"ids"} != {*identity, *shapes, "step"}
        or not all(np.array_equal(store[key], value) for key, value in identity.items())
        or any(store[key].shape != shape for key, shape in shapes.items())
    ):
        raise ValueError(
            f"{owner} was saved with other tables, shards, layouts or optimizers, or in another "
            f"order. Move the tables with {remedy}."
        )

    def read(table: PlacedTable, array_name: str, shard: int) -> Iterator[Rows]:
        held = {number: store[key] for number, key in keys[table.name, array_name].items()}
        return _rows(table.layout.rows(shard), stored.table(table.name).layout, held)

    for name, array_name in keys:
        tables.fill(tables.placement.table(name), array_name, read)
    tables.step = int(np.asarray(store["step"]))


def _keys(stored: Placement) -> dict[tuple[str, str], dict[int, str]]:
    """For each table and array, the key of each shard."""
    return {
        (table.name, name): {shard: f"{number}.{name}.{shard}" for shard in table.layout.owners}
        for number, table in enumerate(stored.tables.values())
        for name in table.array_names
    }


def _identity(stored: Placement) -> dict[str, HostArray]:
    """Other tables or layouts can have the same shapes, and would load as the wrong rows."""
    held = [one.layout.rows(shard) for one in stored.tables.values() for shard in one.layout.owners]
    return {
        "names": np.frombuffer("\0".join(stored.tables).encode(), np.uint8),
        "layout": np.array([(rows.start, rows.stop, rows.step) for rows in held], np.int64),
    }


def _rows(wanted: range, layout: Layout, shards: Mapping[int, Any]) -> Iterator[Rows]:
    """The `wanted` rows of a table, from its shards in another layout, or in the same."""
    for shard, array in shards.items():
        if shared := intersect(wanted, held := layout.rows(shard)):
            yield positions(shared, wanted), to_numpy(array[positions(shared, held)])


def _write_table(table: TableConfig) -> dict[str, Any]:
    # An array or a function is left out: the saved variables replace what it gave.
    initializer = float(table.initializer) if isinstance(table.initializer, Real) else None
    ids = None if table.ids is None else _write_ids(table.ids)
    optimizer = write_optimizer(table.optimizer)
    return _fields(table) | {"ids": ids, "initializer": initializer, "optimizer": optimizer}


def _read_table(config: dict[str, Any]) -> TableConfig:
    text, optimizer = config.get("ids"), read_optimizer(config["optimizer"])
    ids = None if text is None else pa.ipc.open_stream(base64.b64decode(text)).read_all()["id"]
    arguments: dict[str, Any] = config | {"ids": ids, "optimizer": optimizer}
    return TableConfig(**arguments)


def _write_ids(ids: HostArray | pa.Array) -> str:
    """An Arrow stream in base 64. Keras would go through a list one id at a time."""
    table, sink = pa.table({"id": ids}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return base64.b64encode(sink.getvalue()).decode()


def _fields(config: Any) -> dict[str, Any]:
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    return {
        key: each.item() if isinstance(each, np.generic) else each for key, each in values.items()
    }
