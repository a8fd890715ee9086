"""Ids to what was seen with them: how often they occurred, and their targets' means."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from merlin.loader.arguments import check_integer, check_number
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import HOST, to_host
from merlin.loader.columns.leaves import all_offsets, nest
from merlin.loader.graph import Columns, ColumnSelector, LearningOperator, Operator
from merlin.loader.graph.summaries import only_counts
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.base import (
    Derived,
    DerivingOperator,
    host_values,
    row_numbers,
    selector_schema,
)
from merlin.loader.ops.hashed_cross import hash_together
from merlin.loader.ops.schemas import check_name, check_numbers, derived
from merlin.loader.program import Emit, Instruction, Nulls, Step, Value
from merlin.loader.schema import ColumnSchema, Tags
from merlin.loader.schema.schema import Names, each_name
from merlin.loader.tables.counts import (
    Counts,
    Family,
    count_families,
    merge_by_name,
    valid_ids,
    without_histories,
)
from merlin.loader.tables.ids import as_ids
from merlin.loader.tables.index import IdIndex
from merlin.loader.tables.vocabulary import Vocabulary

_WAITING = 1 << 18
"""How many rows may wait to be grouped, if there are fewer groups than that."""

_Counted = dict[Family, Counts]

Lookup = tuple[IdIndex, HostArray]
"""The ids, and a row of values for each, with a last row for all other ids."""


class _Encoding(DerivingOperator, LearningOperator):
    """Looks each id up in a table, which `_lookup` makes of what was learned."""

    nulls = Nulls.CHOSEN

    @cached_property
    def _lookups(self) -> dict[str, Lookup]:
        return {}

    def _lookup(self, name: str) -> Lookup:
        raise NotImplementedError

    def lookup_of(self, name: str) -> Lookup:
        if name not in self._lookups:
            self._lookups[name] = self._lookup(name)
        return self._lookups[name]

    def _find(self, name: str, ids: ScalarColumn) -> tuple[HostArray, HostArray]:
        """The table of the column `name`, and each id's row in it."""
        index, table = self.lookup_of(name)
        return table, np.maximum(index.find(ids), -1)


class CountEncoding(_Encoding, builtin=True):
    """Gives `CE_<column>`: how often each id occurred in the data that a `Workflow` was fitted on.

    The counts are int64, and 0 for an id that did not occur. `partial_fit` adds to them. A
    history that is selected with the column that it lists gets that column's counts.

    Args:
        columns: the names or tags of the columns of ids, which then stay beside their counts. By
            default the counts take the place of all that are selected.
        share_histories: False treats a history like any other column of lists.

    Examples:
        >>> from merlin.loader import Dataset, Workflow, ops
        >>> workflow = Workflow(["item"] >> ops.CountEncoding()).fit(Dataset({"item": [7, 8, 7]}))
        >>> workflow.transform({"item": [7, 8, 9]})["CE_item"].to_list()
        [2, 1, 0]
    """

    unshown = ("columns", "share_histories")

    def __init__(self, *, columns: Columns | None = None, share_histories: bool = True) -> None:
        super().__init__(columns, share_histories=share_histories)
        self._shares = share_histories

    @only_counts
    def summarize(self, col_selector: ColumnSelector, batch: Batch) -> _Counted:
        schema = selector_schema(col_selector, batch)
        schema = schema if self._shares else without_histories(schema)
        return count_families(batch, schema, col_selector.names)

    def merge(self, first: _Counted, second: _Counted) -> _Counted:
        return merge_by_name(first, second)

    def finish(self, summary: _Counted) -> dict[str, Vocabulary]:
        found = {family: Vocabulary.from_counts(counts) for family, counts in summary.items()}
        return {name: seen for family, seen in found.items() for name in family}

    def update(self, learned: dict[str, Vocabulary], summary: _Counted) -> dict[str, Vocabulary]:
        found = {family: learned[family[0]].extended(counts) for family, counts in summary.items()}
        return {name: seen for family, seen in found.items() for name in family}

    def _derive(
        self, selected: Mapping[str, Value], columns: Mapping[str, Value], emit: Emit
    ) -> Iterator[Derived]:
        for name, x in selected.items():
            counts = derived(x.schema, f"CE_{name}", np.int64).with_tags(Tags.CONTINUOUS)
            yield emit.step(self, [x], [counts])[0], [x]

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        name, column = step.reads[0].name, to_host(columns[0])
        counts, places = self._find(name, ids := as_ids(host_values(column), name))
        return [nest(ScalarColumn.unchecked(counts[places], ids.valid), all_offsets(column))]

    def _lookup(self, name: str) -> Lookup:
        seen = self.learned[name]
        return IdIndex(seen, "what was counted"), np.append(seen.counts, 0)


