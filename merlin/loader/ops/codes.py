"""Which code stands for an id, for unknown ids, and for nulls and padding."""

from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from merlin.loader.arguments import check_integer
from merlin.loader.arrow.nested import map_values
from merlin.loader.columns import Batch, Column
from merlin.loader.columns.convert import DType, holds
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.ops.schemas import with_codes
from merlin.loader.program import Emit, Instruction, Step, Value
from merlin.loader.schema import ColumnSchema
from merlin.loader.sources.frames import to_arrow
from merlin.loader.tables.ids import as_ids, described_as_ids
from merlin.loader.tables.index import IdIndex
from merlin.loader.tables.vocabulary import Vocabulary


class Buckets(NamedTuple):
    """The codes in `range(size)`, and that of nulls and padding."""

    size: int
    null: int

    @classmethod
    def of(cls, size: int, null_code: int | None) -> Self:
        after_last = size if size < 2**63 else -1  # int64 has no room after 2**63 buckets.
        return cls(size, checked_code("null_code", null_code, after_last))

    def describe(self, column: ColumnSchema) -> ColumnSchema:
        codes = with_codes(column, min(0, self.null), max(self.size - 1, self.null), self.null)
        return codes.with_facts(reserved=() if 0 <= self.null < self.size else (self.null,))


class Coding(NamedTuple):
    """The codes of a vocabulary, which count from `start` and pass over the `reserved` ones."""

    vocabulary: IdIndex
    start: int
    unknown: int
    null: int
    reserved: tuple[int, ...]  # Those of `unknown` and `null` that no id has, in order.
    skipped: tuple[int, ...]  # Those of them that lie between the codes of ids.
    dtype: DType
    counted: Vocabulary | None  # What `vocabulary` was made from, if that has counts.

    @classmethod
    def of(
        cls,
        vocabulary: IdIndex,
        first_size: int,
        start: int,
        unknown: int | None,
        null: int | None,
        dtype: DType,
        counted: Vocabulary | None,
    ) -> Self:
        """The first ids settle the codes for unknown ids and nulls, so that growth moves none."""
        first = range(start, start + first_size)
        unknown = checked_code("unknown", unknown, 0 if start else first.stop)
        spare = 0 if start else first.stop if unknown in first else unknown
        null = checked_code("null_code", null, spare)
        reserved = tuple(sorted(code for code in {unknown, null} if code not in first))
        skipped: list[int] = []
        for code in reserved:
            if start <= code < start + len(vocabulary) + len(skipped):
                skipped.append(code)
        coding = cls(vocabulary, start, unknown, null, reserved, tuple(skipped), dtype, counted)
        for code in unknown, null, max(start, coding.last):
            if not holds(dtype, code):
                raise ValueError(
                    f"{dtype} cannot hold the code {code}. Choose a wider dtype, or fewer ids."
                )
        return coding

    @property
    def last(self) -> int:
        return self.start + len(self.vocabulary) + len(self.skipped) - 1

    def describe(self, column: ColumnSchema) -> ColumnSchema:
        extremes = 0, self.unknown, self.null
        codes = with_codes(column, min(extremes), max(self.last, *extremes), self.null)
        return codes.with_dtype(self.dtype).with_facts(is_coded=True, reserved=self.reserved)

    def decode(self, codes: Any) -> list[Any]:
        """The ids as Python lists, with None for padding, nulls and unknown ids."""
        ids = to_arrow(self.vocabulary.ids)

        def look_up(values: pa.Array) -> pa.Array:
            if values.null_count == len(values):
                return values
            if not pa.types.is_integer(values.type):
                raise TypeError(f"Codes are integers, got {values.type}.")
            found = values.cast(pa.int64()).fill_null(-1).to_numpy()
            is_no_id = (found < self.start) | np.isin(found, self.reserved)
            if len(wrong := found[~is_no_id & (found > self.last)]):
                raise ValueError(
                    f"No id has the code {wrong[0]}: the last is {self.last}. Use the fit that "
                    "the model was trained with."
                )
            rows = found - self.start - np.searchsorted(self.skipped, found)
            return ids.take(pa.array(rows, mask=is_no_id))

        array = to_arrow(codes)
        whole = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        decoded: list[Any] = map_values(whole, look_up).to_pylist()
        return decoded

    def as_vocabulary(self) -> Vocabulary:
        if self.counted is not None:
            return self.counted
        size = len(self.vocabulary)
        return Vocabulary(to_arrow(self.vocabulary.ids), np.zeros(size, np.int64), size)


def lower_as_ids(x: Value, emit: Emit) -> Value:
    """Booleans and whole floats are ids too."""
    if x.dtype.kind not in "bf":
        return x
    return emit.step(AsIds(), [x], [described_as_ids(x.schema)])[0]


class AsIds(Instruction):
    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        column = columns[0].cpu()
        return [nest(as_ids(leaf(column), step.reads[0].name), all_offsets(column))]


def checked_code(argument: str, given: int | None, default: int) -> int:
    return default if given is None else check_integer(argument, given, -1, 2**62)
