"""The lookup and the update of ids that were not sorted by shard. `exchange` does those that were.

Here the buffers of `Routes` are 1-D, and hold rows of the whole array and bags of the whole batch.
An unused entry has both past the end. The compiler has each device go through all the entries and
work on those that it holds, so the cost follows the batch, but does not fall with more devices.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from merlin.loader.arrays import Tensor
from merlin.loader.kernels.update import Rule
from merlin.loader.sharded.jax.exchange import Gradient, by_bag, by_rows, pooled, update_rows
from merlin.loader.sharded.routing.partitions import Routes


def look_up(mesh: Any, num_rows: int, table: Tensor, routes: Routes) -> list[Tensor]:
    vectors = table.at[routes.rows].get(mode="clip")
    return pooled(vectors * routes.weights[:, None], routes.bags, num_rows, routes)


def is_finite(mesh: Any, routes: Routes, gradients: Sequence[Tensor]) -> Tensor:
    finite = jnp.isfinite(by_bag(gradients)).all(axis=1)
    return finite.at[routes.bags].get(mode="fill", fill_value=True).all()


def update(
    mesh: Any,
    rule: Rule,
    constants: Sequence[Tensor],
    arrays: Sequence[Tensor],
    lookups: Sequence[Gradient],
    applies: Tensor,
) -> list[Tensor]:
    if not (lookups := [each for each in lookups if each[0].rows.size]):
        return list(arrays)
    rows = jnp.concatenate([routes.rows for routes, _ in lookups])
    terms = [
        by_bag(gradients).at[routes.bags].get(mode="clip") * routes.weights[:, None]
        for routes, gradients in lookups
    ]
    updated = update_rows(rule, constants, arrays, rows, jnp.concatenate(terms), applies)
    return list(jax.lax.with_sharding_constraint(updated, by_rows(mesh)))


def only(mesh: Any, routes: Routes, samples: Tensor, height: int) -> Routes:
    kept = samples.at[routes.bags // routes.width].get(mode="fill", fill_value=False)
    return replace(routes, rows=jnp.where(kept, routes.rows, mesh.size * height))
