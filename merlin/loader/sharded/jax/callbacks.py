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
from merlin.loader.sharded.engine import SkippedRun

Action = Callable[[HostArray, int], None]
"""Is given the details, and the number of the calling device among those of its process."""


class SkippedSteps:
    """Counts on the host, since a `State` has no leaf for it."""

    def __init__(self) -> None:
        self._count = 0
        self._runs: dict[int, SkippedRun] = {}  # By device, since all must raise in the same step.

    @property
    def count(self) -> int:
        # JAX runs ahead of its devices. Every step that is under way has a scalar for a result.
        jax.block_until_ready([each for each in jax.live_arrays() if each.size <= 3])
        return self._count

    def add(self, step: HostArray, device: int) -> None:
        self._runs[device] = run = self._runs.get(device, SkippedRun()).after(int(step), device > 0)
        if device == 0:
            self._count += 1
        try:
            run.report()
        except Warning as error:  # If one device failed, the others would wait for it for ever.
            warnings.showwarning(error, type(error), __file__, 0)


@partial(jax.jit, static_argnums=(0, 1))
def tell_host(mesh: Any, action: Action, condition: Tensor, detail: Tensor) -> Tensor:
    """Have every device call `action` if `condition` holds. The result is 0, and must be used."""
    processes = [device.process_index for device in mesh.devices.flat]
    numbers = [processes[:place].count(process) for place, process in enumerate(processes)]

    def on_device(condition: Tensor, detail: Tensor) -> Tensor:
        device = jnp.asarray(numbers)[jax.lax.axis_index(mesh.axis_names)]
        bound = jax.custom_batching.sequential_vmap(partial(_CALL.bind, action=action))
        return bound(condition, detail, device)

    whole = PartitionSpec()
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return mapped(condition, detail)


def _call(condition: Tensor, detail: Tensor, device: Tensor, *, action: Action) -> Tensor:
    zero = np.int32(0)

    def on_host(detail: Tensor, device: Tensor) -> Any:
        action(np.asarray(detail), int(device))
        return zero

    # A pure callback, because one with an effect would take every step off JAX's fast path.
    return jax.lax.cond(
        condition, partial(jax.pure_callback, on_host, zero), lambda *_: zero, detail, device
    )


def _lower(context: Any, *arguments: Any, action: Action) -> Any:
    """`jax.export` refuses callbacks, so it gets none. Tracing cannot yet tell that apart."""
    exports = context.module_context.lowering_parameters.for_export
    function = (lambda *_: jnp.int32(0)) if exports else partial(_call, action=action)
    return mlir.lower_fun(function, multiple_results=False)(context, *arguments)


_CALL = Primitive("tell_host")
_CALL.def_impl(_call)
_CALL.def_abstract_eval(lambda condition, *_, action: condition.update(dtype=np.dtype(np.int32)))
mlir.register_lowering(_CALL, _lower)
