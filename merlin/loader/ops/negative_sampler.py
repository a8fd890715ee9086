"""Random ids to train against."""

import math
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np

from merlin.loader import arrays
from merlin.loader.arguments import check_integer, check_number
from merlin.loader.arrays import Strings
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.arrow import as_column
from merlin.loader.columns.backends import to_host
from merlin.loader.columns.convert import blank
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.columns.rows import without_filler
from merlin.loader.graph import Columns, ColumnSelector, LearningOperator, Traits
from merlin.loader.kernels.memory import HostArray
from merlin.loader.old_operators import AliasTable
from merlin.loader.ops.base import ColumnOperator, host_values, portable_ids, row_numbers, schema_of
from merlin.loader.ops.schemas import check_free, check_name, derived
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.tables.counts import Counts
from merlin.loader.tables.files import read_ids
from merlin.loader.tables.index import IdIndex, id_kind
from merlin.loader.tables.vocabulary import Vocabulary

_MAX_REDRAWS = 1000
_LOG_Q = "__log_q"


class _Seen(NamedTuple):
    counts: Counts
    dtype: str
    rows: int


class NegativeSampler(ColumnOperator, LearningOperator, builtin=True):
    """Adds a column of random ids, drawn with replacement from `batch.rng`.

    Selecting a column with `>>` does not keep a row from drawing its own ids; only `columns` does.
    A workflow leaves this operator out when it serves a request.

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
        per_batch: draw `k` ids for the whole batch. They and their `log_q` are then extras.
        columns: the positives. A row's negatives are never among its own ids in these columns.
            They also take the place of the selected columns.

    Examples:
        >>> from merlin.loader import Dataset, Workflow, ops
        >>> graph = ["item"] >> ops.NegativeSampler([7, 8], 3, "others", columns="item")
        >>> graph.transform({"item": [7, 8]})["others"].to_list()
        [[8, 8, 8], [7, 7, 7]]
        >>> graph = ["item"] >> ops.NegativeSampler(k=3, name="others", log_q=True)
        >>> workflow = Workflow(graph).fit(Dataset({"item": [7, 7, 7, 8]}))
        >>> list(workflow.transform({"item": [7, 8]}, training=True))
        ['item', 'others', 'others__log_q', 'item__log_q']
    """

    training_only = True
    unshown = ("weights", "power", "log_q", "per_batch", "columns")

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
        columns: Columns | None = None,
    ) -> None:
        options = {"weights": weights, "power": power, "log_q": log_q, "per_batch": per_batch}
        super().__init__(columns, ids=ids, k=k, name=name, **options)
        self.k, self.name = check_integer("k", k, 1), check_name(name)
        if per_batch and columns is not None:
            raise ValueError(
                "With per_batch=True all rows share their negatives, so columns= cannot keep a "
                "row's own ids out. Select the columns with >> instead."
            )
        _check_power(power, ids, weights)
        self._learns, self._log_q, self._per_batch = ids is None, log_q, per_batch
        self._power = 1 if power is None else power
        if ids is not None:
            self._prepare(ids, weights if power is None else _powers(ids, power))

    @property
    def traits(self) -> Traits:
        reads_ids = self._learns or self._log_q
        # Each batch has a generator of its own.
        return Traits(rowwise=False, needs_columns=reads_ids and self._columns is None)

    @property
    def needs_fit(self) -> bool:
        return self._learns

    def summarize(self, col_selector: ColumnSelector, batch: Batch) -> _Seen:
        selected = schema_of(col_selector, batch).select_by_name(col_selector.names)
        if len(set(map(id_kind, selected))) != 1:
            raise ValueError(
                f"To learn the ids of {self.name!r}, select columns of integers or of strings; got "
                f"{selected.column_names}."
            )
        names = selected.column_names
        columns = [batch[name] for name in names]
        dtype = np.result_type(*(column.dtype for column in columns))
        return _Seen(
            reduce(Counts.merge, map(Counts.of, columns, names)), dtype.name, batch.num_rows
        )

    def merge(self, first: _Seen, second: _Seen) -> _Seen:
        return _Seen(first.counts.merge(second.counts), first.dtype, first.rows + second.rows)

    def finish(self, summary: _Seen) -> dict[str, Any]:
        # Without rows, a workflow only wants to know the schema, for which any id will do.
        anything = Counts.of(ScalarColumn.unchecked(blank((1,), np.dtype(summary.dtype))), "")
        ids = Vocabulary.from_counts(summary.counts if summary.rows else anything)
        if not len(ids):
            raise ValueError(f"The data has only nulls, and no ids to draw {self.name!r} from.")
        return {"ids": ids, "dtype": summary.dtype}

    def update(self, learned: dict[str, Any], summary: _Seen) -> dict[str, Any]:
        dtype = np.result_type(learned["dtype"], summary.dtype)
        return {"ids": learned["ids"].extended(summary.counts), "dtype": dtype.name}

    def fitted(self, learned: dict[str, Any]) -> Self:
        seen, dtype = learned["ids"], np.dtype(learned["dtype"])
        ids = seen.to_arrow() if dtype.kind == "O" else seen.ids.astype(dtype)
        return self.with_arguments(ids=ids, weights=_powers(seen, self._power), power=None)

    def portable_config(self) -> dict[str, Any]:
        config = super().portable_config()
        if self._learns or isinstance(config["ids"], Vocabulary):
            return config
        return config | {"ids": portable_ids(config["ids"], self._ids)}

    def lineage(self, col_selector: ColumnSelector) -> dict[str, list[str]] | None:
        if self._per_batch:
            return None  # Its extras belong to no column.
        names = self._names(col_selector) if self._log_q or self._columns else []
        logs = [self.name, *names] if self._log_q else []
        # All come from all, so that asking for fewer columns changes no draw.
        return dict.fromkeys([self.name, *(name + _LOG_Q for name in logs)], names)

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        drawn = ColumnSchema(self.name, Tags.CATEGORICAL, None, self._ids.dtype, (None, self.k))
        added = [drawn]
        if self._index is not None:
            selected = input_schema.select_by_name(self._names(col_selector))
            for column in selected:
                self._index.check(column)
            if self._log_q:
                added += [derived(c, c.name + _LOG_Q, np.float32) for c in (drawn, *selected)]
        for column in added:
            check_free(column.name, input_schema)
        extras = [self.name, self.name + _LOG_Q] if self._per_batch else []
        return input_schema + Schema(added).excluding_by_name(extras)

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        shape = (self.k,) if self._per_batch else (batch.num_rows, self.k)
        places = self._draw(batch.rng, math.prod(shape))
        own = {}
        if self._index is not None:
            own = {name: _places(batch[name], self._index) for name in self._names(col_selector)}
        if self._columns is not None:
            pairs = [_pairs(column, len(self._ids)) for column in own.values()]
            self._redraw(batch.rng, places, np.sort(np.concatenate([[-1], *pairs])))
        drawn = {self.name: arrays.take(self._ids, places).reshape(shape)}
        if self._log_q:
            drawn[self.name + _LOG_Q] = self._logs[places].reshape(shape)
        columns = dict(batch.by_name)
        if not self._per_batch:
            columns |= {name: without_filler(batch, data) for name, data in drawn.items()}
        for name, column in own.items() if self._log_q else ():
            logs = self._logs[np.maximum(leaf(column).numbers, -1)]
            columns[name + _LOG_Q] = nest(
                ScalarColumn.unchecked(logs, leaf(column).valid), all_offsets(column)
            )
        result = batch.with_columns(columns)
        if self._per_batch:
            result.extras.update({name: np.asarray(data) for name, data in drawn.items()})
        return result

    def _prepare(self, ids: Any, weights: Any) -> None:
        pool = as_column(read_ids(ids)).cpu()
        usable = len(pool.shape) == 1 and len(pool) and pool.dtype.kind in "iuO"
        if not usable or (pool.valid is not None and not pool.valid.all()):
            raise ValueError(f"ids must be some integers or strings, without nulls; got {pool!r}.")
        self._ids = pool.stored if isinstance(pool.stored, Strings) else leaf(pool).numbers
        self._aliases: tuple[HostArray, HostArray] | None = weights
        if not isinstance(weights, AliasTable | None):
            weights = _checked(weights, len(pool))
            self._aliases = _alias_table(weights)
        self._index = IdIndex(pool, "ids") if self._log_q or self._columns is not None else None
        if self._log_q:
            self._logs = _log_shares(np.ones(len(pool)) if weights is None else weights)

    def _draw(self, rng: np.random.Generator, count: int) -> HostArray:
        places = rng.integers(len(self._ids), size=count)
        if self._aliases is None:
            return places
        chances, aliases = self._aliases
        return np.where(rng.random(count) < chances[places], places, aliases[places])

    def _redraw(self, rng: np.random.Generator, places: HostArray, positives: HostArray) -> None:
        """Draw again where a row has drawn one of its sorted `positives`, which begin with -1."""
        pending = np.arange(len(places))
        for _ in range(_MAX_REDRAWS):
            drawn = pending // self.k * len(self._ids) + places[pending]
            pending = pending[positives[np.searchsorted(positives, drawn, "right") - 1] == drawn]
            if not len(pending):
                return
            places[pending] = self._draw(rng, len(pending))
        raise ValueError(
            f"A row's own ids are all or nearly all that {self.name!r} can be drawn from. Give "
            "more ids or flatter weights, or leave out columns=."
        )


