"""Makes TensorFlow tensors, without a copy where that is safe."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import tensorflow as tf

from merlin.loader import arrays
from merlin.loader.arrays import Array, Strings, Values
from merlin.loader.arrays.device import device_of, is_device_array
from merlin.loader.arrays.libraries import TENSORFLOW
from merlin.loader.columns import ListColumn
from merlin.loader.columns.leaves import all_offsets, leaf
from merlin.loader.kernels.memory import ALIGNMENT, HostArray

_DLPACK_CPU = 1
_FEW_STRINGS = 4096  # Fewer are quicker to convert one by one than to start an operation for.
_from_dlpack = tf.experimental.dlpack.from_dlpack


@dataclass(frozen=True)
class TensorFlowTensors:
    """With no `device`, tensors stay where they are made, and operations move them as needed."""

    device: str | None

    @classmethod
    def on(cls, device: Any) -> Self:
        if device is None:
            return cls(None)
        name = f"GPU:{device}" if isinstance(device, int) else str(getattr(device, "name", device))
        wanted = name.upper().rpartition("DEVICE:")[2].lstrip("/").replace("CUDA", "GPU")
        known = [each.name for each in tf.config.list_logical_devices()]
        # TensorFlow itself would quietly use the CPU in place of a device that is missing.
        for each in known:
            if each.rpartition("device:")[2] in (wanted, f"{wanted}:0"):
                return cls(None if each.endswith(":CPU:0") else each)
        raise ValueError(f"TensorFlow has no device {device!r}. It has {', '.join(known)}.")

    def converter(self, name: str, array: Values) -> Callable[[Any], Any]:
        if isinstance(array, Strings):
            return _from_strings
        convert: Callable[[Array], Any] = _from_any
        if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
            convert = _share
        elif is_device_array(array):
            convert = _from_device
        return convert if self.device is None else partial(self._move, convert)

    def ragged(self, column: ListColumn) -> Any:
        return to_ragged(column)

    def _move(self, convert: Callable[[Array], Any], array: Array) -> Any:
        tensor = convert(array)
        if tensor.device.endswith(self.device):  # `identity` would take int32 to the host.
            return tensor
        with tf.device(self.device):
            return tf.identity(tensor)


def device_holding(name: str) -> str:
    """TensorFlow's name for where the data is. It numbers only the GPUs that are visible to it."""
    if name == "cpu":
        return name
    visible, number = _visible_gpus(), int(name.partition(":")[2])
    if number not in visible:
        raise ValueError(
            f"The data is on {name}, but TensorFlow sees only the GPUs {visible}. Put the data on "
            "one of those, or pass device='cpu'."
        )
    return f"GPU:{visible.index(number)}"


def _visible_gpus() -> list[int]:
    """CUDA's numbers for them, in TensorFlow's order."""
    return [int(each.name.rpartition(":")[2]) for each in tf.config.get_visible_devices("GPU")]


def to_ragged(column: ListColumn) -> Any:
    return tf.RaggedTensor.from_nested_row_splits(
        leaf(column).values, all_offsets(column), validate=False
    )


def wait_for_devices() -> None:
    tf.test.experimental.sync_devices()


def _from_device(array: Array) -> Any:
    """A copy, because CuPy would use its memory again while the training step still reads it."""
    kind, number = array.__dlpack_device__()
    if kind == _DLPACK_CPU:
        return _share(np.from_dlpack(array))
    if _visible_gpus()[number : number + 1] != [number]:  # It takes CUDA's number for its own.
        return _share(arrays.to_numpy(array))
    with device_of(array).active():
        borrowed = _from_dlpack(array.__dlpack__())
    with tf.device(borrowed.device):
        return _copy(borrowed)


def _copy(tensor: Any) -> Any:
    """By an operation that has a GPU kernel. For most other types, `DeepCopy` uses the host."""
    if tensor.dtype.is_floating:
        return tf.raw_ops.DeepCopy(x=tensor)
    either = tf.raw_ops.LogicalOr if tensor.dtype.is_bool else tf.raw_ops.BitwiseOr
    return either(x=tensor, y=tensor)


def _share(array: HostArray) -> Any:
    try:  # The quickest way to an address, and it refuses just what DLPack cannot share.
        aligned = _address(array) % ALIGNMENT == 0
    except (TypeError, ValueError):  # Read-only, strided or empty.
        return tf.constant(array)
    return _from_dlpack((array if aligned else _aligned_copy(array)).__dlpack__())


def _address(array: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


def _aligned_copy(array: HostArray) -> HostArray:
    buffer = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy: HostArray = np.ndarray(array.shape, array.dtype, buffer, -_address(buffer) % ALIGNMENT)
    copy[...] = array
    return copy


def _from_any(array: Array) -> Any:
    return tf.convert_to_tensor(array if TENSORFLOW.owns(array) else arrays.to_numpy(array))


def _from_strings(strings: Strings) -> Any:
    """Many strings are cut out of their bytes, so that none becomes a Python object."""
    if strings.size < _FEW_STRINGS:
        return tf.constant(strings.objects, tf.string)
    offsets = strings.offsets
    text = tf.constant([strings.data[offsets[0] : offsets[-1]].tobytes()])
    flat = tf.strings.substr(text, _share(offsets[:-1] - offsets[0]), _share(np.diff(offsets)))
    return flat if len(strings.shape) == 1 else tf.reshape(flat, strings.shape)
