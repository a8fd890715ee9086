"""Ids to their places in a vocabulary."""

import sys
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader.arguments import check_integer
from merlin.loader.arrays.libraries import is_instance
from merlin.loader.columns import Batch
from merlin.loader.graph import BoundSelector, Columns, ColumnSelector, LearningOperator
from merlin.loader.graph.node import as_selector
from merlin.loader.graph.summaries import in_threads, only_counts
from merlin.loader.kernels.lookup import ABSENT
from merlin.loader.ops.base import ValueOperator, portable_ids, selector_schema
from merlin.loader.ops.codes import Coding, lower_as_ids
from merlin.loader.program import Emit, Value
from merlin.loader.program.codes import Code, Find
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.schema.column_schema import value_dtype
from merlin.loader.tables.counts import (
    Counts,
    Family,
    count_families,
    families,
    merge_by_name,
    without_histories,
)
from merlin.loader.tables.files import read_ids
from merlin.loader.tables.ids import described_as_ids, refuse_codes
from merlin.loader.tables.index import IdIndex, id_kind
from merlin.loader.tables.vocabulary import Vocabulary, check_limits, holds_codes

_LEAST = "min_count", "freq_threshold"
_LIMITS = *_LEAST, "max_size"
_LEARNING = *_LIMITS, "shared", "count_columns"
_SELDOM = "share_histories", "null_code", "takes_codes", "first_size", "out_path"

_Summary = dict[Family, Counts]
_Learned = dict[str, Vocabulary | tuple[Vocabulary, int]]
"""By column or shared name. A vocabulary that has been updated comes with its first size."""


