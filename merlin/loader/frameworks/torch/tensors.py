"""Makes PyTorch tensors, and sends them to a device."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from merlin.loader import arrays
from merlin.loader.arrays import Array, Strings
from merlin.loader.arrays.device import device_of
from merlin.loader.columns import ListColumn
from merlin.loader.frameworks.torch.capture import apart_from_capture
from merlin.loader.kernels.memory import HostArray
from merlin.loader.pipeline.transfer import StepArrays, StepTensors, synchronize


def find_device(device: Any) -> torch.device:
    """`device` with its number settled, since each thread has a current GPU of its own."""
    if device is None:
        return torch.device("cpu")
    found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if found.type != "cuda":
        return found
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (found.index or 0) >= count:
        raise ValueError(
            f"device={device!r} asks for a GPU, but PyTorch {torch.__version__} sees {count}. "
            "Check the driver, CUDA_VISIBLE_DEVICES and that this build of PyTorch has CUDA."
        )
    return torch.device("cuda", torch.cuda.current_device()) if found.index is None else found


@dataclass(frozen=True)
class TorchTensors:
    device: torch.device

    @property
    def makes_views(self) -> bool:
        return self.device.type == "cpu"

    def converter(self, name: str, array: Array) -> Callable[[Array], Any]:
        if isinstance(array, Strings):
            return arrays.to_numpy
        if isinstance(array, np.ndarray) and self.device.type == "cpu":
            return torch.from_numpy
        return self._move

    def ragged(self, column: ListColumn) -> Any:
        if not isinstance(column.values, torch.Tensor):
            return column
        # Without the longest list's length, `to_padded_tensor` pads to that of all together.
        shortest, longest = map(int, column.lengths.aminmax()) if len(column) else (0, 0)
        return torch.nested.nested_tensor_from_jagged(
            column.values, column.offsets, min_seqlen=shortest, max_seqlen=longest
        )

    def _move(self, array: Array) -> torch.Tensor:
        if not isinstance(array, torch.Tensor):
            array = torch.from_numpy(np.require(arrays.to_numpy(array), requirements="W"))
        moved: torch.Tensor = array.to(self.device)
        return moved


@dataclass(frozen=True)
class TorchTransfer:
    """Sends a bundle's arrays in a few large copies, beside the training step's stream."""

    device: torch.device

    def send(self, inputs: list[StepArrays]) -> StepTensors:
        with apart_from_capture(self.device.type == "cuda"):
            return self._send(inputs)

    def _send(self, inputs: list[StepArrays]) -> StepTensors:
        borrows, wholes = synchronize(inputs), list[torch.Tensor]()
        alike = defaultdict[Any, list[HostArray]](list)
        for _, array, _ in inputs:
            if isinstance(array, np.ndarray):
                alike[array.dtype, array.shape[1:]].append(array)
        with self._beside_training() as stream:
            uploaded = {kind: iter(self._upload(group)) for kind, group in alike.items()}
            for _, array, _ in inputs:
                if isinstance(array, np.ndarray):
                    wholes.append(next(uploaded[array.dtype, array.shape[1:]]))
                else:  # A copy, or CuPy would use its memory again while the step still reads it.
                    wholes.append(_borrow(array).to(self.device, copy=True))
            arrived = None if stream is None else stream.record_event()
        if arrived is not None and borrows:
            arrived.synchronize()  # Now the borrowed memory may go back.
        # Unlike views, these count writes apart, so that autograd blames no other step for one.
        tensors = [
            torch.unsafe_split_with_sizes(whole, each.sizes)
            for whole, each in zip(wholes, inputs, strict=True)
        ]
        return StepTensors(tensors, partial(self._await_arrival, wholes, arrived, set()))

    @contextlib.contextmanager
    def _beside_training(self) -> Iterator[Any]:
        if self.device.type != "cuda":
            yield None
            return
        with torch.cuda.device(self.device), torch.cuda.stream(stream := _side_stream(self.device)):
            yield stream

    def _upload(self, group: list[HostArray]) -> Sequence[torch.Tensor]:
        """Arrays of one type and width go together, since each call competes for the GIL.

        PyTorch's allocator keeps the pinned buffer until the copy from it has ended.
        """
        lengths, pinned = list(map(len, group)), self.device.type == "cuda"
        shape, dtype = (sum(lengths), *group[0].shape[1:]), _torch_type(group[0].dtype)
        staging = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)
        np.concatenate(group, out=staging.numpy())
        moved = staging.to(self.device, non_blocking=True)
        # Copies, so that whoever keeps the labels does not keep the features too.
        split: Any = torch.split_with_sizes_copy  # PyTorch's types know only its form with `out`.
        return list(split(moved, lengths)) if len(group) > 1 else [moved]

    def _await_arrival(self, wholes: list[torch.Tensor], arrived: Any, told: set[int]) -> None:
        """Have the caller's stream wait for the copy, and keep the memory until it is done."""
        if arrived is None:
            return
        stream = torch.cuda.current_stream(self.device)
        if stream.cuda_stream not in told:
            stream.wait_event(arrived)
            for tensor in wholes:
                tensor.record_stream(stream)
            told.add(stream.cuda_stream)


def _borrow(array: Array) -> torch.Tensor:
    """CuPy orders the export on the stream of its current GPU, which must be the array's."""
    with device_of(array).active():
        return from_dlpack(array)


@cache
def _side_stream(device: torch.device) -> Any:
    """One for good, since PyTorch keeps the freed memory of each stream apart.

    PyTorch deals out 32 streams of each priority in turn. With the usual one, a caller could be
    given this stream too, and capture our copies in a CUDA graph.
    """
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


@cache
def _torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
