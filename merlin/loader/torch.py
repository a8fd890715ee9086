"""The PyTorch loader."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from merlin.loader.extras import install_command
from merlin.loader.loader_base import LoaderBase
from merlin.loader.pipeline.config import LoaderConfig
from merlin.loader.pipeline.passes import Pass
from merlin.loader.program import Program
from merlin.loader.schema import Schema

try:
    import torch
except ModuleNotFoundError as error:
    error.add_note(f"Install PyTorch with: {install_command('torch')}")
    raise

from merlin.loader.frameworks.torch import accelerate, hugging_face, lightning
from merlin.loader.frameworks.torch.tensors import TorchTensors, TorchTransfer, find_device
from merlin.loader.frameworks.torch.torchrec import TorchRecBatches, to_keyed_jagged_tensor
from merlin.loader.frameworks.torch.workers import WorkerLog, WorkersPass, check_worker

__all__ = ["DLDataLoader", "Loader", "to_keyed_jagged_tensor"]

_WORKER_OPTIONS = (
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "timeout",
)


class Loader(LoaderBase, torch.utils.data.IterableDataset[Any]):
    """A `LoaderBase` whose features are a dict of PyTorch tensors. Strings stay NumPy arrays.

    Args:
        dataset: A `Dataset`, or anything that `Dataset` accepts.
        batch_size: Rows per step on this rank.
        shuffle: Give the rows in a new order each epoch.
        seed_fn: Called once an epoch for its seed, in place of `seed`. Must agree across ranks.
        parts_per_chunk: The fewest row groups to mix at once, whatever `buffer_size` says.
        global_size: The number of ranks; `"auto"` to ask the framework; or `"launcher"` to ask
            Slurm, MPI and `TF_CONFIG` too. A job of several processes must give it.
        global_rank: This process's rank.
        drop_last: Drop the rows that do not fill a batch on every rank.
        transforms: A list of operators, a graph, or a fitted `Workflow`.
        device: Anything that `torch.device` takes. By default the CPU, or the data's GPU.
        seed: Decides the order of every epoch, and the draws of random operators.
        max_tokens: A column of lists and the most items of it in a batch, as `{"item": 16384}`.
            `batch_size` is then the most rows.
        training: If False, the graph runs as it does in serving, and still gives the targets.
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
        self._runtime.reconfigure(replace(self._runtime.config, transfer=batches))
        self._torchrec = arguments
        return self

    # The position, under whatever is wrapped around the loader

    @property
    def sampler(self) -> lightning.EpochHint:
        """For Lightning, which restores no loader from a checkpoint taken between epochs."""
        return lightning.EpochHint(self, self._epochs)

    def __len__(self) -> int:
        if self._runtime.is_untouched:  # Lightning asks a `DataLoader` for nothing else.
            lightning.follow_trainer(self, self._epochs)
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        worker, current = torch.utils.data.get_worker_info(), self._begin()
        if worker:
            return self._log.reported(current, worker)
        self._log.placed(super().state_dict, self._epochs)
        return iter(current)

    @property
    def epoch(self) -> int:
        if not (latest := self._workers_pass()):
            return super().epoch
        finished = 0 if latest.running else latest.epochs
        return self._runtime.next_epoch + latest.earlier_epochs + finished

    def set_epoch(self, epoch: int) -> None:
        accelerate.check_accelerate(self)
        self._catch_up()
        if self._epochs == 1:
            hugging_face.check_resume(self, self._runtime)
        if accelerate.is_accelerate_iterating():  # It counts from 0, wherever the loader stands.
            epoch = max(epoch, self._runtime.next_epoch)
        super().set_epoch(epoch)
        self._tell_workers()

    def state_dict(self) -> dict[str, Any]:
        if self._workers_pass():
            raise ValueError(
                "DataLoader workers have read this loader, and it cannot know how many of their "
                "batches were used. Iterate the loader directly, which is also faster. Between "
                "epochs, you can call loader.set_epoch(loader.epoch) before state_dict()."
            )
        current = self._runtime.shared.current
        if current and current.is_read_ahead and current.started and not current.exhausted:
            accelerate.refuse_state()
        return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._tell_workers()
        lightning.recount_steps(self, self._runtime, self._epochs)
        if self._epochs == 1:  # After a resize, `Trainer` may think that no epoch is left to set.
            hugging_face.check_resume(self, self._runtime)

    def _start(self) -> None:
        self._log = WorkerLog()

    def _begin(self, *, go_on: bool = False) -> Pass:
        if worker := torch.utils.data.get_worker_info():
            self._log.begin(worker, self._epochs, self._runtime, super().load_state_dict)
            check_worker(worker, self._epochs, self._runtime)
            return super()._begin(go_on=go_on)
        self._catch_up()
        current = super()._begin(go_on=go_on)
        current.is_read_ahead = accelerate.is_accelerate_iterating()
        return current

    def _worker(self) -> tuple[int, int]:
        worker = torch.utils.data.get_worker_info()
        return (worker.id, worker.num_workers) if worker else (0, 1)

    def _workers_pass(self) -> WorkersPass | None:
        return None if torch.utils.data.get_worker_info() else self._log.latest_pass()

    def _catch_up(self) -> None:
        """Move on by the passes that workers have made."""
        if latest := self._workers_pass():
            self._runtime.stop()
            epoch = self._runtime.next_epoch + latest.earlier_epochs + latest.epochs
            self._runtime.cursor.move_to(epoch)
            self._tell_workers()

    def _tell_workers(self) -> None:
        if torch.utils.data.get_worker_info():
            self._log.detach()
        else:
            self._log.placed(super().state_dict)

    # Tensors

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


class DLDataLoader(torch.utils.data.DataLoader[Any]):
    """A PyTorch `DataLoader` around a loader, for code that was written for Merlin.

    It uses no workers, since the loader's own threads are faster, and passes on the position.

    Args:
        dataset: The `Loader`.
        batch_size: Leave it out, because the loader makes the batches. A `collate_fn` then gets a
            list of one step, as in Merlin. With None it gets the step itself.
        **options: Passed to `DataLoader`, but for those of workers.

    Examples:
        >>> from merlin.loader.torch import DLDataLoader, Loader
        >>> batches = DLDataLoader(Loader({"item": [3, 1, 4]}, 2))
        >>> len(batches), [features["item"].tolist() for features, _ in batches]
        (2, [[3, 1], [4]])
    """

    dataset: Loader

    def __init__(
        self, dataset: Any, batch_size: int | Literal["auto"] | None = "auto", **options: Any
    ) -> None:
        if not isinstance(dataset, Loader):
            raise TypeError(f"DLDataLoader takes a Loader, got {type(dataset).__name__}.")
        kept = {name: value for name, value in options.items() if name not in _WORKER_OPTIONS}
        if batch_size == "auto":
            batch_size = None  # Given 1, trainers would take each step for a single row.
            if kept.get("collate_fn") is not None:
                kept["collate_fn"] = partial(_collate_one, kept["collate_fn"])
        super().__init__(dataset, batch_size, **kept)
        vars(self.sampler)["set_epoch"] = dataset.sampler.set_epoch  # Where Lightning looks.

    @property
    def device(self) -> torch.device:
        """Where the loader puts its tensors."""
        return find_device(self.dataset._target)

    def state_dict(self) -> dict[str, Any]:
        """The loader's position."""
        return self.dataset.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the loader's position.

        Args:
            state_dict: What `state_dict()` gave.
        """
        self.dataset.load_state_dict(state_dict)


def _collate_one(collate_fn: Callable[[list[Any]], Any], step: Any) -> Any:
    return collate_fn([step])
