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
    """A table, its weights and slots in the optimizer's order, and the gradients of its lookups.

    `method` has the `is_finite` and `update` that suit their routes.
    """

    table: PlacedTable
    arrays: dict[str, Tensor]
    lookups: Sequence[exchange.Gradient]
    method: ModuleType = exchange


def gradient_of(routes: Routes, gradients: Mapping[str, Any]) -> exchange.Gradient:
    return routes, [jnp.asarray(gradients[span.feature]) for span in routes.spans]


def apply(
    mesh: Any, updates: Sequence[Update], step: Tensor, skipped: SkippedSteps
) -> tuple[TableArrays, Tensor]:
    """The new arrays of these tables, and 1, or 0 if the step was skipped."""
    checks = (one.method.is_finite(mesh, *lookup) for one in updates for lookup in one.lookups)
    finite, tables = reduce(jnp.logical_and, checks, jnp.bool(True)), {}
    for table, arrays, lookups, method in updates:
        assert table.optimizer
        rule, numbers = table.optimizer.formula(step)
        constants = [jnp.asarray(each, jnp.float32) for each in numbers]
        new = method.update(mesh, rule, constants, list(arrays.values()), lookups, finite)
        tables[table.name] = dict(zip(arrays, new, strict=True))
    return tables, finite + tell_host(mesh, skipped.add, ~finite, step)
