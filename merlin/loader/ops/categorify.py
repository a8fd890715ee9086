"""Ids to their places in a vocabulary."""

import sys
from collections.abc import Mapping
from functools import reduce
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from merlin.loader.arguments import check_integer
from merlin.loader.arrays.libraries import is_instance
from merlin.loader.columns import Batch, ScalarColumn
from merlin.loader.columns.backends import HOST, Backend
from merlin.loader.columns.convert import DType, holds
from merlin.loader.graph import BoundSelector, Columns, ColumnSelector, LearningOperator
from merlin.loader.graph.node import as_selector
from merlin.loader.graph.summaries import in_threads
from merlin.loader.io.sources.frames import to_arrow
from merlin.loader.io.types.nested import map_values
from merlin.loader.kernels.arithmetic import BLANK, CODE, FIND, Instruction
from merlin.loader.kernels.lookup import UNKNOWN
from merlin.loader.kernels.memory import address
from merlin.loader.ops.base import Instructions, ValueOperator, as_codes, portable_ids
from merlin.loader.ops.schemas import with_codes
from merlin.loader.schema import ColumnSchema
from merlin.loader.schema.column_schema import value_dtype
from merlin.loader.tables.counts import Counts, merge_by_name
from merlin.loader.tables.files import read_ids
from merlin.loader.tables.ids import as_ids, described_as_ids
from merlin.loader.tables.index import IdIndex, id_kind
from merlin.loader.tables.vocabulary import Vocabulary, check_limits

_LEAST = "min_count", "freq_threshold"
_LIMITS = *_LEAST, "max_size"
_LEARNING = *_LIMITS, "shared", "count_columns"

CATEGORIFIED = "categorified"
"""The property of a column that holds a vocabulary's codes, and no longer the raw ids."""


class Coding(NamedTuple):
    vocabulary: IdIndex
    start: int
    unknown: int
    dtype: DType
    counted: Vocabulary | None  # What `vocabulary` was made from, if that has counts.

    def as_vocabulary(self) -> Vocabulary:
        if self.counted is not None:
            return self.counted
        size = len(self.vocabulary)
        return Vocabulary(to_arrow(self.vocabulary.ids), np.zeros(size, np.int64), size)

    def decode(self, codes: Any) -> list[Any]:
        """The ids as Python lists, with None for padding, nulls and unknown ids."""
        ids = to_arrow(self.vocabulary.ids)

        def look_up(values: pa.Array) -> pa.Array:
            if values.null_count == len(values):
                return values
            if not pa.types.is_integer(values.type):
                raise TypeError(f"Codes are integers, got {values.type}.")
            found = values.cast(pa.int64()).fill_null(-1).to_numpy()
            rows = found - self.start
            is_beyond = rows >= len(ids)
            if len(wrong := found[is_beyond & (found != self.unknown)]):
                raise ValueError(
                    f"No id has the code {wrong[0]}: the last is {self.start + len(ids) - 1}. Use "
                    "the fit that the model was trained with."
                )
            return ids.take(pa.array(rows, mask=is_beyond | (rows < 0)))

        array = to_arrow(codes)
        whole = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        decoded: list[Any] = map_values(whole, look_up).to_pylist()
        return decoded


