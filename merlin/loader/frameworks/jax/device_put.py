"""Puts host arrays on JAX's devices.

`jax.device_put` spends ten times as long in Python as the transfer takes. So we call the function
beneath it, which is private to JAX, provided that it passes a trial.
"""

import importlib
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import jax
import numpy as np

from merlin.loader.kernels.memory import HostArray

# JAX 0.12 deprecates the class, and 0.7 lacks the function.
single_device_sharding: Callable[[Any], Any] = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)


def put_function(sharding: Any) -> Callable[[HostArray], Any]:
    """Like `jax.device_put`, for arrays of a type that JAX keeps and of this process's rows."""
    if sharding is not None and not sharding.is_fully_addressable:
        return partial(_assemble, sharding)
    if (put := _direct_put()) is None:
        return partial(_public_put, sharding)
    if sharding is None:
        return _on_one_device(put, _default_sharding(jax.config.jax_default_device), False)
    if sharding == single_device_sharding(next(iter(sharding.device_set))):
        return _on_one_device(put, sharding, True)
    if _splits_right(put, sharding):
        return partial(_split, put, sharding)
    return partial(_public_put, sharding)


def fitted(sharding: Any, rank: int) -> Any:
    """`sharding` without the axes that an array of this rank lacks."""
    if isinstance(sharding, jax.sharding.NamedSharding) and len(sharding.spec) > rank:
        return sharding.update(spec=jax.sharding.PartitionSpec(*sharding.spec[:rank]))
    return sharding


def _public_put(sharding: Any, array: HostArray) -> Any:
    return jax.device_put(array, fitted(sharding, array.ndim))


def _assemble(sharding: Any, array: HostArray) -> Any:
    return jax.make_array_from_process_local_data(fitted(sharding, array.ndim), array)


@cache
def _direct_put() -> Any:
    try:
        put = importlib.import_module("jaxlib.xla_client").batched_device_put
        for committed in (False, True):
            # On the CPU, since the first array on a GPU reserves most of its memory.
            on_cpu = _on_one_device(put, _default_sharding("cpu"), committed)
            trial = on_cpu(np.arange(3, dtype=np.int32))
            if trial.tolist() != [0, 1, 2] or trial.committed != committed:
                return None
    except Exception:
        return None
    return put


@cache
def _splits_right(put: Any, sharding: Any) -> bool:
    """Parts that went to the wrong devices would reorder rows without an error."""
    rows = np.arange(len(sharding.device_set), dtype=np.int32)
    try:
        return np.array_equal(_split(put, sharding, rows), rows)
    except Exception:
        return False


@cache
def _default_sharding(default: Any) -> Any:
    device = default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    return single_device_sharding(device)


@cache
def _on_one_device(put: Any, sharding: Any, committed: bool) -> Callable[[HostArray], Any]:
    devices = list(sharding.device_set)
    type_of = lru_cache(256)(jax.core.ShapedArray)
    return lambda array: put(
        type_of(array.shape, array.dtype), sharding, [array], devices, committed
    )


def _split(put: Any, sharding: Any, array: HostArray) -> Any:
    abstract, sharding, devices, parts = _recipe(sharding, array.shape, array.dtype)
    return put(abstract, sharding, [array[part] for part in parts], devices, True)


@lru_cache(256)
def _recipe(sharding: Any, shape: tuple[int, ...], dtype: Any) -> tuple[Any, ...]:
    """How JAX itself lays out such an array."""
    model = _public_put(sharding, np.zeros(shape, dtype))
    shards = model.addressable_shards
    devices, parts = [shard.device for shard in shards], [shard.index for shard in shards]
    return jax.typeof(model), model.sharding, devices, parts
