"""The PyTorch loader."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from merlin.loader.graph.program import Program
from merlin.loader.loader_base import LoaderBase
from merlin.loader.pipeline.config import LoaderConfig
from merlin.loader.schema import Schema

try:
    import torch
except ModuleNotFoundError as error:
    error.add_note("Install PyTorch with: pip install 'merlin-loader[torch]'")
    raise

from merlin.loader.errors import PerformanceWarning, UsageWarning
from merlin.loader.frameworks.torch.accelerate import check_accelerate
from merlin.loader.frameworks.torch.tensors import TorchTensors, TorchTransfer, find_device
from merlin.loader.frameworks.torch.torchrec import TorchRecBatches, to_keyed_jagged_tensor
from merlin.loader.frameworks.torch.workers import earlier_passes

__all__ = ["DLDataLoader", "Loader", "to_keyed_jagged_tensor"]


class Loader(LoaderBase, torch.utils.data.IterableDataset[Any]):
    """A `LoaderBase` whose features are a dict of PyTorch tensors. Strings stay NumPy arrays.

    Args:
        dataset: A `Dataset`, or anything that `Dataset` accepts.
        batch_size: Rows per step on this rank.
        shuffle: Give the rows in a new order each epoch.
        seed_fn: Called once an epoch for its seed, in place of `seed`. Must agree across ranks.
        parts_per_chunk: The fewest row groups to mix at once, whatever `buffer_size` says.
        global_size: The number of ranks; `"auto"` to ask the framework; or `"launcher"` to ask
            Slurm, MPI and `TF_CONFIG` too.
        global_rank: This process's rank.
        drop_last: Drop the rows that do not fill a batch on every rank.
        transforms: A list of operators to run over all columns, or a graph.
        device: Anything that `torch.device` takes. By default the CPU, or the data's GPU.
        seed: Decides the order of every epoch, and the draws of random operators.
        pad_last: Fill short batches, and add the feature `__mask__`, true for real rows.
        lists: `"flat"` gives a ragged column as `name__values` and `name__offsets`, `"columns"` as
            a `ListColumn`, and `"native"` as a jagged nested tensor.
        buffer_size: How much data is mixed at once, in bytes or as text such as `"1GB"`. Memory
            stays near three times this.
        num_threads: Worker threads; by default this rank's share of the cores.
        progress: Show a progress bar on rank 0.

    Examples:
        >>> from merlin.loader import Dataset
        >>> from merlin.loader.torch import Loader
        >>> clicks = Dataset({"item": [3, 1, 4], "click": [1, 0, 1]}, targets="click")
        >>> features, click = next(Loader(clicks, batch_size=2))
        >>> features["item"]
        tensor([3, 1])
    """

    batch_sampler = None  # Lightning expects one wherever there is a sampler.
    _torchrec: tuple[Any, ...] = ()  # The arguments of `as_torchrec`.

    @property
    def sampler(self) -> "_EpochHint":
        """For Lightning, which restores no loader from a checkpoint taken between epochs."""
        return _EpochHint(self)

    def set_epoch(self, epoch: int) -> None:
        check_accelerate(self)
        super().set_epoch(epoch)

    def as_torchrec(
        self,
        sparse: Sequence[str],
        dense: Sequence[str] = (),
        *,
        weights: Mapping[str, str] | None = None,
        pin_memory: bool = False,
    ) -> Self:
        """Have each step be a `torchrec.datasets.utils.Batch`, made on the worker threads.

        Its `labels` are the target, or the targets side by side if there are several.

        Args:
            sparse: The columns of ids, which become the `KeyedJaggedTensor` `sparse_features`.
            dense: The columns that go side by side, as float32, in `dense_features`.
            weights: For some of `sparse`, the column of their weights. The others' ids weigh 1.
            pin_memory: Pin each batch, if there is a GPU, so that a pipeline can copy it ahead.

        Returns:
            This same loader.

        Examples:
            >>> from merlin.loader import Dataset
            >>> from merlin.loader.torch import Loader
            >>> rows = {"history": [[5, 6], [7]], "price": [0.5, 2.0], "click": [1, 0]}
            >>> loader = Loader(Dataset(rows, targets="click"), 2)
            >>> batch = next(loader.as_torchrec(["history"], ["price"]))
            >>> batch.sparse_features.values().tolist(), batch.dense_features.tolist()
            ([5, 6, 7], [[0.5], [2.0]])
        """
        if self.pad_last:
            raise ValueError(
                "TorchRec's batch has no place for the mask of pad_last, so filler would pass for "
                "rows. Leave pad_last out, or use drop_last."
            )
        if self._maps:
            raise ValueError("Call map() after as_torchrec(). Its function then gets the batch.")
        arguments = sparse, dense, weights, find_device(self._target), pin_memory
        batches = TorchRecBatches.of(self.output_schema, *arguments)
        self._runtime.replace_config(replace(self._runtime.config, transfer=batches))
        self._torchrec = arguments
        return self

    def _configure(self, schema: Schema) -> LoaderConfig:
        config = super()._configure(schema)
        if not self._torchrec:
            return config
        batches = TorchRecBatches.of(config.program.output_schema, *self._torchrec)
        return replace(config, transfer=batches)

    def _tensor_factory(self, program: Program) -> TorchTensors:
        for column in program.output_schema if self._lists == "native" else ():
            if column.shape[1:].count(None) > 1 and column.dtype != object:
                raise ValueError(
                    f"Column {column.name!r} holds lists of lists, and a nested tensor has only "
                    "one ragged axis. Use lists='flat' or 'columns', or Padding."
                )
        return TorchTensors(find_device(self._target))

    def _device_transfer(self, tensors: TorchTensors) -> TorchTransfer | None:
        device = tensors.device
        return TorchTransfer(device) if device.type == "cuda" or self._follows_data else None

    def _worker(self) -> tuple[int, int]:
        worker = torch.utils.data.get_worker_info()
        if worker is None:
            return 0, 1
        passes = earlier_passes(self._runtime.placement, worker.id, worker.num_workers, worker.seed)
        self._runtime.skip_epochs(passes * self._epochs)
        cursor = self._runtime.cursor
        if cursor.seed_fn and (cursor.drawn_seed is None or self._epochs > 1):
            raise ValueError(
                "DataLoader workers would each call seed_fn, and could disagree on the order. "
                "Use seed=, or call set_epoch() before each epoch and no persistent_workers."
            )
        if worker.id == 0:
            warnings.warn(
                "This loader is running in DataLoader workers, but its own threads are faster: "
                "iterate it directly. Workers hold copies, so state_dict() and tables that are "
                "being trained do not follow them. Persistent workers hear only the first "
                "set_epoch(), and then count epochs themselves.",
                PerformanceWarning,
                stacklevel=2,
            )
        return worker.id, worker.num_workers


@dataclass(frozen=True)
class _EpochHint:
    loader: Loader

    def set_epoch(self, epoch: int) -> None:
        """Only ever forwards, so that a new trainer does not undo a position that was restored."""
        if (epoch := epoch * self.loader._epochs) > self.loader.epoch:
            if self.loader._runtime.cursor.earlier:
                warnings.warn(
                    f"The trainer ended epoch {self.loader.epoch} before its last rows, because it "
                    "counts the steps taken before the ranks or the batch size changed. To grow a "
                    "job without that, resume from a checkpoint taken between epochs.",
                    UsageWarning,
                    stacklevel=2,
                )
            self.loader.set_epoch(epoch)


class DLDataLoader(torch.utils.data.DataLoader[Any]):
    """A PyTorch `DataLoader` around a loader, for code that was written for Merlin.

    Args:
        dataset: The `Loader`.
        batch_size: None, because the loader makes the batches.
        **options: Passed to `DataLoader`.

    Examples:
        >>> from merlin.loader.torch import DLDataLoader, Loader
        >>> batches = DLDataLoader(Loader({"item": [3, 1, 4]}, 2))
        >>> len(batches), [features["item"].tolist() for features, _ in batches]
        (2, [[3, 1], [4]])
    """

    def __init__(self, dataset: Any, batch_size: int | None = None, **options: Any) -> None:
        super().__init__(dataset, batch_size, **options)

    @property
    def device(self) -> torch.device:
        """Where the loader puts its tensors."""
        assert isinstance(self.dataset, Loader)
        return find_device(self.dataset._target)
