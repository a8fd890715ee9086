"""The ids that a sampler draws from, and how likely each is."""

from collections.abc import Set
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from merlin.loader import arrays
from merlin.loader.arrays import Strings
from merlin.loader.columns.arrow import as_column
from merlin.loader.columns.leaves import leaf
from merlin.loader.kernels.hashing import hash_integers
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.files import read_ids
from merlin.loader.tables.index import IdIndex


class IdPool:
    """Draws places in `ids`, where an id may be several times. Its row in `index` is one."""

    def __init__(self, ids: Any, weights: Any) -> None:
        pool = as_column(read_ids(ids)).cpu()
        usable = len(pool.shape) == 1 and len(pool) and pool.dtype.kind in "iuO"
        if not usable or (pool.valid is not None and not pool.valid.all()):
            raise ValueError(f"ids must be some integers or strings, without nulls; got {pool!r}.")
        self.ids = pool.stored if isinstance(pool.stored, Strings) else leaf(pool).numbers
        self._weights = None if weights is None else _checked(weights, len(pool))
        self._aliases = None if self._weights is None else _alias_table(self._weights)

    def without(self, codes: Set[int]) -> Self | None:
        """The pool that never draws `codes`, or None if it would have nothing left."""
        if isinstance(self.ids, Strings) or (kept := ~np.isin(self.ids, list(codes))).all():
            return self
        weights = None if self._weights is None else self._weights[kept]
        if not (kept.any() if weights is None else weights.any()):
            return None
        return type(self)(self.ids[kept], weights)

    def draw(self, rng: np.random.Generator, count: int) -> HostArray:
        places = rng.integers(len(self.ids), size=count)
        return places if self._aliases is None else self._weighed(places, rng.random(count))

    def draw_by(self, seeds: HostArray) -> HostArray:
        """The place that each uint64 decides. Users compare results by these, so they stay."""
        bits = hash_integers(seeds)
        places = (bits % np.uint64(len(self.ids))).astype(np.int64)
        if self._aliases is None:
            return places
        return self._weighed(places, (hash_integers(bits) >> np.uint64(11)) * 2.0**-53)

    def _weighed(self, places: HostArray, fractions: HostArray) -> HostArray:
        assert self._aliases is not None
        chances, aliases = self._aliases
        return np.where(fractions < chances[places], places, aliases[places])

    @cached_property
    def index(self) -> IdIndex:
        return IdIndex(self._distinct.dictionary, "ids")

    @cached_property
    def rows(self) -> HostArray:
        """For each place, the row of its id."""
        return np.asarray(self._distinct.indices)

    @cached_property
    def log_shares(self) -> HostArray:
        """For each row. 0 where the share is 0, and in a last row, which is for all other ids."""
        weights = None if self._weights is None else self._weights / self._weights.max()
        shares = np.append(np.bincount(self.rows, weights), 0)
        logs = np.zeros(len(shares), np.float32)
        np.log(shares / shares.sum(), out=logs, where=shares > 0)
        return logs

    @cached_property
    def _distinct(self) -> pa.DictionaryArray:
        ids = self.ids.to_arrow() if isinstance(self.ids, Strings) else pa.array(self.ids)
        return ids.dictionary_encode()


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
