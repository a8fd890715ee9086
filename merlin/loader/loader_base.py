"""The loader that the framework loaders are built on."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, Self

from merlin.loader import compat
from merlin.loader.arguments import check_choice, check_integer, parse_bytes
from merlin.loader.io import Dataset
from merlin.loader.pipeline import delivery, setup, state
from merlin.loader.pipeline.cursor import Cursor
from merlin.loader.pipeline.environment import check_alone, default_threads, resolve_ranks
from merlin.loader.pipeline.job import Job
from merlin.loader.pipeline.layout import MASK, Layout, NumpyTensors, Run
from merlin.loader.pipeline.live import Live
from merlin.loader.pipeline.passes import END, Pass
from merlin.loader.pipeline.stats import Stats
from merlin.loader.plan.deal import Deal
from merlin.loader.plan.epoch import Plan
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.schema.schema import target_names


class LoaderBase:
    """Streams a data set as `(features, targets)`, with features as a `Batch` of NumPy columns.

    Every row comes exactly once per epoch, every rank takes the same number of steps, and the
    order depends only on the data and these arguments.

    Args:
        dataset: a `Dataset`, or anything that `Dataset` accepts.
        batch_size: rows per step on this rank.
        shuffle: a new order each epoch.
        seed_fn: called once an epoch for its seed, in place of `seed`; must agree across ranks.
        parts_per_chunk: the fewest row groups to mix at once, whatever `buffer_size` says.
        global_size: the number of ranks, or `"auto"` to ask the framework.
        global_rank: this process's rank.
        drop_last: drop the rows that do not fill a batch on every rank.
        transforms: a list of operators to run over all columns, or a graph.
        device: where the tensors go, such as `"cuda"`. By default the CPU, or the data's GPU.
        pad_last: fill short batches instead, and add the feature `__mask__`, true for real rows.
        lists: how the framework loaders give lists: `"flat"`, `"columns"` or `"native"`.
        buffer_size: the rows mixed at once, in bytes. Memory stays near three times this.
        num_threads: by default this rank's share of the cores.
        progress: show a progress bar on rank 0.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        seed_fn: Callable[[], int] | None = None,
        parts_per_chunk: int = 1,
        global_size: int | Literal["auto"] | None = None,
        global_rank: int | Literal["auto"] | None = None,
        drop_last: bool = False,
        transforms: Any = None,
        device: Any = None,
        *,
        seed: int = 0,
        pad_last: bool = False,
        lists: Literal["flat", "columns", "native"] = "flat",
        buffer_size: int | str = "256MB",
        num_threads: int | None = None,
        progress: bool = False,
    ) -> None:
        check_choice("lists", lists, ("flat", "columns", "native"))
        if drop_last and pad_last:
            raise ValueError("drop_last and pad_last are alternatives; pass only one.")
        if seed_fn is not None and not callable(seed_fn):
            raise TypeError(f"seed_fn must be a function, got {seed_fn!r}. A number goes in seed=.")
        dataset = compat.adopt_dataset(dataset)
        self.dataset: Dataset = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
        self.batch_size = check_integer("batch_size", batch_size, 1, 2**63 - 1)
        self.global_size, self.global_rank = resolve_ranks(global_size, global_rank)
        self._assumes_alone = global_size == "auto" and self.global_size == 1
        self.shuffle, self.drop_last, self.pad_last = bool(shuffle), bool(drop_last), bool(pad_last)
        self.device, self._lists, self._progress = device, lists, progress
        self._transforms = compat.adopt_transforms(transforms)
        self._parts_per_chunk = check_integer("parts_per_chunk", parts_per_chunk, 1)
        self._buffer_bytes = parse_bytes("buffer_size", buffer_size)
        threads = default_threads() if num_threads is None else num_threads
        self._num_threads = check_integer("num_threads", threads, 1, 4096)
        self._maps: list[Callable[..., Any]] = []
        self._epochs = 1
        if not pad_last:
            setup.check_deal(self._deal)
        cursor = Cursor(check_integer("seed", seed, -(2**63)), seed_fn)
        self._live = Live(self._make_job(self.dataset.schema), cursor, Stats())

    # Iteration

    def __len__(self) -> int:
        """The steps of a whole epoch, wherever the loader stands."""
        return self._deal.steps * self._epochs

    def __iter__(self) -> Iterator[Any]:
        """End any earlier pass. Begin where the loader was placed, or else at the next epoch."""
        return iter(self._begin())

    def __next__(self) -> Any:
        item = self._current_pass().take()
        if item is END:
            raise StopIteration
        return item

    def peek(self) -> Any:
        """A copy of the batch that `next` would give, without handing it over."""
        item = self._current_pass().peek()
        if item is END:  # `next` still owes its StopIteration, so look ahead in another pass.
            ahead = self._new_pass()
            item = ahead.peek()
            ahead.end()
        if item is END:
            raise ValueError("There is no batch to peek at: the loader has no steps.")
        return item

    def stop(self) -> None:
        """End the current pass, and release its threads and buffers."""
        self._live.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def map(self, fn: Callable[..., Any]) -> Self:
        """Have each step replaced by `fn(features, targets)`, on the caller's thread."""
        if not callable(fn):
            raise TypeError(f"map() takes a function of (features, targets), got {fn!r}.")
        self._maps.append(fn)
        return self

    def epochs(self, epochs: int = 1) -> Self:
        """A loader that makes this many epochs in one pass, and shares this one's position."""
        view = copy.copy(self)
        view._epochs, view._maps = check_integer("epochs", epochs, 0), list(self._maps)
        return view

    # Position

    @property
    def epoch(self) -> int:
        """The epoch that the position lies in. It moves on with an epoch's last batch."""
        return self._live.cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Have the next pass begin `epoch`. A restored position within that epoch is kept."""
        epoch, cursor = check_integer("epoch", epoch, 0), self._live.cursor
        if epoch != cursor.epoch or not cursor.placed:
            self._live.interrupt()
            cursor.move_to(epoch)
        elif self._live.current and not self._live.current.epochs_left:
            self.stop()
        cursor.key()  # Draws the seed now, so that copies of the loader agree on it.

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over: small JSON, the same on every rank."""
        return state.save(self._live.job, self._live.cursor, self._fingerprint)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next pass give the rows not yet seen, on any ranks and with any batch size."""
        live = self._live
        plan = state.restore(state_dict, live.job, live.cursor, self._fingerprint)
        live.replace_job(replace(live.job, plan=plan))

    # Description

    @property
    def input_schema(self) -> Schema:
        """The columns that are read. Assign a schema to choose other columns or targets."""
        return Schema(self._live.job.program.input_schema)

    @input_schema.setter
    def input_schema(self, schema: Schema) -> None:
        job, cursor = self._make_job(compat.adopt_schema(schema)), self._live.cursor
        # The rest of an epoch that has begun is only defined by the windows that it began with.
        begun = cursor.step or cursor.earlier
        self._live.replace_job(replace(job, plan=self._live.job.plan) if begun else job)

    @property
    def output_schema(self) -> Schema:
        """The features and targets of each step, before `map`."""
        mask = [ColumnSchema(MASK, dtype=bool)] if self.pad_last else []
        return self._live.job.program.output_schema + Schema(mask)

    def stats(self) -> dict[str, Any]:
        """Rows and batches handed over so far, and seconds spent waiting and in each stage."""
        return self._live.stats.to_dict()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.dataset.num_rows:,} rows, {len(self):,} steps of "
            f"{self.batch_size:,}, shuffle={self.shuffle}, epoch={self.epoch})"
        )

    # For the framework loaders

    def _layout(self, schema: Schema) -> Layout:
        """How to hand over batches of `schema`. Raises if they cannot be."""
        if self.device not in (None, "cpu"):
            raise ValueError(
                f"LoaderBase gives NumPy arrays, so it cannot use device={self.device!r}. Use the "
                "Loader of merlin.loader.torch, .tensorflow or .jax."
            )
        return Layout(tuple(target_names(schema)), NumpyTensors(), None)

    def _courier(self, layout: Layout) -> delivery.Courier | None:
        """What makes the tensors ahead of use, if they are wanted on a device."""
        return None

    @property
    def _follows_data(self) -> bool:
        return self.device is None and self.dataset._device is not None

    @property
    def _target(self) -> Any:
        """`device`, or else the one that the data set is on."""
        source = self.dataset._device
        return source.name if source and self.device is None else self.device

    def _worker(self) -> tuple[int, int]:
        """This process's number, and how many processes share the rank's steps."""
        return 0, 1

    # Private

    @property
    def _deal(self) -> Deal:
        return Deal(self.dataset.num_rows, self.global_size, self.batch_size, self.drop_last)

    @cached_property
    def _fingerprint(self) -> str:
        return self.dataset._fingerprint()

    def _make_job(self, schema: Schema) -> Job:
        program, reader = setup.bind(self.dataset, Schema(schema), self._transforms)
        if self.pad_last and MASK in program.output_schema:
            raise ValueError(f"pad_last adds {MASK!r}, which is already a column; rename that.")
        layout = self._layout(program.output_schema)
        layout.check(program.output_schema)
        if self.shuffle:
            setup.check_groups(reader, self._buffer_bytes, self._parts_per_chunk)
        rows = setup.window_rows(reader, self._buffer_bytes)
        return Job(
            reader=reader,
            program=program,
            plan=Plan(reader.group_rows, self.shuffle, self.drop_last, rows, self._parts_per_chunk),
            layout=layout,
            deliver=self._delivery(layout, program.uses_device),
            batch_size=self.batch_size,
            world_size=self.global_size,
            rank=self.global_rank,
            pad_last=self.pad_last,
            buffer_bytes=self._buffer_bytes,
            num_threads=self._num_threads,
            progress=self._progress,
        )

    def _delivery(self, layout: Layout, has_device_table: bool) -> Callable[[Run], Run]:
        if courier := self._courier(layout):
            return partial(delivery.send, courier)
        return delivery.to_host if self.dataset._device or has_device_table else delivery.unchanged

    def _current_pass(self) -> Pass:
        current = self._live.current
        return current if current and not current.exhausted else self._begin()

    def _begin(self) -> Pass:
        live = self._live
        live.cut_short()
        if not live.cursor.placed:
            live.cursor.move_to(live.cursor.epoch + 1)
        live.current = self._new_pass()
        return live.current

    def _new_pass(self) -> Pass:
        if self._assumes_alone:
            check_alone()
        live = self._live
        return Pass(live.job, live.cursor, live.stats, self._maps, self._epochs, self._worker())