@dataclass
class _Labels:
    """Sums of labels. Along the last axis is the number for each target, and then the sum."""

    by_fold: HostArray
    by_id: dict[str, list[pa.Table]]  # For each column: tables of an id, a fold, and those sums.
    has_rows: bool = True

    def merge(self, other: "_Labels") -> Self:
        self.by_fold = self.by_fold + other.by_fold
        self.has_rows |= other.has_rows
        for name, tables in self.by_id.items():
            tables += other.by_id[name]
            if sum(map(len, tables[1:])) > max(len(tables[0]), _WAITING):
                tables[:] = [_grouped(tables)]
        return self


@dataclass(frozen=True, eq=False)
class Folds(Instruction):
    """Each row's fold. Without all the columns `by`, it is `count`, which stands for none."""

    by: list[str]
    count: int

    def of(self, columns: Sequence[Column]) -> HostArray:
        for name, column in zip(self.by, columns, strict=True):
            if len(column.shape) > 1:
                raise ValueError(f"fold_by needs one value for each row, but {name!r} holds lists.")
        hashes = hash_together([host_values(column) for column in columns])
        return np.asarray(np.remainder(hashes, np.uint64(self.count)), np.int8)

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        if len(columns) < len(self.by):
            return [ScalarColumn.unchecked(np.full(rows.num_rows, self.count, np.int8))]
        return [ScalarColumn.unchecked(self.of(columns))]


