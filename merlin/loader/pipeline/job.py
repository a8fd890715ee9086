"""A loader's settled arguments."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from merlin.loader.graph.program import Program
from merlin.loader.io.source import Reader
from merlin.loader.pipeline.layout import Layout, Run
from merlin.loader.plan.epoch import Plan

_RUN_BYTES = 16 << 20
_RUN_STEPS = 128
_ASSUMED_LIST_LENGTH = 16


@dataclass(frozen=True)
class Job:
    """What a pass needs. It does not refer to the loader, so that no cycle keeps threads alive."""

    reader: Reader
    program: Program
    plan: Plan
    layout: Layout
    deliver: Callable[[Run], Run]  # On a worker thread, before the layout.
    batch_size: int
    world_size: int
    rank: int
    pad_last: bool
    buffer_bytes: int
    num_threads: int
    progress: bool

    @cached_property
    def steps_per_run(self) -> int:
        """Batches that one task prepares together, to spread the cost of Python and the GIL."""
        if not self.program.rowwise:
            return 1
        run_bytes = min(_RUN_BYTES, self._bytes_ahead // (self.num_threads + 1))
        return max(1, min(_RUN_STEPS, run_bytes // self._batch_bytes))

    @cached_property
    def runs_ahead(self) -> int:
        affordable = self._bytes_ahead // (self.steps_per_run * self._batch_bytes)
        return max(2, min(2 * self.num_threads + 2, affordable))

    @property
    def _bytes_ahead(self) -> int:
        return self.buffer_bytes // 4

    @cached_property
    def _batch_bytes(self) -> int:
        """A rough size, which decides how far ahead work runs but never the order of rows."""
        output = sum(
            math.prod(_ASSUMED_LIST_LENGTH if size is None else size for size in column.shape[1:])
            * (8 if column.dtype is None else column.dtype.itemsize)
            for column in self.program.output_schema
        )
        return self.batch_size * max(output, self.reader.row_bytes, 1)
