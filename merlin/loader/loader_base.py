"""The loader that the framework loaders are built on."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, Self

from merlin.loader.arguments import DEFAULT_BUFFER_SIZE, check_choice, check_integer, parse_bytes
from merlin.loader.columns.flat import ROW_MASK
from merlin.loader.dataset.contents import Contents
from merlin.loader.dataset.dataset import Dataset, contents_of
from merlin.loader.dataset.reader import Reader
from merlin.loader.graph.purposes import Purpose
from merlin.loader.pipeline import transfer
from merlin.loader.pipeline.agreement import Agreement
from merlin.loader.pipeline.batch_format import BatchFormat, Bundle, NumpyTensors, TensorFactory
from merlin.loader.pipeline.config import (
    LoaderConfig,
    bind,
    check_groups,
    check_steps,
    least_window_rows,
    window_rows,
)
from merlin.loader.pipeline.environment import RankArgument, RankChoice, default_threads
from merlin.loader.pipeline.packed_plan import PackedPlan
from merlin.loader.pipeline.passes import END, Maps, Pass
from merlin.loader.pipeline.position import Cursor, restore_state, save_state
from merlin.loader.pipeline.runtime import LoaderRuntime, Shared
from merlin.loader.pipeline.tokens import TokenBudget
from merlin.loader.plan import Plan
from merlin.loader.program import Program
from merlin.loader.program.nulls import with_null_checks
from merlin.loader.request import Input
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.schema.merlin import adopt_schema
from merlin.loader.schema.schema import target_names
from merlin.loader.workflow.workflow import loader_transforms


class LoaderBase:
    """Streams a data set as `(features, targets)`, with features as a `Batch` of NumPy columns.

    Every row comes exactly once per epoch, every rank takes the same number of steps, and the
    order depends only on the data and these arguments.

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
        device: For the framework loaders. This one takes only None or `"cpu"`.
        seed: Decides the order of every epoch, and the draws of random operators.
        max_tokens: A column of lists and the most items of it in a batch, as `{"item": 16384}`.
            `batch_size` is then the most rows.
        training: If False, the graph runs as it does in serving, and still gives the targets.
        pad_last: Fill short batches, and add the feature `__mask__`, true for real rows.
        lists: For the framework loaders. This one always gives `ListColumn`s.
        buffer_size: How much data is mixed at once, in bytes or as text such as `"1GB"`. Memory
            stays near three times this.
        num_threads: Worker threads; by default this rank's share of the cores.
        progress: Show a progress bar on rank 0.

    Examples:
        >>> from merlin.loader import Dataset, LoaderBase
        >>> clicks = Dataset({"item": [3, 1, 4], "click": [1, 0, 1]}, targets="click")
        >>> for features, click in LoaderBase(clicks, batch_size=2):
        ...     print(features["item"].values, click)
        [3 1] [1 0]
        [4] [1]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        seed_fn: Callable[[], int] | None = None,
        parts_per_chunk: int = 1,
        global_size: RankArgument = None,
        global_rank: RankArgument = None,
        drop_last: bool = False,
        transforms: Any = None,
        device: Any = None,
        *,
        seed: int = 0,
        max_tokens: Mapping[str, int] | None = None,
        training: bool = True,
        pad_last: bool = False,
        lists: Literal["flat", "columns", "native"] = "flat",
        buffer_size: int | str = DEFAULT_BUFFER_SIZE,
        num_threads: int | None = None,
        progress: bool = False,
    ) -> None:
        check_choice("lists", lists, ("flat", "columns", "native"))
        if drop_last and pad_last:
            raise ValueError("drop_last and pad_last are alternatives; pass only one.")
        if seed_fn is not None and not callable(seed_fn):
            raise TypeError(f"seed_fn must be a function, got {seed_fn!r}. A number goes in seed=.")
        self.dataset: Dataset = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
        self.batch_size = check_integer("batch_size", batch_size, 1, 2**63 - 1)
        self._ranks = RankChoice(global_size, global_rank)
        self.global_size = self._ranks.size
        """The number of ranks, also where it was found by `"auto"` or `"launcher"`."""
        self.global_rank = self._ranks.rank
        """This process's rank, from 0."""
        self.shuffle, self.drop_last, self.pad_last = bool(shuffle), bool(drop_last), bool(pad_last)
        self.device, self._lists, self._progress = device, lists, progress
        self._data_device = contents_of(self.dataset).device
        self._transforms, self.training = loader_transforms(transforms), bool(training)
        self._parts_per_chunk = check_integer("parts_per_chunk", parts_per_chunk, 1)
        self._buffer_bytes = parse_bytes("buffer_size", buffer_size)
        threads = default_threads() if num_threads is None else num_threads
        self._num_threads = check_integer("num_threads", threads, 1, 4096)
        self.max_tokens = copy.copy(max_tokens)
        self._maps: Maps = []
        self._epochs, self._is_view = 1, False
        cursor = Cursor(check_integer("seed", seed, -(2**63)), seed_fn)
        config = self._configure(self.dataset.schema)
        if not pad_last:
            check_steps(config.plan, self.global_size, self.batch_size)
        fingerprint = contents_of(self.dataset).fingerprint
        agreement = Agreement.of(self.global_size, self.global_rank, fingerprint)
        self._runtime = LoaderRuntime(config, Shared(cursor, config.plan, agreement=agreement))
        self._start()

    # Iteration

    def __len__(self) -> int:
        """The steps of a whole epoch, wherever the loader stands."""
        return self._runtime.shared.plan.steps(self.global_size, self.batch_size) * self._epochs

    def __iter__(self) -> Iterator[Any]:
        """Begin where the loader was placed, or else at the next epoch.

        A loop that is still under way raises a `RuntimeError` when it next asks for a batch.
        """
        return iter(self._begin())

    def __next__(self) -> Any:
        item = self._current_pass().take()
        if item is END:
            raise StopIteration
        return item

    def peek(self) -> Any:
        """A copy of the batch that `next` would give, without handing it over.

        Examples:
            >>> from merlin.loader import LoaderBase
            >>> loader = LoaderBase({"id": [0, 1, 2, 3]}, 2)
            >>> loader.peek()[0]["id"].to_list(), next(loader)[0]["id"].to_list()
            ([0, 1], [0, 1])
        """
        item = self._current_pass().peek()
        if item is END:  # `next` still owes its StopIteration, so look ahead in another pass.
            ahead = self._runtime.new_pass(self._maps, self._epochs, self._worker())
            item = ahead.peek()
            ahead.end()
        if item is END:
            raise ValueError("There is no batch to peek at: the loader has no steps.")
        return item

    def stop(self) -> None:
        """End the current pass, and release its threads and buffers.

        Leaving a `with loader:` block does the same. The next pass begins the next epoch.

        Examples:
            >>> from merlin.loader import LoaderBase
            >>> loader = LoaderBase({"id": [0, 1, 2, 3]}, 2)
            >>> step = next(loader)
            >>> loader.stop()
            >>> len(list(loader))
            2
        """
        self._runtime.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def map(self, fn: Callable[..., Any]) -> Self:
        """Have each step replaced by `fn(features, targets)`, on the caller's thread.

        Args:
            fn: Gives the new step. A later map receives the items of the tuple that this returns.

        Returns:
            This same loader.

        Examples:
            >>> from merlin.loader import LoaderBase
            >>> loader = LoaderBase({"id": [0, 1, 2, 3]}, 2)
            >>> list(loader.map(lambda features, targets: sum(features["id"].to_list())))
            [1, 5]
        """
        if not callable(fn):
            raise TypeError(f"map() takes a function of (features, targets), got {fn!r}.")
        self._maps.append(fn)
        return self

    def epochs(self, epochs: int = 1) -> Self:
        """A loader that makes this many epochs in one pass, and shares only this one's position.

        Args:
            epochs: How many. From a restored position, the rest of that epoch counts as the first.

        Examples:
            >>> from merlin.loader import LoaderBase
            >>> loader = LoaderBase({"id": [0, 1, 2, 3]}, 2)
            >>> len(list(loader.epochs(3))), loader.epoch
            (6, 3)
        """
        view = copy.copy(self)
        view._epochs, view._maps = check_integer("epochs", epochs, 0), list(self._maps)
        view._runtime, view._is_view = self._runtime.view(), True
        return view

    # Position

    @property
    def epoch(self) -> int:
        """The epoch that the position lies in. It moves on with an epoch's last batch."""
        return self._runtime.shared.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Have the next pass begin `epoch`. A restored position within that epoch is kept.

        Args:
            epoch: The epoch's number, from 0. With `seed`, it decides the order of a shuffle.

        Examples:
            >>> from merlin.loader import LoaderBase
            >>> loader = LoaderBase({"id": [0, 1, 2, 3]}, 2)
            >>> loader.set_epoch(7)
            >>> loader.epoch
            7
        """
        self._runtime.set_epoch(check_integer("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over: small JSON, the same on every rank.

        Every later release can load it, which is not true of a pickled loader.

        Examples:
            >>> from merlin.loader import LoaderBase
            >>> loader = LoaderBase({"id": [0, 1, 2, 3]}, 2)
            >>> step = next(loader)
            >>> loader.state_dict()["stages"]  # One rank, batches of two, one step.
            [[1, 2, 1]]
        """
        fingerprint = contents_of(self.dataset).fingerprint
        return save_state(self._runtime.config, self._runtime.shared.position, fingerprint)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next pass give the rows not yet seen, on any ranks and with any batch size.

        Args:
            state_dict: What `state_dict()` gave.

        Raises:
            ValueError: The state is damaged, or is of other data, `seed`, `shuffle` or `drop_last`.

        Examples:
            >>> from merlin.loader import LoaderBase
            >>> loader = LoaderBase({"id": [0, 1, 2, 3]}, 2)
            >>> step = next(loader)
            >>> resumed = LoaderBase({"id": [0, 1, 2, 3]}, 1)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> [features["id"].to_list() for features, _ in resumed]
            [[2], [3]]
        """
        runtime, fingerprint = self._runtime, contents_of(self.dataset).fingerprint
        plan = restore_state(state_dict, runtime.config, runtime.cursor, fingerprint)
        runtime.restored(plan)

    # Description

    @property
    def input_schema(self) -> Schema:
        """The columns that are read. Assign a schema to choose other columns or targets."""
        contents, read = contents_of(self.dataset), self._runtime.config.program.input_schema
        return Schema(Input.of(contents, column).statement for column in read)

    @input_schema.setter
    def input_schema(self, schema: Schema) -> None:
        self._runtime.reconfigure(self._configure(adopt_schema(schema)), replan=not self._is_view)

    @property
    def output_schema(self) -> Schema:
        """The features and targets of each step, before `map`."""
        mask = [ColumnSchema(ROW_MASK, dtype=bool)] if self.pad_last else []
        return self._runtime.config.program.output_schema + Schema(mask)

    def stats(self) -> dict[str, Any]:
        """Rows and batches handed over so far, and seconds spent waiting and in each stage.

        Returns:
            `rows`, `batches` and the `wait_seconds` of your loop; and, added up over the threads,
            `read_seconds`, `mix_seconds` and a dict of `operator_seconds`.

        Examples:
            >>> from merlin.loader import LoaderBase
            >>> loader = LoaderBase({"id": [0, 1, 2, 3]}, 2)
            >>> steps = list(loader)
            >>> loader.stats()["rows"]
            4
        """
        return self._runtime.shared.stats.to_dict()

    def __repr__(self) -> str:
        size = f"{self.batch_size:,}"
        size = size if self.max_tokens is None else f"up to {size}, max_tokens={self.max_tokens}"
        return (
            f"{type(self).__name__}({self.dataset.num_rows:,} rows, {len(self):,} steps of "
            f"{size}, shuffle={self.shuffle}, epoch={self.epoch})"
        )

    # For the framework loaders

    def _start(self) -> None:
        """Set up what a subclass keeps, so that it need not list the arguments again."""

    def _tensor_factory(self, program: Program) -> TensorFactory:
        """What makes the tensors of `program`'s outputs. Raises if they cannot be made."""
        if self.device not in (None, "cpu"):
            raise ValueError(
                f"LoaderBase gives NumPy arrays, so it cannot use device={self.device!r}. Use the "
                "Loader of merlin.loader.torch, .tensorflow or .jax."
            )
        return NumpyTensors()

    def _device_transfer(self, tensors: Any) -> transfer.DeviceTransfer | None:
        """What runs the factory `tensors` ahead of use, if they are wanted on a device."""
        return None

    @property
    def _follows_data(self) -> bool:
        return self.device is None and self._data_device is not None

    @property
    def _target(self) -> Any:
        """`device`, or else the one that the data set is on."""
        return self._data_device.name if self._data_device and self.device is None else self.device

    def _worker(self) -> tuple[int, int]:
        """This process's number, and how many processes share the rank's steps."""
        return 0, 1

    # Private

    def _configure(self, schema: Schema) -> LoaderConfig:
        purpose: Purpose = "training" if self.training else "evaluation"
        program, contents = bind(self.dataset, Schema(schema), self._transforms, purpose)
        reader = contents.reader(program.input_schema)
        if self.pad_last and ROW_MASK in program.output_schema:
            raise ValueError(f"pad_last adds {ROW_MASK!r}, which is already a column; rename that.")
        tensors = self._tensor_factory(program)
        lists = None if isinstance(tensors, NumpyTensors) else self._lists
        batch_format = BatchFormat(tuple(target_names(program.output_schema)), tensors, lists)
        batch_format.check(program.output_schema)
        program = with_null_checks(program, batch_format.loses_valid)
        plan = self._plan(contents, reader, program)
        if self.shuffle:
            check_groups(reader, plan, self._buffer_bytes)
        return LoaderConfig(
            reader=reader,
            program=program,
            plan=plan,
            format=batch_format,
            transfer=self._transfer(tensors, program.uses_device),
            batch_size=self.batch_size,
            world_size=self.global_size,
            rank=self.global_rank,
            check_ranks=self._ranks.check,
            pad_last=self.pad_last,
            add_mask=self.pad_last,
            buffer_bytes=self._buffer_bytes,
            num_threads=self._num_threads,
            progress=self._progress,
        )

    def _plan(self, contents: Contents, reader: Reader, program: Program) -> Plan:
        rows = window_rows(reader, self._buffer_bytes, self.shuffle)
        new_plan: Callable[..., Plan] = Plan
        if self.max_tokens is not None:
            budget = TokenBudget(self.max_tokens, contents, program, self.shuffle)
            spare_rows = budget.spare_rows(program, self.batch_size) if self.pad_last else 0
            new_plan = partial(PackedPlan, budget=budget, spare_rows=spare_rows)
            rows = max(rows, least_window_rows(budget, reader, self.batch_size))
        order = self.shuffle, self.drop_last, rows, self._parts_per_chunk
        return new_plan(reader.group_rows, *order, groups_are_samples=reader.is_by_key)

    def _transfer(
        self, tensors: TensorFactory, has_device_table: bool
    ) -> Callable[[Bundle], Bundle]:
        if device_transfer := self._device_transfer(tensors):
            return partial(transfer.to_device, device_transfer)
        return transfer.to_host if self._data_device or has_device_table else transfer.unchanged

    def _current_pass(self) -> Pass:
        if own := self._runtime.own_pass():
            return own
        views = self._runtime.shared.current  # `next` takes over where a view's pass has got to.
        return self._begin(go_on=bool(views and not views.exhausted))

    def _begin(self, *, go_on: bool = False) -> Pass:
        return self._runtime.begin(self._maps, self._epochs, self._worker(), go_on=go_on)


def has_one_size(loader: LoaderBase) -> bool:
    """Whether every batch has `batch_size` rows."""
    return loader.pad_last or (loader.drop_last and loader.max_tokens is None)
