"""Makes JAX arrays, and never lets JAX narrow an integer unchecked."""

import copyreg
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.dlpack
import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array, Strings
from merlin.loader.arrays.device import device_of, dtype_of, is_device_array
from merlin.loader.arrays.libraries import JAX
from merlin.loader.columns import ListColumn
from merlin.loader.frameworks.jax.device_put import fitted, put_function, single_device_sharding
from merlin.loader.kernels import memory
from merlin.loader.kernels.memory import HostArray
from merlin.loader.schema import Schema


@dataclass(frozen=True)
class JaxTensors:
    """With no `sharding`, arrays go to JAX's default device and are not committed to it."""

    sharding: Any
    raw_ids: frozenset[str] = frozenset()  # Columns that stay on the host if JAX would narrow them.

    @classmethod
    def on(cls, device: Any) -> Self:
        if device is None or isinstance(device, jax.sharding.Sharding):
            return cls(device)
        if isinstance(device, str | int):
            device = _named_device(device)
        if not isinstance(device, jax.Device):
            raise TypeError(
                f"device must be a jax.Device, a Sharding or a platform's name, got {device!r}."
            )
        return cls(single_device_sharding(device))

    @property
    def is_one_gpu(self) -> bool:
        devices = () if self.sharding is None else self.sharding.device_set
        return [device.platform for device in devices] == ["gpu"]

    def converter(self, name: str, array: Array) -> Callable[[Array], Any]:
        if isinstance(array, Strings):
            return arrays.to_numpy
        if JAX.owns(array):
            return self._move
        if name in self.raw_ids and is_too_wide(dtype_of(array)):
            return arrays.to_numpy
        if is_device_array(array):
            return partial(self._from_device, name)
        put = put_function(self.sharding)
        if isinstance(array, np.ndarray) and array.itemsize < 8:
            return put
        return partial(_narrow_and_put, name, put)

    def ragged(self, column: ListColumn) -> Any:
        return column

    def _from_device(self, name: str, array: Array) -> Any:
        """A copy, since CuPy would use its memory again while the training step reads it."""
        device, wide = device_of(array), dtype_of(array)
        dtype, narrow = jax.dtypes.canonicalize_dtype(wide), array
        with device.active() as xp:
            if dtype != wide:
                narrow = device.cast(array, dtype)
                if dtype.kind in "iu" and bool(xp.any(device.cast(narrow, wide) != array)):
                    return _narrow_and_put(name, put_function(self.sharding), array)  # Raises.
            device.finish()
            borrowed = jax.dlpack.from_dlpack(narrow)
        sharding = fitted(self.sharding, borrowed.ndim)
        return jax.device_put(borrowed, sharding, may_alias=False).block_until_ready()

    def _move(self, array: Array) -> Any:
        if self.sharding is None:
            return array
        if not self.sharding.is_fully_addressable:
            return put_function(self.sharding)(np.asarray(array))
        return jax.device_put(array, fitted(self.sharding, array.ndim))


def is_too_wide(dtype: np.dtype[Any]) -> bool:
    return bool(jax.dtypes.canonicalize_dtype(dtype) != dtype)


def check_sharding(sharding: Any, schema: Schema, rows: int, whole_batches: bool) -> None:
    """Raise unless every batch of `schema` can be split as `sharding` says."""
    if not whole_batches:
        raise ValueError(
            "A Sharding needs batches of one size. Pass pad_last or drop_last. "
            "With max_tokens, only pad_last does that."
        )
    for column in schema:
        if column.is_ragged:
            raise ValueError(
                f"A Sharding needs dense columns, but {column.name!r} is ragged. Add Padding to "
                "transforms=, or leave the column out."
            )
        shape = (rows, *column.shape[1:])
        try:
            fitted(sharding, len(shape)).shard_shape(shape)
        except Exception as error:  # Its type differs between versions of JAX.
            raise ValueError(
                f"Column {column.name!r} comes in batches of shape {shape}, which {sharding} "
                "cannot split evenly. Change batch_size or the sharding."
            ) from error


def device_holding(name: str) -> Any:
    """JAX's device for where the data is. `"cuda:1"` is CUDA's number, not a place in a list."""
    platform, _, number = name.partition(":")
    for device in _local_devices(platform):
        if device.local_hardware_id == int(number or 0):
            return device
    raise ValueError(
        f"The data is on {name}, but JAX has only {', '.join(map(str, jax.local_devices()))}. Put "
        "the data on one of those, or pass device='cpu'."
    )


def _local_devices(platform: str) -> list[Any]:
    try:
        return list(jax.local_devices(backend=platform.lower()))
    except RuntimeError:
        return []


def _named_device(name: str | int) -> Any:
    """From a platform's name, `"platform:number"`, or a GPU's number."""
    platform, _, number = (f"gpu:{name}" if isinstance(name, int) else name).partition(":")
    devices = _local_devices(platform)
    if not (number or "0").isdecimal() or int(number or 0) >= len(devices):
        raise ValueError(
            f"JAX has no device {name!r}. It has {', '.join(map(str, jax.local_devices()))}."
        )
    return devices[int(number or 0)]


def _narrow_and_put(name: str, put: Callable[[HostArray], Any], array: Array) -> Any:
    return put(narrowed(name, arrays.to_numpy(array)))


def narrowed(name: str, wide: HostArray) -> HostArray:
    """The values of the column `name` in the type that JAX would give them, if they fit it."""
    dtype = jax.dtypes.canonicalize_dtype(wide.dtype)
    if dtype == wide.dtype:
        return wide
    narrow = memory.empty(wide.shape, dtype)
    np.copyto(narrow, wide, casting="unsafe")
    if dtype.kind in "iu" and (lost := narrow != wide).any():
        raise OverflowError(
            f"Column {name!r} holds {wide[lost][0]}, which does not fit {dtype}, and JAX is in "
            "32-bit mode. Call jax.config.update('jax_enable_x64', True), or map the ids to "
            "smaller ones with Categorify or HashBucket, or leave the column out."
        )
    return narrow


def _find_device(platform: str, number: int) -> Any:
    return next(device for device in jax.devices(platform) if device.id == number)


# JAX cannot pickle a device, and so neither a sharding nor a loader that holds one.
copyreg.pickle(jax.Device, lambda device: (_find_device, (device.platform, device.id)))