def _places(column: Column, index: IdIndex) -> Column:
    """The place of each id of `column` in `index`, or a negative number."""
    column = to_host(column)
    values = host_values(column)
    return nest(ScalarColumn.unchecked(index.find(values), values.valid), all_offsets(column))


def _pairs(places: Column, size: int) -> HostArray:
    """`row * size + place` for each id that has a place."""
    found = leaf(places).numbers
    pairs: HostArray = (row_numbers(places) * size + found)[found >= 0]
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


def _log_shares(weights: HostArray) -> HostArray:
    """0 where the share is 0, and in a last place, which is for all other ids."""
    shares = np.append(weights / weights.max(), 0)
    logs = np.zeros(len(shares), np.float32)
    np.log(shares / shares.sum(), out=logs, where=shares > 0)
    return logs


def _checked(weights: Any, count: int) -> HostArray:
    given = arrays.to_numpy(weights)
    usable = given.shape == (count,) and given.dtype.kind in "biuf"
    if not (usable and np.isfinite(given).all() and given.min() >= 0 and given.any()):
        raise ValueError(
            f"weights must be {count} finite numbers, one for each id, none negative and not all "
            f"0; got {given!r}."
        )
    return given.astype(np.float64)


def _alias_table(weights: HostArray) -> tuple[HostArray, HostArray]:
    """Walker's table: a uniform draw of `i` stands with `chances[i]`, or else gives `aliases[i]`.

    The heavy ids' surpluses, laid end to end, pay for the light ids' deficits. A heavy id pays
    in full each deficit that begins within its surplus, and the next one covers the overdraft.
    """
    chances = weights / weights.max()
    chances /= chances.mean()
    is_heavy = chances >= min(1, chances.max())
    heavy, light = np.flatnonzero(is_heavy), np.flatnonzero(~is_heavy)
    deficits = np.concatenate([[0], np.cumsum(1 - chances[light])])
    surpluses = np.cumsum(np.maximum(chances[heavy] - 1, 0))
    aliases = np.empty(len(weights), np.int64)
    aliases[light] = heavy.take(np.searchsorted(surpluses, deficits[:-1], "right"), mode="clip")
    aliases[heavy] = heavy.take(np.arange(1, len(heavy) + 1), mode="clip")
    paid = deficits.take(np.searchsorted(deficits, surpluses), mode="clip")
    chances[heavy] = 1 - (paid - surpluses)
    return chances, aliases