class TargetEncoding(_Encoding, builtin=True):
    """Gives `TE_<column>_<target>`: the smoothed mean target of each id, as float32.

    A row's fold is a hash of its `fold_by` columns. It gets `(sum + p_smooth * prior) / (count +
    p_smooth)` over its id's rows in the other folds, where the prior is the mean of all rows in
    those folds. So its own label never reaches it. Only a request may lack `fold_by`, and then uses
    all folds. An unknown id gets the prior. A `Workflow` learns the sums; `partial_fit` adds more.

    Args:
        target: the name of a column of numbers, or several. Nulls and NaNs are not counted.
        fold_by: the columns whose values choose a row's fold, such as the user or an event's id.
        kfold: the number of folds.
        p_smooth: how many rows the prior counts for.
        columns: the names or tags of the columns of ids, which then stay beside their encodings.
            By default the encodings take the place of all that are selected.

    Examples:
        >>> from merlin.loader import Dataset, Workflow, ops
        >>> clicks = Dataset({"user": range(4), "item": [7, 7, 8, 8], "click": [1, 1, 1, 0]})
        >>> graph = ["item"] >> ops.TargetEncoding("click", fold_by="user", p_smooth=2)
        >>> Workflow(graph).fit(clicks).transform({"item": [7, 8, 9]})["TE_item_click"].to_list()
        [0.875, 0.625, 0.75]
    """

    def __init__(
        self,
        target: Names,
        *,
        fold_by: Names,
        kfold: int = 5,
        p_smooth: float = 20,
        columns: Columns | None = None,
    ) -> None:
        super().__init__(columns, target=target, fold_by=fold_by, kfold=kfold, p_smooth=p_smooth)
        self._targets, self._fold_by = (
            list(map(check_name, each_name(each))) for each in (target, fold_by)
        )
        if not (self._targets and self._fold_by):
            raise ValueError("target and fold_by must each name at least one column.")
        if set(self._targets) & set(self._fold_by):
            raise ValueError("fold_by cannot name a target, since the fold would give it away.")
        self._kfold = check_integer("kfold", kfold, 2, 100)
        self._p_smooth = check_number("p_smooth", p_smooth, 0)
        self._folds = Folds(self._fold_by, self._kfold)
        self.dependencies = self._fold_by + self._targets

    def learns_from(self, col_selector: ColumnSelector) -> list[str]:
        names = self._names(col_selector)
        if len(self._fold_by) == 1 and self._fold_by[0] in names:
            raise ValueError(
                f"fold_by cannot be just {self._fold_by[0]!r}, which is encoded: an id's rows "
                "would all be in one fold, and get the prior. Add a column, such as the time."
            )
        if encoded := [name for name in self._targets if name in names]:
            raise ValueError(
                f"The target {encoded[0]!r} cannot be encoded by itself. Leave it out."
            )
        return names

    def summarize(self, col_selector: ColumnSelector, batch: Batch) -> _Labels:
        schema = selector_schema(col_selector, batch)
        folds = self._folds.of([batch[name] for name in self._fold_by])
        labels = np.array([_labels(schema[name], batch) for name in self._targets])
        sums = np.concatenate([~np.isnan(labels), np.nan_to_num(labels)])
        by_fold = np.stack([np.bincount(folds, each, self._kfold) for each in sums], axis=1)
        by_id = {}
        for name in col_selector.names:
            ids = as_ids(host_values(column := to_host(batch[name])), name)
            rows = row_numbers(column)[HOST.valid_values(ids)]
            table = {"id": valid_ids(ids), "fold": folds[rows]}
            by_id[name] = [pa.table(table | {str(i): each[rows] for i, each in enumerate(sums)})]
        return _Labels(by_fold, by_id, batch.num_rows > 0)

    def merge(self, first: _Labels, second: _Labels) -> _Labels:
        return first.merge(second)

    def finish(self, summary: _Labels) -> dict[str, Any]:
        folds = np.count_nonzero(summary.by_fold[:, : len(self._targets)], axis=0)
        if summary.has_rows and folds.min() < 2:
            raise ValueError(
                f"The labels of {self._targets[folds.argmin()]!r} fill fewer than two folds of "
                f"fold_by={self._fold_by}, so a row has no others to be encoded by. Fit on more "
                "labelled rows, or choose a fold_by that has more values."
            )
        by_id = {name: _grouped(tables) for name, tables in summary.by_id.items()}
        return {"by_fold": summary.by_fold, "by_id": by_id}

    def update(self, learned: dict[str, Any], summary: _Labels) -> dict[str, Any]:
        earlier = {name: [table] for name, table in learned["by_id"].items()}
        return self.finish(_Labels(learned["by_fold"], earlier).merge(summary))

    def fitted(self, learned: dict[str, Any]) -> Operator:
        operator = super().fitted(learned)
        operator.dependencies = self._fold_by  # Only fitting reads the targets.
        return operator

    def _derive(
        self, selected: Mapping[str, Value], columns: Mapping[str, Value], emit: Emit
    ) -> Iterator[Derived]:
        keys = [columns[name] for name in self._fold_by if name in columns]
        (folds,) = emit.step(self._folds, [], [ColumnSchema("fold", dtype=np.int8)], optional=keys)
        for name, x in selected.items():
            means = (derived(x.schema, f"TE_{name}_{each}", np.float32) for each in self._targets)
            tagged = [column.with_tags(Tags.CONTINUOUS) for column in means]
            yield from ((each, [x]) for each in emit.step(self, [x, folds], tagged))

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        name, column, folds = step.reads[0].name, to_host(columns[0]), columns[1].values
        means, places = self._find(name, ids := as_ids(host_values(column), name))
        own, levels = folds[row_numbers(column)], all_offsets(column)
        found = (means[places, own, target] for target in range(len(self._targets)))
        return [nest(ScalarColumn.unchecked(each, ids.valid), levels) for each in found]

    def _lookup(self, name: str) -> Lookup:
        """The means by id, by the fold that is left out (the last is none), and by target."""
        table, by_fold = self.learned["by_id"][name], self.learned["by_fold"]
        ids = table["id"].combine_chunks().dictionary_encode()
        sums = np.zeros((len(ids.dictionary) + 1, *by_fold.shape))
        places = ids.indices.to_numpy(), table["fold"].to_numpy()
        sums[places] = np.stack([each.to_numpy() for each in table.columns[2:]], axis=1)
        # Added up anew for each fold: subtracting one from the total would leave a trace of it.
        others = 1 - np.eye(self._kfold + 1, self._kfold)
        counts, totals = np.split(others @ by_fold, 2, axis=-1)
        prior = totals / np.maximum(counts, 1)
        counts, totals = np.split(others @ sums, 2, axis=-1)
        weights = counts + self._p_smooth
        smoothed = (totals + self._p_smooth * prior) / np.where(counts, weights, 1)
        means = np.where(counts, smoothed, prior).astype(np.float32)
        return IdIndex(ids.dictionary, "what was encoded"), means


def _labels(target: ColumnSchema, batch: Batch) -> HostArray:
    """The target as float64, with NaN for nulls."""
    check_numbers(target)
    if target.is_list:
        raise ValueError(f"The target {target.name!r} must have one number for each row.")
    values = host_values(batch[target.name])
    labels = np.where(HOST.valid_values(values), values.numbers.astype(np.float64), np.nan)
    if np.isinf(labels).any():
        raise ValueError(f"The target {target.name!r} has infinite values. Put Clip first.")
    return labels


def _grouped(tables: list[pa.Table]) -> pa.Table:
    """One row for each id and fold. With one thread, the sums are the same in every run."""
    table = pa.concat_tables(tables)
    keys, sums = table.column_names[:2], table.column_names[2:]
    grouped = table.group_by(keys, use_threads=False).aggregate([(name, "sum") for name in sums])
    return grouped.select(keys + [f"{name}_sum" for name in sums]).rename_columns(keys + sums)
