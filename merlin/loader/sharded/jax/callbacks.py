"""Lets a compiled step tell the host of a rare event. A step without one stays on its devices."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from merlin.loader.arrays import Tensor
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.engine import warn_of_skipped_step

Action = Callable[[HostArray], None]


class SkippedSteps:
    """Counts on the host, since a `State` has no leaf for it."""

    def __init__(self) -> None:
        self._count = 0

    @property
    def count(self) -> int:
        # JAX runs ahead of its devices. Every step that is under way has a scalar for a result.
        jax.block_until_ready([each for each in jax.live_arrays() if each.size <= 3])
        return self._count

    def add(self, _: HostArray) -> None:
        self._count += 1
        try:
            if self._count == 1:
                warn_of_skipped_step()
        except Warning as error:  # If one device failed, the others would wait for it for ever.
            warnings.showwarning(error, type(error), __file__, 0)


@partial(jax.jit, static_argnums=(0, 1, 2))
def tell_host(
    mesh: Any, action: Action, everywhere: bool, condition: Tensor, detail: Tensor
) -> Tensor:
    """Call `action(detail)` if `condition` holds. The result is 0, and must be used.

    One device of each process calls, or `everywhere` all do, as they must if `action` raises.
    """
    processes = [device.process_index for device in mesh.devices.flat]
    calls = everywhere | np.isin(range(mesh.size), np.unique(processes, return_index=True)[1])

    def on_device(condition: Tensor, detail: Tensor) -> Tensor:
        condition &= jnp.asarray(calls)[jax.lax.axis_index(mesh.axis_names)]
        bound = jax.custom_batching.sequential_vmap(partial(_CALL.bind, action=action))
        return bound(condition, detail)

    whole = PartitionSpec()
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return mapped(condition, detail)


def _call(condition: Tensor, detail: Tensor, *, action: Action) -> Tensor:
    zero = np.int32(0)

    def on_host(detail: Tensor) -> Any:
        action(np.asarray(detail))
        return zero

    # A pure callback, because one with an effect would take every step off JAX's fast path.
    return jax.lax.cond(
        condition, partial(jax.pure_callback, on_host, zero), lambda _: zero, detail
    )


def _lower(context: Any, *arguments: Any, action: Action) -> Any:
    """`jax.export` refuses callbacks, so it gets none. Tracing cannot yet tell that apart."""
    exports = context.module_context.lowering_parameters.for_export
    function = (lambda *_: jnp.int32(0)) if exports else partial(_call, action=action)
    return mlir.lower_fun(function, multiple_results=False)(context, *arguments)


_CALL = Primitive("tell_host")
_CALL.def_impl(_call)
_CALL.def_abstract_eval(lambda condition, _, action: condition.update(dtype=np.dtype(np.int32)))
mlir.register_lowering(_CALL, _lower)
