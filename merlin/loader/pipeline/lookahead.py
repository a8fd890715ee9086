"""How many batches are made at once, and ahead of the caller. It never decides their rows."""

import math

from merlin.loader.arrays import Strings
from merlin.loader.columns import Batch, Column
from merlin.loader.columns.leaves import innermost
from merlin.loader.pipeline.config import LoaderConfig, heaviest_row
from merlin.loader.schema import ColumnSchema

_BUNDLE_BYTES = 16 << 20
_BUNDLE_STEPS = 128
_APART_STEPS, _APART_ROWS = 32, 1 << 14
"""For a graph with a user's operator, whose extras may be of any size."""


class Lookahead:
    """Keeps the batches that wait within a quarter of the buffer.

    An operator can add lists and strings of any length, so those are measured as they are made.
    """

    def __init__(self, config: LoaderConfig) -> None:
        program, reader = config.program, config.reader
        self._threads, self._budget = config.num_threads, config.buffer_bytes // 4
        self._most_steps = _BUNDLE_STEPS
        if not program.rowwise:
            apart = min(_APART_STEPS, _APART_ROWS // config.step_rows)
            self._most_steps = 1 if program.defers else apart
        sizes = {column.name: _row_bytes(column) for column in program.output_schema}
        self._varying = [name for name, size in sizes.items() if size is None and program.steps]
        self._fixed_bytes = config.step_rows * sum(filter(None, sizes.values()))
        read = max(reader.row_bytes, 0 if config.plan.shuffle else heaviest_row(reader))
        self._least_bytes = self._batch_bytes = max(config.step_rows * read, self._fixed_bytes)
        self._is_known = not self._varying
        # Bundles that are only slices leave threads little to do but compete for the GIL.
        is_sliced = not program.steps and None not in sizes.values()
        self._shares = 1 + min(self._threads, 3 if is_sliced else self._threads)

    @property
    def steps_per_bundle(self) -> int:
        """Batches that one task prepares together, to spread the cost of Python and the GIL."""
        if not self._is_known:
            return 1
        bundle_bytes = min(_BUNDLE_BYTES, self._budget // self._shares)
        return max(1, min(self._most_steps, bundle_bytes // self._batch_bytes))

    @property
    def bundles(self) -> int:
        """How many may be under way beside the one that the caller waits for."""
        if not self._is_known:
            return 0
        affordable = self._budget // (self.steps_per_bundle * self._batch_bytes)
        return max(2, min(2 * self._threads + 2, affordable))

    def measure(self, made: Batch, steps: int) -> None:
        """Larger batches count at once, and smaller ones gradually."""
        if self._varying:
            size = self._fixed_bytes + sum(_bytes(made[name]) for name in self._varying) // steps
            self._batch_bytes = max(size, self._least_bytes, self._batch_bytes * 7 // 8)
            self._is_known = True


def _row_bytes(column: ColumnSchema) -> int | None:
    """None if the schema does not tell."""
    sizes = column.shape[1:]
    if column.dtype is None or column.dtype == object or None in sizes:
        return None
    return math.prod(filter(None, sizes)) * column.dtype.itemsize


def _bytes(column: Column) -> int:
    values = innermost(column)
    if isinstance(values, Strings):
        return values.nbytes
    return int(math.prod(values.shape) * column.dtype.itemsize)
