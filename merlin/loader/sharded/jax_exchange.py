"""The lookup and the sparse update of one table on a mesh.

Device `d` holds shard `d` of the table and slice `d` of the batch. Row numbers go all-to-all to
their owners; vectors come back, and gradients go out, the same way. Every intermediate has the
size of the routed buffers, and none that of the table.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from merlin.loader.arrays import Array
from merlin.loader.sharded.optimizers import Rule
from merlin.loader.sharded.routed import Routes


def by_rows(mesh: Any) -> Any:
    """The sharding that cuts an array's first axis over all of the mesh's devices."""
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


@partial(jax.jit, static_argnums=(0, 1))
def look_up(mesh: Any, num_rows: int, table: Array, routes: Routes) -> list[Array]:
    """The activations of each of `routes.spans`."""
    slice_rows, dim = -(-num_rows // mesh.size), table.shape[1]
    if not slice_rows * routes.width:
        return [jnp.zeros((num_rows, *span.shape, dim), table.dtype) for span in routes.spans]

    def on_device(shard: Array, rows: Array, bags: Array, weights: Array) -> list[Array]:
        vectors = _exchange(mesh, shard.at[_exchange(mesh, rows[0])].get(mode="clip"))
        pooled = jnp.zeros((slice_rows * routes.width, dim), shard.dtype)
        pooled = pooled.at[bags[0]].add(vectors * weights[0, ..., None], mode="drop")
        by_sample = pooled.reshape(slice_rows, routes.width, dim)
        return [
            by_sample[:, span.start : span.stop].reshape(slice_rows, *span.shape, dim)
            for span in routes.spans
        ]

    activations = _on_each_device(mesh, on_device, table, routes.rows, routes.bags, routes.weights)
    return [_with_rows(mesh, each, num_rows) for each in activations]


@partial(jax.jit, static_argnums=(0, 1))
def update(
    mesh: Any,
    rule: Rule,
    constants: Sequence[Array],
    arrays: Sequence[Array],
    routes: Routes,
    gradients: Sequence[Array],
) -> list[Array]:
    """The weights and slots after one update, given a gradient for each of `routes.spans`."""
    slice_rows, dim = -(-len(gradients[0]) // mesh.size), arrays[0].shape[1]
    if not slice_rows * routes.width:
        return list(arrays)

    def on_device(
        shards: Any, gradients: Any, rows: Array, bags: Array, weights: Array
    ) -> list[Array]:
        parts = [each.reshape(slice_rows, math.prod(each.shape[1:-1]), dim) for each in gradients]
        by_bag = jnp.concatenate(parts, axis=1, dtype=jnp.float32).reshape(-1, dim)
        terms = _exchange(mesh, by_bag.at[bags[0]].get(mode="clip") * weights[0, ..., None])
        touched, sums = _sum_by_row(_exchange(mesh, rows[0]), terms, len(shards[0]))
        weight, *slots = (shard.at[touched].get(mode="clip") for shard in shards)
        # Without the barrier, XLA reads a slot again while it writes another, and so copies it.
        new = jax.lax.optimization_barrier(rule(weight, sums, *slots, *constants))
        return [
            shard.at[touched].set(values, mode="drop", indices_are_sorted=True)
            for shard, values in zip(shards, new, strict=True)
        ]

    gradients = [_with_rows(mesh, each, slice_rows * mesh.size) for each in gradients]
    entries = routes.rows, routes.bags, routes.weights
    return _on_each_device(mesh, on_device, arrays, gradients, *entries)


def _exchange(mesh: Any, partitions: Array) -> Array:
    """Send `partitions[d]` to device `d`, and return what each device sent here."""
    return jax.lax.all_to_all(partitions, mesh.axis_names, 0, 0, tiled=True)


def _sum_by_row(rows: Array, terms: Array, height: int) -> tuple[Array, Array]:
    """The distinct rows, filled up with `height`, and the sum of each one's terms."""
    rows, terms = rows.ravel(), terms.reshape(rows.size, -1)
    rows, order = jax.lax.sort_key_val(rows, jnp.arange(len(rows)))
    groups = jnp.cumsum(jnp.diff(rows, prepend=rows[:1]) != 0)
    distinct = jnp.full_like(rows, height).at[groups].set(rows, indices_are_sorted=True)
    return distinct, jax.ops.segment_sum(terms[order], groups, len(rows), indices_are_sorted=True)


def _on_each_device(mesh: Any, function: Callable[..., Any], *arguments: Any) -> list[Array]:
    spec = by_rows(mesh).spec
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
    return list(mapped(*_reshard(arguments, by_rows(mesh))))


def _with_rows(mesh: Any, array: Array, rows: int) -> Array:
    """`array`, cut or padded to `rows`: for a batch that the devices do not divide."""
    if len(array) == rows:
        return array
    array = _reshard(array, NamedSharding(mesh, PartitionSpec()))[:rows]
    return jnp.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))


def _reshard(arrays: Any, sharding: Any) -> Any:
    """On a mesh of explicit axes nothing moves unasked. On others the compiler decides."""
    explicit = AxisType.Explicit in sharding.mesh.axis_types
    return jax.sharding.reshard(arrays, sharding) if explicit else arrays
