"""Random ids to train against."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from merlin.loader import arrays
from merlin.loader.arguments import check_integer, check_number
from merlin.loader.arrays import Strings
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import to_host
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.columns.rows import without_filler
from merlin.loader.graph import (
    BoundSelector,
    Columns,
    ColumnSelector,
    LearningOperator,
    OperatorTraits,
)
from merlin.loader.graph.per_batch import publish
from merlin.loader.kernels.hashing import hash_integers, hash_strings
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.base import (
    ColumnOperator,
    host_values,
    portable_ids,
    row_numbers,
    selector_schema,
)
from merlin.loader.ops.id_pool import IdPool
from merlin.loader.ops.schemas import check_free, check_name, derived
from merlin.loader.plan import derive_key
from merlin.loader.program import Emit, Nulls, Step, Value
from merlin.loader.program.values import Remains, by_name
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.schema import Names, each_name
from merlin.loader.tables.counts import Counts, without_histories
from merlin.loader.tables.ids import as_ids, described_as_ids, refuse_codes
from merlin.loader.tables.index import IdIndex, id_kind
from merlin.loader.tables.vocabulary import Vocabulary, holds_codes

_MAX_REDRAWS = 1000
_REDRAWS_FOR_EACH = 20  # Without replacement, the last of k ids may be one in k.
_LOG_Q = "__log_q"
_ORDER = (
    "Put it before Categorify, or leave out its ids, which a Workflow then learns as codes. If "
    "they belong to another column, name that with columns=."
)

_Draw = Callable[[HostArray, int], HostArray]
"""Gives a place in the pool for each of some slots among all rows' negatives, in a round."""


class _Seen(NamedTuple):
    counts: Counts
    dtype: str
    rows: int