class Categorify(ValueOperator[Coding], LearningOperator, builtin=True):
    """Gives `vocabulary[i]` the code `start + i`, and every other id the code `unknown`.

    Without a vocabulary, a `Workflow` learns one, in which the most frequent ids come first. A
    history that is selected with the column that it lists shares that column's vocabulary. The
    vocabulary, the codes, the limits and `dtype` may be dicts by column.

    Args:
        vocabulary: integers or strings: a `Vocabulary`, an array, a list, or the path of a `.npy`
            file, of Parquet with one column, or of a `.txt` file with one string a line.
        start: the code of the first id.
        unknown: the code of an id that is not in the vocabulary. By default it is 0, or with
            `start=0` the code after the last.
        columns: the names or tags of the columns to work on; by default all that are selected.
        min_count: how often an id must occur to get a code; by default once.
        freq_threshold: NVTabular's name for `min_count`.
        max_size: the most ids that a vocabulary may have.
        shared: the name of one vocabulary for all the columns. By default each has its own.
        count_columns: the names or tags of the columns whose ids are counted for the `shared`
            vocabulary; by default all.
        dtype: the integer type of the codes; by default int64.
        share_histories: False treats a history like any other column of lists.
        null_code: what nulls and padding hold. By default it is 0. With `start=0` it is `unknown`,
            or if an id has that, the code after the last.
        takes_codes: whether to accept a column that is encoded already.
        first_size: how many ids the vocabulary had before `partial_fit`, which sets it. Later ids
            pass over the codes of unknown ids and nulls.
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

    unshown = ("unknown", "columns", *_LEARNING, "dtype", *_SELDOM)

    def __init__(
        self,
        vocabulary: Any = None,
        start: Any = 1,
        unknown: Any = None,
        *,
        columns: Columns | None = None,
        min_count: int | Mapping[str, int] | None = None,
        freq_threshold: int | Mapping[str, int] | None = None,
        max_size: int | Mapping[str, int] | None = None,
        shared: str | None = None,
        count_columns: Columns | None = None,
        dtype: DTypeLike | Mapping[str, DTypeLike] | None = None,
        share_histories: bool = True,
        null_code: int | Mapping[str, int] | None = None,
        takes_codes: bool = False,
        first_size: int | Mapping[str, int] | None = None,
        out_path: object = None,
    ) -> None:
        values = min_count, freq_threshold, max_size, shared, count_columns
        learning = dict(zip(_LEARNING, values, strict=True))
        codes = {"start": start, "unknown": unknown, "null_code": null_code}
        _check_learning(vocabulary, codes, learning)
        given = vocabulary.values() if isinstance(vocabulary, Mapping) else [vocabulary]
        self._takes_codes = takes_codes or all(map(holds_codes, given))
        self._indexes: dict[int, IdIndex] = {}  # Columns that have one vocabulary share its index.
        super().__init__(
            columns, vocabulary=vocabulary, **codes, dtype=dtype, first_size=first_size
        )
        # Their dicts only set limits, and do not choose the columns.
        self._builtin_arguments |= {
            key: dict(value) if isinstance(value, Mapping) else value
            for key, value in learning.items()
        } | {"share_histories": share_histories, "takes_codes": self._takes_codes, "out_path": None}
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
            self._check_raw(column)
            if column.dtype is not None:
                id_kind(described_as_ids(column))
        for owner, *histories in families(self._to_count(selected), names):
            for name in histories:
                if self._limits(name) not in (self._limits(owner), self._limits("")):
                    raise ValueError(
                        f"{name!r} shares the vocabulary of {owner!r}, so it cannot have limits of "
                        f"its own. Give them for {owner!r}, or encode it in another node."
                    )
        if self._counted is None:
            return names
        if not (counted := self._counted.resolve(selected)):
            raise ValueError(f"count_columns selects none of the columns {names}.")
        return counted

    @only_counts
    def summarize(self, col_selector: ColumnSelector, batch: Batch) -> _Summary:
        schema, names = self._to_count(selector_schema(col_selector, batch)), col_selector.names
        if self.shared and names:
            return {(self.shared,): Counts.together(batch, schema.select_by_name(names))}
        return count_families(batch, schema, names)

    def merge(self, first: _Summary, second: _Summary) -> _Summary:
        return merge_by_name(first, second)

    def finish(self, summary: _Summary) -> _Learned:
        def vocabulary(family: Family) -> Vocabulary:
            return Vocabulary.from_counts(summary[family], *self._limits(family[0]))

        found = zip(summary, in_threads(vocabulary, list(summary)), strict=True)
        return {name: each for family, each in found for name in family}

    def update(self, learned: _Learned, summary: _Summary) -> _Learned:
        (vocabularies, first_sizes), updated = _apart(learned), dict(learned)
        for family, counts in summary.items():
            grown = vocabularies[family[0]].extended(counts, *self._limits(family[0]))
            updated |= dict.fromkeys(family, (grown, first_sizes[family[0]]))
        return updated

    def fitted(self, learned: _Learned) -> Self:
        (ids, sizes), cleared = _apart(learned), dict.fromkeys(_LEARNING)
        if (name := self.shared) and learned:
            return self.with_arguments(vocabulary=ids[name], first_size=sizes[name], **cleared)
        return self._for_columns(learned, vocabulary=ids, first_size=sizes, **cleared)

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

    def _to_count(self, schema: Schema) -> Schema:
        return schema if self._builtin_arguments["share_histories"] else without_histories(schema)

    def _limits(self, name: str) -> tuple[int, int | None]:
        given = (self._builtin_arguments[key] for key in _LIMITS)
        least, alias, most = (
            each.get(name) if isinstance(each, Mapping) else each for each in given
        )
        return check_limits(least if least is not None else alias or 1, most)

    def _prepare(
        self, vocabulary: Any, start: Any, unknown: Any, null_code: Any, dtype: Any, first_size: Any
    ) -> Coding:
        start = check_integer("start", start, 0, 2**62)
        if vocabulary is None and not self.needs_fit:
            raise ValueError("The dict of vocabularies has none for this column.")
        if id(vocabulary) not in self._indexes:
            ids = np.empty(0, np.int64) if vocabulary is None else _checked_ids(vocabulary)
            self._indexes[id(vocabulary)] = IdIndex(ids, "vocabulary")
        size = len(index := self._indexes[id(vocabulary)])
        size = size if first_size is None else check_integer("first_size", first_size, 0, size)
        dtype = np.dtype(np.int64) if dtype is None else value_dtype(dtype)
        if dtype.kind not in "iu":
            raise TypeError(f"Codes are integers, so dtype cannot be {dtype}.")
        counted = vocabulary if isinstance(vocabulary, Vocabulary) else None
        return Coding.of(index, size, start, unknown, null_code, dtype, counted)

    def _check_raw(self, column: ColumnSchema) -> None:
        if not self._takes_codes:
            refuse_codes(column, "this Categorify", "Encode it once, from the raw data.")

    def _output_schema(self, column: ColumnSchema, coding: Coding) -> ColumnSchema:
        self._check_raw(column)
        coding.vocabulary.check(described_as_ids(column))
        return coding.describe(column)

    def _lower(self, coding: Coding, emit: Emit, x: Value) -> Value:
        rows = emit(Find(coding.vocabulary, blank=ABSENT), lower_as_ids(x, emit))
        code = Code(coding.start, coding.unknown, coding.skipped, coding.dtype, blank=coding.null)
        return emit(code, rows)


def _apart(learned: _Learned) -> tuple[dict[str, Vocabulary], dict[str, int]]:
    """The vocabularies, and their first sizes."""
    pairs = {
        n: each if isinstance(each, tuple) else (each, len(each)) for n, each in learned.items()
    }
    return {n: pair[0] for n, pair in pairs.items()}, {n: pair[1] for n, pair in pairs.items()}


def _check_learning(vocabulary: Any, codes: dict[str, Any], learning: dict[str, Any]) -> None:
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
    elif any(isinstance(each, Mapping) for each in (codes | learning).values()):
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
