"""A table's weights or slot as one JAX array: its shards one after another, all of one height."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from merlin.loader.arrays import Tensor
from merlin.loader.sharded import checkpoint
from merlin.loader.sharded.checkpoint import Checkpoint, Folder
from merlin.loader.sharded.configs import FeatureConfig, TableConfig
from merlin.loader.sharded.jax import hosts
from merlin.loader.sharded.jax.exchange import by_rows
from merlin.loader.sharded.live_table import StackedTable
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.placement import PlacedTable, Placement, RowValues
from merlin.loader.sharded.routing.router import Router

TableArrays = dict[str, dict[str, Tensor]]
"""By table, its weights and slots by name."""


def place(
    mesh: Any,
    features: Iterable[FeatureConfig],
    optimizer: Optimizer | None,
    seed: int,
    allow_id_dropping: bool,
    router_type: type[Router] = Router,
) -> Placement:
    """The tables, with a shard on each device of `mesh`."""
    given = Placement(features, None, shards=1)
    configs = {name: _row_wise(table.config) for name, table in given.tables.items()}
    placement = Placement(
        [replace(each, table=configs[each.table.name]) for each in given.features],
        optimizer,
        mesh.size,
        seed,
        allow_id_dropping,
        slices=len(mesh.local_devices),
        padded=True,
        router_type=router_type,
    )
    for table in placement.tables.values():
        if table.optimizer and callable(schedule := table.optimizer.learning_rate):
            # A traced rate cannot be checked, so check the first, where a warm-up gives 0.
            replace(table.optimizer, learning_rate=float(schedule(jax.numpy.int32(0))))
        if table.layout.height >= 2**31:
            raise ValueError(
                f"Table {table.name!r} would have 2**31 rows or more on each device. Use a "
                "larger mesh, or split the table."
            )
        if mesh.is_multi_process and table.config.max_ids_per_partition is None:
            raise ValueError(
                f"Table {table.name!r} needs max_ids_per_partition, so that the buffers of all "
                "processes have one shape."
            )
    return placement


def shape_of(table: PlacedTable, array_name: str) -> tuple[int, int]:
    return table.layout.shards * table.layout.height, table.width(array_name)


def filled(
    mesh: Any, table: PlacedTable, array_name: str, source: RowValues, old: Tensor | None = None
) -> Tensor:
    """A new array with the rows of `source`, and the others of `old`. Made a shard at a time."""
    shape = table.layout.height, table.width(array_name)
    kept = {} if old is None else dict(hosts.local_shards(mesh, old))

    def block(shard: int, device: Any) -> Tensor:
        values = np.array(kept[shard]) if kept else np.zeros(shape, np.float32)
        table.fill(values, array_name, shard, source)
        # A CPU device may alias the host's memory, which a step could then not reuse.
        # `copy()` would be compiled for each shape on each device.
        placed = jax.device_put(values, device)
        return jax.device_put(placed, device, may_alias=False).block_until_ready()

    blocks = [block(*each) for each in hosts.local_devices(mesh).items()]
    return jax.make_array_from_single_device_arrays(
        shape_of(table, array_name), by_rows(mesh), blocks
    )


def all_shards(mesh: Any, table: PlacedTable, array: Tensor) -> dict[int, Tensor]:
    if mesh.is_multi_process:
        raise ValueError(
            f"Other processes hold parts of table {table.name!r}. Save it, and load that "
            "checkpoint in one process."
        )
    return dict(hosts.local_shards(mesh, array))


def save(
    mesh: Any,
    placement: Placement,
    folder: Folder,
    step: int,
    arrays: TableArrays,
    keep: int | None,
) -> None:
    pieces = (
        (table, array_name, shard, block)
        for table in placement.tables.values()
        for array_name, array in arrays[table.name].items()
        for shard, block in hosts.local_shards(mesh, array)
    )
    leader = 0 in hosts.local_devices(mesh)
    checkpoint.save(folder, placement, step, pieces, keep=keep, leader=leader, **_as_one(mesh))


def open_checkpoint(
    mesh: Any, placement: Placement, folder: Folder, options: Mapping[str, Any]
) -> Checkpoint:
    """Each process checks the files that it reads, and all raise if one finds a fault."""
    shards = hosts.local_devices(mesh)
    return checkpoint.open_together(folder, placement, shards=shards, **_as_one(mesh), **options)


def _as_one(mesh: Any) -> dict[str, Any]:
    return {"together": partial(hosts.together, mesh), "gather": partial(hosts.gather, mesh)}


def _row_wise(config: TableConfig) -> TableConfig:
    """An array's blocks are equal, so a table kept whole would take its size on every device."""
    config = copy.copy(config)  # `replace` would index the ids again.
    vars(config)["sharding"] = "div" if config.sharding == "div" else "mod"
    return config


def live(table: PlacedTable, current: Callable[[], Tensor]) -> StackedTable:
    """The table whose weights are `current()`, for `EmbeddingOperator`."""
    starts = np.arange(table.layout.shards) * table.layout.height
    return StackedTable(table.layout, table.dim, starts, current, ids=table.ids)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
