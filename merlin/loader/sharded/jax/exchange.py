"""The lookup and the sparse update of one table on a mesh.

Device `d` holds shard `d` of the table and slice `d` of the batch. Row numbers go all-to-all to
their owners; vectors come back, and gradients go out, the same way. Every intermediate has the
size of the routed buffers, and none that of the table.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from merlin.loader.arrays import Tensor
from merlin.loader.kernels.update import Rule
from merlin.loader.sharded.routing.partitions import Routes

Gradient = tuple[Routes, Sequence[Tensor]]
"""What a lookup read of a table, and a gradient for each of its `spans`."""


def by_rows(mesh: Any) -> Any:
    """The sharding that cuts an array's first axis over all of the mesh's devices."""
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


@partial(jax.jit, static_argnums=(0, 1))
def look_up(mesh: Any, num_rows: int, table: Tensor, routes: Routes) -> list[Tensor]:
    """The activations of each of `routes.spans`."""
    slice_rows, dim = -(-num_rows // mesh.size), table.shape[1]
    if not slice_rows * routes.width:
        return [jnp.zeros((num_rows, *span.shape, dim), table.dtype) for span in routes.spans]

    def on_device(shard: Tensor, rows: Tensor, bags: Tensor, weights: Tensor) -> list[Tensor]:
        vectors = _exchange(mesh, shard.at[_exchange(mesh, rows[0])].get(mode="clip"))
        return pooled(vectors * weights[0, ..., None], bags[0], slice_rows, routes)

    activations = _on_each_device(mesh, on_device, table, routes.rows, routes.bags, routes.weights)
    return [_with_rows(mesh, each, num_rows) for each in activations]


@partial(jax.jit, static_argnums=0)
def is_finite(mesh: Any, routes: Routes, gradients: Sequence[Tensor]) -> Tensor:
    """Whether every gradient that reaches a row is, on all devices. An empty bag's reaches none."""
    slice_rows = -(-len(gradients[0]) // mesh.size)
    if not slice_rows * routes.width:
        return jnp.bool(True)

    def on_device(gradients: Any, bags: Tensor) -> Tensor:
        finite = jnp.isfinite(by_bag(gradients)).all(axis=1)
        own = finite.at[bags[0]].get(mode="fill", fill_value=True).all()
        return _exchange(mesh, jnp.full(mesh.size, own)).all()

    gradients = [_with_rows(mesh, each, slice_rows * mesh.size) for each in gradients]
    mapped = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=by_rows(mesh).spec,
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    return mapped(*_reshard((gradients, routes.bags), by_rows(mesh)))


@partial(jax.jit, static_argnums=(0, 1))
def update(
    mesh: Any,
    rule: Rule,
    constants: Sequence[Tensor],
    arrays: Sequence[Tensor],
    lookups: Sequence[Gradient],
    applies: Tensor,
) -> list[Tensor]:
    """The weights and slots after one update, from the gradients of all `lookups`."""

    def received(gradients: Any, rows: Tensor, bags: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        terms = by_bag(gradients).at[bags[0]].get(mode="clip") * weights[0, ..., None]
        return _exchange(mesh, rows[0]), _exchange(mesh, terms)

    def on_device(shards: Any, parts: Any, scalars: Any) -> list[Tensor]:
        fields = zip(*(received(*part) for part in parts), strict=True)
        (rows, terms), (constants, applies) = (jnp.concatenate(f, 1) for f in fields), scalars
        return update_rows(rule, constants, shards, rows, terms, applies)

    def padded(gradient: Tensor) -> Tensor:
        return _with_rows(mesh, gradient, -(-len(gradient) // mesh.size) * mesh.size)

    parts = [
        (list(map(padded, gradients)), routes.rows, routes.bags, routes.weights)
        for routes, gradients in lookups
        if len(gradients[0]) * routes.width
    ]
    if not parts:
        return list(arrays)
    return _on_each_device(mesh, on_device, arrays, parts, whole=[(constants, applies)])


def only(mesh: Any, routes: Routes, samples: Tensor, height: int) -> Routes:
    """Without the rows that other samples read. `height` is that of a shard."""
    starts = jnp.arange(mesh.size)[:, None, None] * -(-len(samples) // mesh.size)
    kept = samples.at[starts + routes.bags // routes.width].get(mode="fill", fill_value=False)
    return replace(routes, rows=jnp.where(kept, routes.rows, height))


def update_rows(
    rule: Rule,
    constants: Sequence[Tensor],
    arrays: Sequence[Tensor],
    rows: Tensor,
    terms: Tensor,
    applies: Tensor,
) -> list[Tensor]:
    """Sum the `terms` of each row, and apply `rule` to those. A row past the end is left out."""
    touched, sums = _sum_by_row(rows, terms, len(arrays[0]))
    weight, *slots = (array.at[touched].get(mode="clip") for array in arrays)
    # Without the barrier, XLA reads a slot again while it writes another, and so copies it.
    new = jax.lax.optimization_barrier(rule(weight, sums, *slots, *constants, xp=jnp))
    # A skipped step writes past the end. Choosing between two tables would read them whole.
    touched = jnp.where(applies, touched, len(arrays[0]))
    return [
        array.at[touched].set(values, mode="drop", indices_are_sorted=True)
        for array, values in zip(arrays, new, strict=True)
    ]


def pooled(terms: Tensor, bags: Tensor, num_rows: int, routes: Routes) -> list[Tensor]:
    """For each of `routes.spans`, the sums of its bags. A bag past the end is left out."""
    dim = terms.shape[-1]
    sums = jnp.zeros((num_rows * routes.width, dim), terms.dtype).at[bags].add(terms, mode="drop")
    by_sample = sums.reshape(num_rows, routes.width, dim)
    return [
        by_sample[:, span.start : span.stop].reshape(num_rows, *span.shape, dim)
        for span in routes.spans
    ]


def by_bag(gradients: Sequence[Tensor]) -> Tensor:
    """The gradients of a table's features, side by side as their bags are."""
    rows, dim = len(gradients[0]), gradients[0].shape[-1]
    parts = [each.reshape(rows, math.prod(each.shape[1:-1]), dim) for each in gradients]
    return jnp.concatenate(parts, axis=1, dtype=jnp.float32).reshape(-1, dim)


def _exchange(mesh: Any, partitions: Tensor) -> Tensor:
    """Send `partitions[d]` to device `d`, and return what each device sent here."""
    return jax.lax.all_to_all(partitions, mesh.axis_names, 0, 0, tiled=True)


def _sum_by_row(rows: Tensor, terms: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """The distinct rows, filled up with `height`, and the sum of each one's terms."""
    rows, terms = rows.ravel(), terms.reshape(rows.size, -1)
    rows, order = jax.lax.sort_key_val(rows, jnp.arange(len(rows)))
    groups = jnp.cumsum(jnp.diff(rows, prepend=rows[:1]) != 0)
    distinct = jnp.full_like(rows, height).at[groups].set(rows, indices_are_sorted=True)
    return distinct, jax.ops.segment_sum(terms[order], groups, len(rows), indices_are_sorted=True)


def _on_each_device(
    mesh: Any, function: Callable[..., Any], *cut: Any, whole: Sequence[Any] = ()
) -> list[Tensor]:
    """Each device gets its rows of the arguments in `cut`, and then all of those in `whole`."""
    spec = by_rows(mesh).spec
    specs = (spec,) * len(cut) + (PartitionSpec(),) * len(whole)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=spec)
    return list(mapped(*_reshard(cut, by_rows(mesh)), *whole))


def _with_rows(mesh: Any, array: Tensor, rows: int) -> Tensor:
    """`array`, cut or padded to `rows`: for a batch that the devices do not divide."""
    if len(array) == rows:
        return array
    array = _reshard(array, NamedSharding(mesh, PartitionSpec()))[:rows]
    return jnp.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))


def _reshard(arrays: Any, sharding: Any) -> Any:
    """On a mesh of explicit axes nothing moves unasked. On others the compiler decides."""
    explicit = AxisType.Explicit in sharding.mesh.axis_types
    return jax.sharding.reshard(arrays, sharding) if explicit else arrays
