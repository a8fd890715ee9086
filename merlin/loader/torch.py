"""The PyTorch loader."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array, Strings
from merlin.loader.columns import ListColumn
from merlin.loader.loader_base import LoaderBase
from merlin.loader.pipeline.layout import Layout
from merlin.loader.schema import Schema
from merlin.loader.schema.schema import target_names

try:
    import torch
except ModuleNotFoundError as error:
    error.add_note("Install PyTorch with: pip install 'merlin-loader[torch]'")
    raise

from merlin.loader.frameworks.torch_courier import TorchCourier, find_device
from merlin.loader.frameworks.torchrec import to_keyed_jagged_tensor

__all__ = ["Loader", "to_keyed_jagged_tensor"]


class Loader(LoaderBase, torch.utils.data.IterableDataset[Any]):
    """A `LoaderBase` whose features are a dict of PyTorch tensors. Strings stay NumPy arrays."""

    batch_sampler = None  # Lightning expects one wherever there is a sampler.

    @property
    def sampler(self) -> "_EpochHint":
        """For Lightning, which restores no loader from a checkpoint taken between epochs."""
        return _EpochHint(self)

    def _layout(self, schema: Schema) -> Layout:
        for column in schema if self._lists == "native" else ():
            if column.shape[1:].count(None) > 1 and column.dtype != object:
                raise ValueError(
                    f"Column {column.name!r} holds lists of lists, and a nested tensor has only "
                    "one ragged axis. Use lists='flat' or 'columns', or Padding."
                )
        device = find_device(self._target)
        return Layout(tuple(target_names(schema)), _TorchTensors(device), self._lists)

    def _courier(self, layout: Layout) -> TorchCourier | None:
        device = find_device(self._target)
        return TorchCourier(device) if device.type == "cuda" or self._follows_data else None

    def _worker(self) -> tuple[int, int]:
        worker = torch.utils.data.get_worker_info()
        if worker is None:
            return 0, 1
        cursor = self._live.cursor
        if cursor.seed_fn and (cursor.drawn_seed is None or self._epochs > 1):
            raise ValueError(
                "DataLoader workers would each call seed_fn, and could disagree on the order. "
                "Use seed=, or call set_epoch() before each epoch and no persistent_workers."
            )
        if worker.id == 0:
            warnings.warn(
                "This loader is running in DataLoader workers, but its own threads are faster: "
                "iterate it directly. Workers hold copies, so call set_epoch() before each epoch; "
                "state_dict() and tables that are being trained do not follow them. Persistent "
                "workers hear only the first set_epoch(), and then count epochs themselves.",
                stacklevel=2,
            )
        return worker.id, worker.num_workers


@dataclass(frozen=True)
class _EpochHint:
    loader: Loader

    def set_epoch(self, epoch: int) -> None:
        """Only ever forwards, so that a new trainer does not undo a position that was restored."""
        if (epoch := epoch * self.loader._epochs) > self.loader.epoch:
            if self.loader._live.cursor.earlier:
                warnings.warn(
                    f"The trainer ended epoch {self.loader.epoch} before its last rows, because it "
                    "counts the steps taken before the ranks or the batch size changed. To grow a "
                    "job without that, resume from a checkpoint taken between epochs.",
                    stacklevel=2,
                )
            self.loader.set_epoch(epoch)


@dataclass(frozen=True)
class _TorchTensors:
    device: torch.device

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