class Categorify(ValueOperator[Coding], LearningOperator, builtin=True):
    """Gives `vocabulary[i]` the code `start + i`, and every other id the code `unknown`.

    Without a vocabulary, a `Workflow` learns one, in which the most frequent ids come first.
    `vocabulary`, `start`, `unknown`, `min_count`, `max_size` and `dtype` may be dicts by column.

    Args:
        vocabulary: integers or strings: a `Vocabulary`, an array, a list, or the path of a `.npy`
            file, of Parquet with one column, or of a `.txt` file with one string a line.
        start: the code of the first id.
        unknown: the code of an id that is not in the vocabulary.
        columns: the names or tags of the columns to work on; by default all that are selected.
        min_count: how often an id must occur to get a code; by default once.
        freq_threshold: NVTabular's name for `min_count`.
        max_size: the most ids that a vocabulary may have.
        shared: the name of one vocabulary for all the columns. By default each has its own.
        count_columns: the names or tags of the columns whose ids are counted for the `shared`
            vocabulary; by default all. Leave out histories, which repeat each event many times.
        dtype: the integer type of the codes; by default int64.
        out_path: accepted for code that was written for NVTabular. It has no effect.

    Examples:
        >>> from merlin.loader import Dataset, Workflow, ops
        >>> graph = ["city"] >> ops.Categorify(["Lima", "Oslo"])
        >>> graph.transform({"city": ["Oslo", "Pune", "Lima"]})["city"].to_list()
        [2, 0, 1]
        >>> visits = Dataset({"city": ["Oslo", "Pune", "Oslo"]})
        >>> workflow = Workflow(["city"] >> ops.Categorify(min_count=2)).fit(visits)
        >>> workflow.transform({"city": ["Oslo", "Pune"]})["city"].to_list()
        [1, 0]
    """

    handles_nulls = True
    unshown = ("columns", *_LEARNING, "dtype", "out_path")

    def __init__(
        self,
        vocabulary: Any = None,
        start: Any = 1,
        unknown: Any = 0,
        *,
        columns: Columns | None = None,
        min_count: int | Mapping[str, int] | None = None,
        freq_threshold: int | Mapping[str, int] | None = None,
        max_size: int | Mapping[str, int] | None = None,
        shared: str | None = None,
        count_columns: Columns | None = None,
        dtype: DTypeLike | Mapping[str, DTypeLike] | None = None,
        out_path: object = None,
    ) -> None:
        values = min_count, freq_threshold, max_size, shared, count_columns
        learning = dict(zip(_LEARNING, values, strict=True))
        _check_learning(vocabulary, start, unknown, learning)
        self._indexes: dict[int, IdIndex] = {}  # Columns that have one vocabulary share its index.
        super().__init__(columns, vocabulary=vocabulary, start=start, unknown=unknown, dtype=dtype)
        # Their dicts only set limits, and do not choose the columns.
        self._builtin_arguments |= {
            key: dict(value) if isinstance(value, Mapping) else value
            for key, value in learning.items()
        } | {"out_path": None}
        self.shared = shared
        self._counted = None if count_columns is None else as_selector(count_columns)
        for limit in min_count, freq_threshold, max_size:
            for name in limit if isinstance(limit, Mapping) else [""]:
                self._limits(name)

    @property
    def needs_fit(self) -> bool:
        return self._builtin_arguments["vocabulary"] is None

    @property
    def admits_ids_later(self) -> bool:
        """Whether `partial_fit` can give a code to an id that earlier rows had as unknown."""
        limits = (self._builtin_arguments[key] or 1 for key in _LEAST)
        least = (n for one in limits for n in (one.values() if isinstance(one, Mapping) else [one]))
        return self._counted is not None or any(n and n > 1 for n in least)

    def learns_from(self, col_selector: ColumnSelector) -> list[str]:
        assert isinstance(col_selector, BoundSelector)
        names = self._names(col_selector)
        selected = col_selector.schema.select_by_name(names)
        for key in _LIMITS:
            if isinstance(limits := self._builtin_arguments[key], Mapping):
                selected.select_by_name(list(limits))  # A misspelt name would set no limit.
        for column in selected:
            if column.dtype is not None:
                id_kind(described_as_ids(column))
        if self._counted is None:
            return names
        if not (counted := self._counted.resolve(selected)):
            raise ValueError(f"count_columns selects none of the columns {names}.")
        return counted

    def summarize(self, col_selector: ColumnSelector, batch: Batch) -> dict[str, Counts]:
        counts = {name: Counts.of(batch[name], name) for name in col_selector.names}
        shared = self.shared
        return {shared: reduce(Counts.merge, counts.values())} if shared and counts else counts

    def merge(self, first: dict[str, Counts], second: dict[str, Counts]) -> dict[str, Counts]:
        return merge_by_name(first, second)

    def finish(self, summary: dict[str, Counts]) -> dict[str, Vocabulary]:
        def vocabulary(name: str) -> Vocabulary:
            return Vocabulary.from_counts(summary[name], *self._limits(name))

        return dict(zip(summary, in_threads(vocabulary, list(summary)), strict=True))

    def update(
        self, learned: dict[str, Vocabulary], summary: dict[str, Counts]
    ) -> dict[str, Vocabulary]:
        return {
            name: vocabulary.extended(summary[name], *self._limits(name))
            for name, vocabulary in learned.items()
        }

    def fitted(self, learned: dict[str, Vocabulary]) -> Self:
        cleared = dict.fromkeys(_LEARNING)
        if self.shared and learned:
            return self.with_arguments(vocabulary=learned[self.shared], **cleared)
        return self._for_columns(learned, vocabulary=learned, **cleared)

    def codings(self, col_selector: ColumnSelector) -> dict[str, Coding]:
        return {name: self._setting(name) for name in self._names(col_selector)}

    def portable_config(self) -> dict[str, Any]:
        config = super().portable_config()
        given, read = (
            config["vocabulary"],
            {k: v.vocabulary.ids for k, v in self._settings.items()},
        )
        if isinstance(given, Mapping):
            given = {name: portable_ids(each, read[name]) for name, each in given.items()}
        elif read and given is not None:
            given = portable_ids(given, next(iter(read.values())))
        return config | {"vocabulary": given}

    def _limits(self, name: str) -> tuple[int, int | None]:
        given = (self._builtin_arguments[key] for key in _LIMITS)
        least, alias, most = (
            each.get(name) if isinstance(each, Mapping) else each for each in given
        )
        return check_limits(least if least is not None else alias or 1, most)

    def _prepare(self, vocabulary: Any, start: Any, unknown: Any, dtype: Any) -> Coding:
        start = check_integer("start", start, 0, 2**62)
        unknown = check_integer("unknown", unknown, -1, 2**62)
        if vocabulary is None and not self.needs_fit:
            raise ValueError("The dict of vocabularies has none for this column.")
        if id(vocabulary) not in self._indexes:
            ids = np.empty(0, np.int64) if vocabulary is None else _checked_ids(vocabulary)
            self._indexes[id(vocabulary)] = IdIndex(ids, "vocabulary")
        index = self._indexes[id(vocabulary)]
        dtype = np.dtype(np.int64) if dtype is None else value_dtype(dtype)
        if dtype.kind not in "iu":
            raise TypeError(f"Codes are integers, so dtype cannot be {dtype}.")
        for code in unknown, start + max(0, len(index) - 1):
            if not holds(dtype, code):
                raise ValueError(
                    f"{dtype} cannot hold the code {code}. Choose a wider dtype, or fewer ids."
                )
        counted = vocabulary if isinstance(vocabulary, Vocabulary) else None
        return Coding(index, start, unknown, dtype, counted)

    def _output_schema(self, column: ColumnSchema, coding: Coding) -> ColumnSchema:
        coding.vocabulary.check(described_as_ids(column))
        last = coding.start + len(coding.vocabulary) - 1
        codes = with_codes(column, min(0, coding.unknown), max(0, last, coding.unknown))
        return codes.with_dtype(coding.dtype).with_properties({CATEGORIFIED: True})

    def _compute(self, values: ScalarColumn, coding: Coding, name: str) -> ScalarColumn:
        values = as_ids(values, name)
        if values.valid is not None or coding.unknown != coding.start + UNKNOWN:
            return _encoded(HOST, values, coding)
        codes = coding.vocabulary.find(values)
        codes += coding.start
        return ScalarColumn.unchecked(codes.astype(coding.dtype, copy=False))

    def _instructions(self, before: DType, after: DType, coding: Coding) -> Instructions:
        if (slots := coding.vocabulary.signed_slots) is None or before.kind == "f":
            return None
        return [
            Instruction(FIND, (address(slots), len(slots)), keeps=slots),
            Instruction(CODE, (coding.start, coding.unknown)),
            Instruction(BLANK, (0 if coding.start else coding.unknown, 0)),
        ]

    def _compute_on_device(
        self, backend: Backend, values: ScalarColumn, coding: Coding
    ) -> ScalarColumn | None:
        return None if values.dtype.kind in "bf" else _encoded(backend, values, coding)


