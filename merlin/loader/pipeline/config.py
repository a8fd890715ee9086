"""A loader's settled arguments: what it reads, in how large windows, and how far ahead."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from merlin.loader.dataset.contents import Contents
from merlin.loader.dataset.dataset import Dataset, contents_of
from merlin.loader.dataset.reader import Reader
from merlin.loader.errors import PerformanceWarning
from merlin.loader.graph import binder
from merlin.loader.graph.purposes import Purpose
from merlin.loader.graph.samples import samplers, typed_schema
from merlin.loader.graph.server import loader_program
from merlin.loader.pipeline.batch_format import BatchFormat, Bundle
from merlin.loader.pipeline.packed_plan import PackedPlan
from merlin.loader.pipeline.pushdown import Pushdown
from merlin.loader.pipeline.tokens import TokenBudget
from merlin.loader.plan import Plan
from merlin.loader.program import Program
from merlin.loader.program.runner import Runner
from merlin.loader.schema import Schema
from merlin.loader.workflow.as_transforms import FittedTransforms

_MAX_WINDOW_ROWS = 1 << 30
"""With groups under the same limit, places in a window fit in 32 bits."""
_INDEX_BYTES = 4
_LARGE_GROUP_BYTES = 1 << 25
LEAST_STREAMED_ROWS = 1024
_WINDOW_BATCHES, _SMALL_WINDOW_BYTES = 32, 1 << 24


@dataclass(frozen=True)
class LoaderConfig:
    """What a pass needs. It does not refer to the loader, so that no cycle keeps threads alive."""

    reader: Reader
    program: Program
    plan: Plan
    format: BatchFormat
    transfer: Callable[[Bundle], Bundle]  # Called on a worker thread, before the format.
    batch_size: int
    world_size: int
    rank: int
    check_ranks: Callable[[], None]  # Called before each pass.
    pad_last: bool
    add_mask: bool
    buffer_bytes: int
    num_threads: int
    progress: bool

    @property
    def budget(self) -> TokenBudget | None:
        return self.plan.budget if isinstance(self.plan, PackedPlan) else None

    @property
    def step_rows(self) -> int:
        """About how many rows a batch has."""
        if self.budget is None or self.pad_last:
            return self.batch_size
        return _rows_in_budget(self.budget, self.reader, self.batch_size)

    @cached_property
    def pushdown(self) -> Pushdown:
        return Pushdown(self.program, self.reader)

    @property
    def runner(self) -> Runner:
        """For the batches that are cut from a window."""
        return self.pushdown.late


def bind(
    dataset: Dataset, schema: Schema, transforms: Any, purpose: Purpose
) -> tuple[Program, Contents]:
    """The graph, bound to `schema`, and the data set as the graph reads it."""
    if isinstance(transforms, FittedTransforms):
        program, dataset = transforms.bind(dataset, schema, purpose)
    else:
        schema = typed_schema(dataset, schema)
        program = loader_program(
            binder.bind(transforms, schema, *samplers(dataset, schema)), purpose
        )
    return program, contents_of(dataset)


def least_window_rows(budget: TokenBudget, reader: Reader, batch_size: int) -> int:
    """No batch of a budget spans two windows, so those of a tiny buffer must hold several."""
    batch = _rows_in_budget(budget, reader, batch_size)
    return max(batch, min(_WINDOW_BATCHES * batch, _SMALL_WINDOW_BYTES // reader.row_bytes))


def _rows_in_budget(budget: TokenBudget, reader: Reader, batch_size: int) -> int:
    return max(1, min(batch_size, budget.tokens * sum(reader.group_rows) // max(1, budget.total)))


def window_rows(reader: Reader, buffer_bytes: int, shuffle: bool) -> int:
    """A shuffled window draws from all over the data. One in order may hold only heavy rows."""
    reader.check_fits(LEAST_STREAMED_ROWS)
    size = reader.row_bytes if shuffle else max(reader.row_bytes, heaviest_row(reader))
    return max(1, min(buffer_bytes // (size + _INDEX_BYTES), _MAX_WINDOW_ROWS))


def heaviest_row(reader: Reader) -> int:
    """The mean in the heaviest group. One of a few rows is no danger, however long they are."""
    shares = np.minimum(reader.group_rows, LEAST_STREAMED_ROWS) / LEAST_STREAMED_ROWS
    return int((reader.row_bytes_by_group * shares).max(initial=0))


def check_groups(reader: Reader, plan: Plan, buffer_bytes: int) -> None:
    """Refuse what a shuffle cannot hold, and say when it must decode the same bytes many times."""
    remedy = "Rewrite the data in smaller row groups with `merlin-loader convert SRC DST`."
    most = (
        plan.run_rows if plan.run_rows and reader.seeks and plan.parts_per_chunk == 1 else math.inf
    )
    held = sorted((min(rows, most) for rows in reader.group_rows), reverse=True)
    together = sum(held[: 2 * plan.parts_per_chunk])
    if together > 2 * _MAX_WINDOW_ROWS or max(held, default=0) > _MAX_WINDOW_ROWS:
        raise ValueError(f"{together:,} rows are too many to shuffle in one window. {remedy}")
    reader.check_fits(most, 2 * _INDEX_BYTES)  # A row's place in its run and in its window.
    if plan.run_rows is None or reader.seeks or reader.is_cached:
        return
    sizes = np.maximum(reader.row_bytes_by_group, reader.row_bytes) * reader.group_rows
    size, rows = max(zip(sizes, reader.group_rows, strict=True))
    if size > max(buffer_bytes, _LARGE_GROUP_BYTES) and rows > plan.run_rows:
        warnings.warn(
            f"A group has {rows:,} rows (about {size / 1e6:,.0f} MB), more than buffer_size, and "
            "can only be read whole. To mix it with others, each epoch reads it several times, "
            f"which is slow. {remedy}",
            PerformanceWarning,
            stacklevel=4,
        )


def check_steps(plan: Plan, world_size: int, batch_size: int) -> None:
    rows, steps = sum(plan.group_rows), plan.steps(world_size, batch_size)
    size, limits = str(batch_size), "batch_size"
    if isinstance(plan, PackedPlan):
        size, limits = f"{batch_size} rows or {plan.budget.tokens} items", "batch_size or budget"
    if rows < steps * world_size:
        raise ValueError(
            f"{rows} rows on {world_size} ranks in batches of {size} would "
            "leave a rank with an empty batch. Pass pad_last=True or drop_last=True."
        )
    if rows and not steps:
        raise ValueError(
            f"drop_last would drop all {rows} rows, which do not fill a batch of "
            f"{size} on every rank. Use a smaller {limits}, or pad_last=True instead."
        )
