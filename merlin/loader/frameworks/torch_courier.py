"""Sends a run's arrays to a PyTorch device in one copy, beside the training step's stream."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from merlin.loader.kernels.memory import ALIGNMENT, HostArray
from merlin.loader.pipeline.delivery import Parcel, Receipt, finish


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
class TorchCourier:
    device: torch.device

    def send(self, parcels: list[Parcel]) -> Receipt:
        lent = finish(parcels)
        on_host = [each.array for each in parcels if isinstance(each.array, np.ndarray)]
        with self._beside_training() as stream:
            staged = iter(self._stage(on_host))
            borrowed = [
                next(staged) if isinstance(each.array, np.ndarray) else _borrow(each.array)
                for each in parcels
            ]
            # Copies, because torch.save refuses tensors of several types in one buffer, and CuPy
            # would use its memory again while the training step still reads it.
            wholes = [tensor.to(self.device, copy=True) for tensor in borrowed]
            arrived = None if stream is None else stream.record_event()
        if arrived is not None and lent:
            arrived.synchronize()  # Now the borrowed memory may go back.
        # Unlike views, these count writes apart, so that autograd blames no other step for one.
        tensors = [
            torch.unsafe_split_with_sizes(whole, parcel.sizes)
            for whole, parcel in zip(wholes, parcels, strict=True)
        ]
        return tensors, partial(self._claim, wholes, arrived, set())

    @contextlib.contextmanager
    def _beside_training(self) -> Iterator[Any]:
        if self.device.type != "cuda":
            yield None
            return
        with torch.cuda.device(self.device), torch.cuda.stream(stream := _side_stream(self.device)):
            yield stream

    def _stage(self, arrays: list[HostArray]) -> list[torch.Tensor]:
        """PyTorch's allocator keeps the pinned buffer until the copy from it has ended."""
        if not arrays:
            return []
        sizes = (-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays)
        *starts, total = accumulate(sizes, initial=0)
        pinned = self.device.type == "cuda"
        staging = torch.empty(total + ALIGNMENT, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        memory = staging.numpy()
        for array, start in zip(arrays, starts, strict=True):
            np.copyto(np.ndarray(array.shape, array.dtype, memory, start), array)
        moved = staging.to(self.device, non_blocking=True)
        return [
            moved[start : start + array.nbytes].view(_torch_type(array.dtype)).view(array.shape)
            for array, start in zip(arrays, starts, strict=True)
        ]

    def _claim(self, wholes: list[torch.Tensor], arrived: Any, told: set[int]) -> None:
        """Have the caller's stream wait for the copy, and keep the memory until it is done."""
        if arrived is None:
            return
        stream = torch.cuda.current_stream(self.device)
        if stream.cuda_stream not in told:
            stream.wait_event(arrived)
            for tensor in wholes:
                tensor.record_stream(stream)
            told.add(stream.cuda_stream)


def _borrow(array: Any) -> torch.Tensor:
    return torch.from_dlpack(array)  # type: ignore[attr-defined]


@cache
def _side_stream(device: torch.device) -> Any:
    """One for good, since PyTorch keeps the freed memory of each stream apart."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@cache
def _torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