class NegativeSampler(ColumnOperator, LearningOperator, builtin=True):
    """Adds a column of random ids, drawn from `batch.rng` or by each row's `fixed_by`.

    The columns that are selected by name or tag are the positives: a row never draws its own ids in
    them, nor their codes for unknown ids and padding. A workflow leaves this operator out when it
    serves a request.

    Args:
        ids: integers or strings, in any form that `Categorify` takes a vocabulary in. Without
            them, a `Workflow` learns them, and their counts, from the selected columns.
        k: how many to draw for each row.
        name: the name of the new `(rows, k)` column.
        weights: how likely each of the given ids is, in proportion. By default all are alike.
        power: makes each id as likely as its count to this power. For ids that are learned it is
            1 by default, and 0 makes all alike. It also applies to a given `Vocabulary`.
        log_q: also add `name__log_q`, and the same for each selected column: the float32 log of an
            id's probability in one draw, and 0 for an id that is absent or is never drawn.
        per_batch: draw `k` ids for the whole batch, which may be any row's own. Later operators
            reach them and their `log_q`, which then leave the graph as extras.
        replace: whether a row may draw an id more than once.
        fixed_by: columns of ids, such as the user, whose values and `name` alone decide a row's
            draws. The operator then also runs in a loader with `training=False`.
        columns: the positives, in place of the selected columns. A list needs them.
        takes_codes: whether a given `Vocabulary` may be drawn from beside encoded columns.
        blind: count and draw ids as they are, with no regard to reserved codes, to histories, or
            to a row's own ids outside `columns`. Later operators then miss those of `per_batch`.

    Examples:
        >>> from merlin.loader import Dataset, Workflow, ops
        >>> graph = ["item"] >> ops.NegativeSampler([7, 8], 3, "others")
        >>> graph.transform({"item": [7, 8]})["others"].to_list()
        [[8, 8, 8], [7, 7, 7]]
        >>> graph = ["item"] >> ops.NegativeSampler(k=3, name="others", log_q=True)
        >>> workflow = Workflow(graph).fit(Dataset({"item": [7, 7, 7, 8]}))
        >>> list(workflow.transform({"item": [7, 8]}, training=True))
        ['item', 'others', 'others__log_q', 'item__log_q']
    """

    training_only = True
    unshown = (
        *("weights", "power", "log_q", "per_batch", "replace", "fixed_by"),
        *("columns", "takes_codes", "blind"),
    )

    def __init__(
        self,
        ids: Any = None,
        k: int | None = None,
        name: str | None = None,
        weights: Any = None,
        *,
        power: float | None = None,
        log_q: bool = False,
        per_batch: bool = False,
        replace: bool = True,
        fixed_by: Names | None = None,
        columns: Columns | None = None,
        takes_codes: bool = False,
        blind: bool = False,
    ) -> None:
        options = {"weights": weights, "power": power, "log_q": log_q, "per_batch": per_batch}
        options |= {"replace": replace, "fixed_by": fixed_by}
        self._takes_codes, self._is_blind = takes_codes or holds_codes(ids), blind
        options |= {"takes_codes": self._takes_codes, "blind": blind}
        super().__init__(columns, ids=ids, k=k, name=name, **options)
        self.k, self.name = check_integer("k", k, 1), check_name(name)
        if per_batch and self._columns is not None:
            raise ValueError(
                "With per_batch=True all rows share their negatives, so columns= cannot keep a "
                "row's own ids out. Select the columns with >> instead."
            )
        self._replace, self._fixed_by = replace, [] if fixed_by is None else each_name(fixed_by)
        self.dependencies = self._fixed_by
        if per_batch and self._fixed_by:
            raise ValueError("fixed_by draws for each row, and per_batch for all; pass only one.")
        _check_power(power, ids, weights)
        self._learns, self._log_q, self._per_batch = ids is None, log_q, per_batch
        self._power = 1 if power is None else power
        if ids is not None:
            self._whole = IdPool(ids, weights if power is None else _powers(ids, power))
            self._pools = {frozenset[int](): self._whole}

    @property
    def traits(self) -> OperatorTraits:
        needs_columns = (self._learns or self._log_q) and self._columns is None
        is_fixed = bool(self._fixed_by)  # Otherwise each batch has a generator of its own.
        return OperatorTraits(
            is_fixed, nulls=Nulls.DRAWN, needs_columns=needs_columns, in_evaluation=is_fixed
        )

    @property
    def needs_fit(self) -> bool:
        return self._learns

    def summarize(self, col_selector: ColumnSelector, batch: Batch) -> _Seen:
        given = selector_schema(col_selector, batch).select_by_name(col_selector.names)
        selected = Schema(map(described_as_ids, given))
        if len(set(map(id_kind, selected))) != 1:
            raise ValueError(
                f"To learn the ids of {self.name!r}, select columns of integers or of strings; got "
                f"{selected.column_names}."
            )
        dtype = np.result_type(*(np.dtype(column.dtype) for column in selected))
        counts = Counts.together(batch, without_histories(selected) if self._is_blind else selected)
        return _Seen(counts, dtype.name, batch.num_rows)

    def merge(self, first: _Seen, second: _Seen) -> _Seen:
        return _Seen(first.counts.merge(second.counts), first.dtype, first.rows + second.rows)

    def finish(self, summary: _Seen) -> dict[str, Any]:
        counts = summary.counts
        if not summary.rows:  # A workflow only wants the schema, so any id but a reserved one does.
            is_text = summary.dtype == "object"
            anything = [""] if is_text else np.array([np.iinfo(summary.dtype).max], summary.dtype)
            counts = Counts.of(ScalarColumn(anything), self.name)
        ids = Vocabulary.from_counts(counts)
        if not len(ids):
            raise ValueError(f"The data has only nulls, and no ids to draw {self.name!r} from.")
        return {"ids": ids, "dtype": summary.dtype}

    def update(self, learned: dict[str, Any], summary: _Seen) -> dict[str, Any]:
        dtype = np.result_type(learned["dtype"], summary.dtype)
        return {"ids": learned["ids"].extended(summary.counts), "dtype": dtype.name}

    def fitted(self, learned: dict[str, Any]) -> Self:
        seen, dtype = learned["ids"], np.dtype(learned["dtype"])
        ids = seen.to_arrow() if dtype.kind == "O" else seen.ids.astype(dtype)
        return self.with_arguments(
            ids=ids, weights=_powers(seen, self._power), power=None, takes_codes=True
        )

    def portable_config(self) -> dict[str, Any]:
        config = super().portable_config()
        if self._learns or isinstance(config["ids"], Vocabulary):
            return config
        return config | {"ids": portable_ids(config["ids"], self._whole.ids)}

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        own = selector.schema.select_by_name(self._id_names(selector))
        if not self._takes_codes:
            self._check_codes(own, selector.schema.select_by_name(self._names(selector)))
        if not (own or self._per_batch or self._is_blind or self._columns is not None):
            raise ValueError(
                f"Nothing says which columns hold a row's own ids, so {self.name!r} could draw "
                "them. Name those with columns=, or pass blind=True to draw any id."
            )
        pool = self._pool_for(own)
        for column in own:
            try:
                pool.index.check(described_as_ids(column))
            except TypeError as error:
                error.add_note("If it does not hold positives, name those that do with columns=.")
                raise
        drawn = [Value(column, self._per_batch) for column in self._describe_drawn(own)]
        logs = [Value(derived(c, c.name + _LOG_Q, np.float32)) for c in own if self._log_q]
        for value in drawn + logs:
            check_free(value.name, columns)
        for name in self._fixed_by:
            if len(columns[name].schema.shape) > 1:
                raise TypeError(f"fixed_by needs one id in each row, but {name!r} holds lists.")
        reads = [columns[name] for name in (*own.column_names, *self._fixed_by)]
        emit.step(self, reads, drawn + logs)
        if not self._per_batch:
            return {**columns, **by_name(*drawn, *logs)}
        for value in drawn if self._is_blind else ():
            publish(emit, value)
        return {**columns, **by_name(*logs, *(() if self._is_blind else drawn))}

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        count = len(columns) - len(self._fixed_by)
        pool = self._pool_for(value.schema for value in step.reads[:count])
        shape = (1 if self._per_batch else rows.num_rows, self.k)
        draw = self._drawer(pool, rows, columns[count:])
        places = draw(np.arange(math.prod(shape)), 0)
        excludes = not (self._per_batch or (self._is_blind and self._columns is None))
        pairs = zip(step.reads[:count], columns, strict=False) if excludes or self._log_q else ()
        own = [_rows(column, value.name, pool.index) for value, column in pairs]
        if rows.num_rows and ((own and excludes) or not self._replace):
            self._redraw(pool, draw, places, own if excludes else [])
        drawn = [arrays.take(pool.ids, places).reshape(shape)]
        if self._log_q:
            drawn.append(pool.log_shares[pool.rows[places]].reshape(shape))
        wrap = ScalarColumn.unchecked if self._per_batch else partial(without_filler, rows)
        made: list[Column] = list(map(wrap, drawn))
        for column in own if self._log_q else ():
            logs = pool.log_shares[np.maximum(leaf(column).numbers, -1)]
            made.append(nest(ScalarColumn.unchecked(logs, leaf(column).valid), all_offsets(column)))
        return made

    def without(self, step: Step, lost: Set[Value], spared: Set[Value]) -> Remains:
        """Evaluation lacks a target such as `NextItem`'s, whose ids are then still in its list."""
        own = step.reads[: len(step.reads) - len(self._fixed_by)]
        lists = [x for x in own if len(x.schema.shape) > 1]
        events = {x.schema.facts.events for x in lists if x not in lost}
        covered = {x for x in lists if x in spared and x.schema.facts.events in events}
        if not (self._fixed_by and lost <= covered):
            return super().without(step, lost, spared)
        logs = zip(step.makes[-len(own) :], own, strict=True) if self._log_q else ()
        unmade = {log: (x,) for log, x in logs if x in lost}
        reads = tuple(x for x in step.reads if x not in lost)
        makes = tuple(x for x in step.makes if x not in unmade)
        return Remains(dataclasses.replace(step, reads=reads, makes=makes), unmade)

    def _describe_drawn(self, own: Schema) -> Schema:
        ids = ColumnSchema(self.name, Tags.CATEGORICAL, None, self._whole.ids.dtype, (None, self.k))
        logs = [derived(ids, self.name + _LOG_Q, np.float32)] if self._log_q else []
        return Schema([ids.with_facts(is_coded=any(each.facts.is_coded for each in own)), *logs])

    def _id_names(self, selector: BoundSelector) -> list[str]:
        """The selected columns that are known to hold ids like those that it draws."""
        names = self._names(selector)
        if self._log_q or self._columns is not None:
            return names
        if self._is_blind:
            return []
        if set(names) <= (unnamed := selector.unnamed):
            return [] if "all" in selector.chosen.values() else names
        return [n for n in names if n not in unnamed or Tags.TARGET in selector.schema[n].tags]

    def _check_codes(self, own: Schema, selected: Schema) -> None:
        """A vocabulary lists raw ids. Other ids are raw if the codes do not reach them."""
        ids, is_raw = self._whole.ids, isinstance(self._builtin_arguments["ids"], Vocabulary)
        for column in own or (selected if is_raw else ()):
            domain = column.int_domain if column.facts.is_coded else None
            if is_raw or isinstance(ids, Strings) or (domain and ids.max() > domain.max):
                refuse_codes(column, "this NegativeSampler", _ORDER)

    def _pool_for(self, own: Iterable[ColumnSchema]) -> IdPool:
        codes = frozenset(c for each in own if not self._is_blind for c in each.facts.reserved)
        if codes not in self._pools:
            if (pool := self._whole.without(codes)) is None:
                raise ValueError(
                    f"{self.name!r} has no ids to be drawn from but the codes {sorted(codes)} of "
                    "unknown ids and padding. Give more ids, or lower Categorify's min_count."
                )
            self._pools[codes] = pool
        return self._pools[codes]

    def _drawer(self, pool: IdPool, rows: Batch, keys: Sequence[Column]) -> _Draw:
        if not keys:
            return lambda slots, _: pool.draw(rows.rng, len(slots))
        seeds = np.full(rows.num_rows, derive_key("negatives", self.name), np.uint64)
        for name, column in zip(self._fixed_by, keys, strict=True):
            seeds = hash_integers(seeds ^ _bits(column, name))

        def draw(slots: HostArray, turn: int) -> HostArray:
            owners, numbers = np.divmod(slots, self.k)
            return pool.draw_by(seeds[owners] + (numbers + turn * self.k).astype(np.uint64))

        return draw

    def _redraw(self, pool: IdPool, draw: _Draw, places: HostArray, own: Sequence[Column]) -> None:
        """Draw again where a row has drawn an id that it may not have.

        `own` has rows of the pool's index. What one row draws never depends on the others.
        """
        size = len(pool.index)
        positives = np.sort(np.concatenate([[-1], *(_pairs(column, size) for column in own)]))
        if not self._replace:
            self._check_enough(size, positives)
        # Comparing is much quicker than searching.
        if self._replace and len(own) == 1 and len(own[0].shape) == 1:
            rows = pool.rows[places].reshape(-1, self.k)
            pending = np.flatnonzero(rows == own[0].values[:, None])
        else:
            pending = np.arange(len(places))
        for turn in range(_MAX_REDRAWS + (0 if self._replace else _REDRAWS_FOR_EACH * self.k)):
            drawn = pending // self.k * size + pool.rows[places[pending]]
            is_own = positives[np.searchsorted(positives, drawn, "right") - 1] == drawn
            if self._replace:
                pending = pending[is_own]
            else:
                repeats = _repeats(pool, places.reshape(-1, self.k), pending)
                pending = np.union1d(pending[is_own], repeats)
            if not len(pending):
                return
            places[pending] = draw(pending, turn + 1)
        taken = "" if self._replace else ", with those that it has drawn,"
        raise ValueError(
            f"A row's own ids{taken} are all or nearly all that {self.name!r} can be drawn from. "
            "Give more ids or flatter weights, or name fewer positives with columns=."
        )

    def _check_enough(self, size: int, positives: HostArray) -> None:
        """Drawing in vain would take minutes for a large batch."""
        distinct = positives[1:][np.diff(positives) > 0]
        if (left := size - np.bincount(distinct // size).max(initial=0)) < self.k:
            raise ValueError(
                f"{self.name!r} cannot have {self.k} different ids, out of {left} that are not a "
                "row's own. Lower k, or give more ids."
            )


def _repeats(pool: IdPool, places: HostArray, changed: HostArray) -> HostArray:
    """The slots that have the id of an earlier one in their row, in the rows of `changed` slots."""
    k = places.shape[1]
    owners = np.unique(changed // k)
    keys = pool.rows[places[owners]].astype(np.int64) * k + np.arange(k)
    ids, slots = np.divmod(np.sort(keys), k)
    repeats: HostArray = (slots + owners[:, None] * k)[:, 1:][ids[:, 1:] == ids[:, :-1]]
    return repeats


def _bits(column: Column, name: str) -> HostArray:
    ids = as_ids(host_values(to_host(column)), name)
    if isinstance(text := ids.stored, Strings):
        return hash_strings(text.data, text.offsets)
    return hash_integers(ids.numbers)


def _rows(column: Column, name: str, index: IdIndex) -> Column:
    """The row in `index` of each id of a column, or a negative number."""
    ids = as_ids(host_values(column := to_host(column)), name)
    return nest(ScalarColumn.unchecked(index.find(ids), ids.valid), all_offsets(column))


def _pairs(rows: Column, size: int) -> HostArray:
    """`row of the batch * size + row of the index` for each id that has one."""
    found = leaf(rows).numbers
    pairs: HostArray = (row_numbers(rows) * size + found)[found >= 0]
    return pairs


def _check_power(power: Any, ids: Any, weights: Any) -> None:
    if ids is None and weights is not None:
        raise ValueError("weights needs ids. For ids that are learned, use power=.")
    if power is None:
        return
    if weights is not None or not isinstance(ids, Vocabulary | None):
        raise ValueError(
            "power applies to the counts of ids that are learned or are given as a Vocabulary, "
            "and takes the place of weights."
        )
    check_number("power", power, 0)


def _powers(ids: Vocabulary, power: float) -> HostArray:
    weights: HostArray = (ids.counts / ids.counts.max(initial=1)) ** power
    return weights
