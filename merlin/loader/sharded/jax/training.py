"""One step's updates of several tables, which are all made or all skipped."""

from collections.abc import Mapping, Sequence
from functools import reduce
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp

from merlin.loader.arrays import Tensor
from merlin.loader.sharded.jax import exchange
from merlin.loader.sharded.jax.arrays import TableArrays
from merlin.loader.sharded.jax.callbacks import SkippedSteps, tell_host
from merlin.loader.sharded.placement import PlacedTable
from merlin.loader.sharded.routing.partitions import Routes


class Update(NamedTuple):
    """A table, its weights and slots in the optimizer's order, and what a batch read of it."""

    table: PlacedTable
    arrays: dict[str, Tensor]
    routes: Routes


def apply(
    mesh: Any,
    updates: Sequence[Update],
    gradients: Mapping[str, Any],
    step: Tensor,
    skipped: SkippedSteps,
    method: ModuleType = exchange,
) -> tuple[TableArrays, Tensor]:
    """The new arrays of these tables, and 1, or 0 if the step was skipped.

    `method` has the `is_finite` and `update` that suit the routes.
    """
    work = [
        (*update, [jnp.asarray(gradients[span.feature]) for span in update.routes.spans])
        for update in updates
    ]
    checks = (method.is_finite(mesh, routes, own) for _, _, routes, own in work)
    finite, tables = reduce(jnp.logical_and, checks, jnp.bool(True)), {}
    for table, arrays, routes, own in work:
        assert table.optimizer
        rule, numbers = table.optimizer.formula(step)
        constants = [jnp.asarray(each, jnp.float32) for each in numbers]
        new = method.update(mesh, rule, constants, list(arrays.values()), routes, own, finite)
        tables[table.name] = dict(zip(arrays, new, strict=True))
    return tables, finite + tell_host(mesh, skipped.add, ~finite, step)