def _encoded(backend: Backend, values: ScalarColumn, coding: Coding) -> ScalarColumn:
    rows = coding.vocabulary.find(values)
    unknown = coding.unknown if backend.on_host else backend.device.scalar(coding.unknown, "i8")
    codes = backend.xp.where(rows < 0, unknown, rows + coding.start)
    column = as_codes(backend, codes, values.valid, 0 if coding.start else coding.unknown)
    if coding.dtype == np.int64:
        return column
    return ScalarColumn.unchecked(backend.device.cast(column.stored, coding.dtype), values.valid)


def _check_learning(vocabulary: Any, start: Any, unknown: Any, learning: dict[str, Any]) -> None:
    given = [key for key, value in learning.items() if value is not None]
    if vocabulary is not None and given:
        raise ValueError(f"{given[0]} applies to a vocabulary that is learned, not to a given one.")
    if {"min_count", "freq_threshold"} <= set(given):
        raise ValueError("freq_threshold is another name for min_count. Give only one of them.")
    if (shared := learning["shared"]) is None:
        if "count_columns" in given:
            raise ValueError(
                "count_columns needs shared=, or the other columns would have no vocabulary."
            )
    elif not (shared and isinstance(shared, str)):
        raise TypeError(f"shared is the name of the vocabulary, such as 'item'; got {shared!r}.")
    elif any(isinstance(each, Mapping) for each in (start, unknown, *learning.values())):
        raise ValueError("A shared vocabulary has one set of codes and limits, not a dict of them.")


def _checked_ids(vocabulary: Any) -> Any:
    if isinstance(vocabulary, Integral):
        raise TypeError(
            f"A vocabulary lists the ids in the order of their codes, got {vocabulary}. A dict "
            "gives one for each column; for a dict of id to code, use sorted(ids, key=ids.get)."
        )
    if _is_value_counts(vocabulary):
        raise ValueError(
            "This series looks like the result of value_counts(), whose values are counts and "
            "whose index holds the ids. Pass counts.index, or let a Workflow learn the vocabulary. "
            "If the values are the ids, pass series.to_numpy()."
        )
    return read_ids(vocabulary)


def _is_value_counts(series: Any) -> bool:
    """pandas 2 names the result. pandas 1 leaves only falling counts under an index of ids."""
    if not is_instance(series, "pandas", "Series") or series.dtype.kind not in "iuf":
        return False
    if series.name in ("count", "proportion"):
        return True
    is_falling = len(series) > 1 and series.is_monotonic_decreasing and series.iloc[-1] > 0
    is_falling = is_falling and not is_instance(series.index, "pandas", "RangeIndex")
    return bool(is_falling and sys.modules["pandas"].__version__.startswith("1."))
