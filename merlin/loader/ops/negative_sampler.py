"""Random ids to train against."""

from typing import Any

import numpy as np

from merlin.loader import arrays
from merlin.loader.arguments import check_integer
from merlin.loader.columns import Batch, Column, on_device
from merlin.loader.columns.arrow import as_column
from merlin.loader.columns.convert import is_vacant
from merlin.loader.columns.leaves import all_offsets
from merlin.loader.columns.padding import without_filler
from merlin.loader.graph import ColumnSelector
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.base import ColumnOperator, check_free, check_name, host_values
from merlin.loader.ops.vocabulary import read_ids
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.tables.index import IdIndex

_MAX_REDRAWS = 1000


class NegativeSampler(ColumnOperator):
    """Adds the column `name`: for each row, `k` of `ids`, drawn with replacement.

    Args:
        ids: integers or strings, in any form that `Categorify` takes a vocabulary in.
        weights: how likely each id is, in proportion. By default all are equally likely.
        columns: the positives. A row's negatives are never among its own ids in these columns.
    """

    _rowwise = False  # Each batch has a generator of its own.

    def __init__(
        self, ids: Any, k: int, name: str, weights: Any = None, *, columns: Any = None
    ) -> None:
        super().__init__(columns, ids=ids, k=k, name=name)
        self._needs_selection = False
        self.k, self.name = check_integer("k", k, 1), check_name(name)
        pool = as_column(read_ids(ids)).cpu()
        usable = len(pool.shape) == 1 and len(pool) and pool.dtype.kind in "iuO"
        if not usable or (pool.valid is not None and not pool.valid.all()):
            raise ValueError(f"ids must be some integers or strings, without nulls; got {pool!r}.")
        self._ids = pool._data
        self._aliases = None if weights is None else _alias_table(_checked(weights, len(pool)))
        self._index = None if columns is None else IdIndex(pool, "ids")

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        check_free(self.name, input_schema)
        if self._index is not None:
            for column in input_schema.select_by_name(self._names(col_selector)):
                self._index.check(column)
        added = ColumnSchema(self.name, Tags.CATEGORICAL, None, self._ids.dtype, (None, self.k))
        return input_schema + Schema([added])

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        places = self._draw(batch.rng, batch.num_rows * self.k)
        if self._index is not None:
            pairs = [
                _pairs(on_device.to_host(batch[name]), self._index)
                for name in self._names(col_selector)
            ]
            self._redraw(batch.rng, places, np.sort(np.concatenate([[-1], *pairs])))
        negatives = arrays.take(self._ids, places).reshape((batch.num_rows, self.k))
        return batch._with(batch._columns | {self.name: without_filler(batch, negatives)})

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


def _pairs(column: Column, index: IdIndex) -> HostArray:
    """`row * len(index) + place` for each id of `column` that has a place in `index`."""
    values = host_values(column)
    if is_vacant(values):
        return np.empty(0, np.int64)
    rows = np.arange(len(column))
    for offsets in all_offsets(column):
        rows = np.repeat(rows, np.diff(offsets))
    places = index.find(values).reshape(len(rows), -1)
    pairs: HostArray = (rows[:, None] * len(index) + places)[places >= 0]
    return pairs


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
