"""Makes JAX arrays, and never lets JAX narrow an integer unchecked."""

import copyreg
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array, Strings
from merlin.loader.columns import ListColumn
from merlin.loader.frameworks.jax_transfer import fitted, transfer
from merlin.loader.kernels import memory
from merlin.loader.kernels.memory import HostArray
from merlin.loader.schema import Schema


@dataclass(frozen=True)
class JaxArrays:
    """With no `sharding`, arrays go to JAX's default device and are not committed to it."""

    sharding: Any

    @classmethod
    def on(cls, device: Any) -> Self:
        if device is None or isinstance(device, jax.sharding.Sharding):
            return cls(device)
        if isinstance(device, str):
            device = jax.local_devices(backend=device)[0]
        if not isinstance(device, jax.Device):
            raise TypeError(
                f"device must be a jax.Device, a Sharding or a platform's name, got {device!r}."
            )
        return cls(jax.sharding.SingleDeviceSharding(device))

    def converter(self, name: str, array: Array) -> Callable[[Array], Any]:
        if isinstance(array, Strings):
            return arrays.to_numpy
        if arrays.jax.owns(array):
            return self._move
        put = transfer(self.sharding)
        if isinstance(array, np.ndarray) and array.itemsize < 8:
            return put
        return partial(_narrow_and_put, name, put)

    def ragged(self, column: ListColumn) -> Any:
        return column

    def _move(self, array: Array) -> Any:
        if self.sharding is None:
            return array
        if not self.sharding.is_fully_addressable:
            return transfer(self.sharding)(np.asarray(array))
        return jax.device_put(array, fitted(self.sharding, array.ndim))


def check_sharding(sharding: Any, schema: Schema, rows: int, whole_batches: bool) -> None:
    """Raise unless every batch of `schema` can be split as `sharding` says."""
    if not whole_batches:
        raise ValueError("A Sharding needs batches of one size. Pass pad_last or drop_last.")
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


def _narrow_and_put(name: str, put: Callable[[HostArray], Any], array: Array) -> Any:
    wide = arrays.to_numpy(array)
    dtype = jax.dtypes.canonicalize_dtype(wide.dtype)
    if dtype == wide.dtype:
        return put(wide)
    narrow = memory.empty(wide.shape, dtype)
    np.copyto(narrow, wide, casting="unsafe")
    if dtype.kind in "iu" and (lost := narrow != wide).any():
        raise OverflowError(
            f"Column {name!r} holds {wide[lost][0]}, which does not fit {dtype}, and JAX is in "
            "32-bit mode. Call jax.config.update('jax_enable_x64', True), or map the ids to "
            "smaller ones with Categorify or HashBucket, or leave the column out."
        )
    return put(narrow)


def _find_device(platform: str, number: int) -> Any:
    return next(device for device in jax.devices(platform) if device.id == number)


# JAX cannot pickle a device, and so neither a sharding nor a loader that holds one.
copyreg.pickle(jax.Device, lambda device: (_find_device, (device.platform, device.id)))
