"""Random shares of a source: of its keys, or of its rows by the value of a column."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import Field
from merlin.loader.kernels.events import fill_quotas
from merlin.loader.kernels.hashing import hash_integers, permutation
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import Group, Source, check_rows, map_groups
from merlin.loader.sources.views.conditions import first_equal
from merlin.loader.sources.views.keys import Keys
from merlin.loader.sources.views.subsets import Masked, seeded_key
from merlin.loader.sources.views.typed import Typed

_DRAWS = 2**32
_CELLS = 2**12  # Stretches of the draws, of which each is noted as hit or not.
_UNLIKELY = 1e-9


class KeyPart(Masked):
    """The rows of `log.whole` whose key draws a number in `drawn`."""

    def __init__(
        self, log: Typed, counts: Sequence[int], keys: Keys, seed: int, drawn: tuple[int, int]
    ) -> None:
        super().__init__(log.whole, counts)
        self._log, self._keys, self._seed, self._drawn = log, keys, seed, drawn

    def version(self, names: Sequence[str]) -> Any:
        return [super().version(names), self._log.version(self._keys.names)]

    def _mask(self, number: int) -> HostArray:
        table = self._log.read(number, self._keys.names)
        draws = _draws(self._keys, table, self._seed)
        return (draws >= self._drawn[0]) & (draws < self._drawn[1])

    def _rule(self) -> Any:
        rule = ["split by", self._keys.by, self._seed, self._drawn]
        # A blind split gives float keys other parts, so its states must not pass for these.
        has_floats = any(map(pa.types.is_floating, self._keys.kinds))
        return [*rule, "floats"] if has_floats and not self._keys.is_blind else rule


def split_by_key(
    log: Typed, keys: Keys, fractions: Sequence[float], seed: int
) -> list[Source] | None:
    """A key's part depends on the key, the fractions and the seed, and on no other row.

    Returns None if these same draws must have chosen the keys before.
    """
    totals = list(accumulate(fractions, initial=0.0))
    ends = [round(_DRAWS * total / totals[-1]) for total in totals]

    hit = np.zeros(_CELLS, bool)

    def count(group: int) -> tuple[HostArray, HostArray]:
        table = log.read(group, keys.names)
        missing = keys.count_missing(table)
        draws = _draws(keys, table[:0] if missing.any() else table, seed)
        hit[draws // (_DRAWS // _CELLS)] = True
        return missing, np.diff([np.count_nonzero(draws < end) for end in ends])

    counted = map_groups(log, count)
    keys.refuse_missing([missing for missing, _ in counted.values()])
    if not keys.is_blind and _has_gap(np.flatnonzero(hit)):
        return None
    counts = np.zeros((len(fractions), len(log.group_rows)), np.int64)
    for group, (_, found) in counted.items():
        counts[:, group] = found
    parts = zip(counts.tolist(), pairwise(ends), strict=True)
    return [KeyPart(log, rows, keys, seed, drawn) for rows, drawn in parts]


def _has_gap(cells: HostArray) -> bool:
    """Whether fresh draws could not have left so long a stretch without a hit."""
    if len(cells) < 2:
        return False
    gap = int(np.diff(cells, append=cells[0] + _CELLS).max()) - 1
    return len(cells) * (1 - gap / _CELLS) ** (len(cells) - 1) < _UNLIKELY


def _draws(keys: Keys, table: pa.Table, seed: int) -> HostArray:
    hashes = hash_integers(keys.split_hashes(table) ^ np.uint64(seeded_key(seed, 0)))
    return (hashes >> np.uint64(32)).astype(np.int64)


class Sample(Masked):
    """A share of each class of the rows of `log.whole`, to the row.

    The classes are the rows whose column `by` has each value of `shares`, and then all others,
    which have the share `rest`. Every draw takes as many of a class from a group as the first.
    """

    def __init__(
        self,
        log: Typed,
        by: str | None,
        shares: Mapping[Any, float],
        rest: float,
        seed: int,
        redraws: bool,
    ) -> None:
        self.by, self._log, self._values, self._seed = by, log, list(shares), seed
        self.shares, self._epoch = [*shares.values(), rest], 0
        sizes = np.zeros((len(log.group_rows), len(self.shares)), np.int64)
        if by is None:
            sizes[:, 0] = log.group_rows
        else:
            for group, counts in map_groups(log, self._count).items():
                sizes[group] = counts
        # Unlike a split's, and unlike that of a sample that is taken of this one.
        self._key = seeded_key(seeded_key(seed, -2), sum(log.group_rows))
        self._quotas = _quotas(sizes, self.shares, self._key)
        super().__init__(log.whole, self._quotas.sum(axis=1).tolist())
        self.redraws = redraws

    def classes(self, table: pa.Table) -> HostArray:
        if self.by is None:
            return np.zeros(len(table), np.int64)
        return first_equal(self.by, table[self.by], self._values)

    def resolve_with_classes(self, group: int) -> tuple[Group, HostArray]:
        """What `resolve` gives, and the class of each row, from one reading of `by`."""
        number = self._groups[group]
        if self._is_large(group):
            kept, kind = self._kept(group), np.min_scalar_type(len(self.shares))
            classes = self._memo.get(
                ("classes", group), lambda: self._classes_in(number)[kept].astype(kind)
            )
            return self._whole.resolve(number).take(kept), classes
        classes = self._classes_in(number)
        kept = np.flatnonzero(self._draw(number, classes))
        check_rows(len(kept), self.group_rows[group])
        return self._whole.resolve(number).take(kept), classes[kept]

    def redrawn(self, epoch: int) -> Source:
        return self.copy_with(_epoch=epoch) if self.redraws else self

    def version(self, names: Sequence[str]) -> Any:
        looked_at = None if self.by is None else self._log.version([self.by])
        return [super().version(names), looked_at, repr(self._values)]

    def _classes_in(self, number: int) -> HostArray:
        if self.by is None:
            return np.zeros(self._log.group_rows[number], np.int64)
        return self.classes(self._log.read(number, [self.by]))

    def _count(self, number: int) -> HostArray:
        return np.bincount(self._classes_in(number), minlength=len(self.shares))

    def _mask(self, number: int) -> HostArray:
        return self._draw(number, self._classes_in(number))

    def _draw(self, number: int, classes: HostArray) -> HostArray:
        order = permutation(len(classes), seeded_key(seeded_key(self._key, number), self._epoch))
        kept = np.empty(len(classes), bool)
        fill_quotas(order, classes, self._quotas[number].copy(), kept)
        return kept

    def _rule(self) -> Any:
        shares = sorted(zip(map(str, self._values), self.shares, strict=False))
        return ["sample", self.by, shares, self.shares[-1], self._seed, self.redraws]


def _quotas(sizes: HostArray, shares: Sequence[float], key: int) -> HostArray:
    """Every group gives its share of each class, and the groups take turns to round up."""
    order, quotas = permutation(len(sizes), key), np.zeros_like(sizes)
    for number, share in enumerate(shares):
        if total := int(sizes[:, number].sum()):
            seen = np.cumsum(sizes[order, number]).astype(object)  # The products outgrow 64 bits.
            taken = (seen * round(total * share) + key % total) // total
            quotas[order, number] = np.diff(taken.astype(np.int64), prepend=0)
    return quotas


class Weighted(Typed):
    """A sample, with a column `name` that says how many rows each of its own stands for."""

    whole: Sample

    def __init__(
        self, sample: Sample, declared: Mapping[str, Field], final: Mapping[str, Field], name: str
    ) -> None:
        super().__init__(sample, declared, {**final, name: Field(pa.float32())})
        self._name = name
        self._weights = np.array([share and 1 / share for share in sample.shares], np.float32)

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        return self._weigh(super().read(group, self._needed(names)), names)

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        return self._weigh(super().take(group, self._needed(names), rows), names)

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        tables = super().stream(group, self._needed(names), rows)
        return (self._weigh(table, names) for table in tables)

    def beneath(self, group: int) -> Group:
        found, classes = self.whole.resolve_with_classes(group)
        found = self._seen_here(found.innermost())
        weights = pa.array(self._weights[classes])
        return found._replace(constants={**found.constants, self._name: weights})

    def row_bytes(self, names: Sequence[str]) -> float:
        stored = [name for name in names if name != self._name]
        return (super().row_bytes(stored) if stored else 0) + 4 * (self._name in names)

    def version(self, names: Sequence[str]) -> Any:
        return [super().version(self._needed(names)), self._name]

    def _needed(self, names: Sequence[str]) -> list[str]:
        stored = [name for name in names if name != self._name]
        if self._name in names and self.whole.by not in (None, *stored):
            stored.append(str(self.whole.by))
        # A table with no columns has no length, so the weights alone need some other column.
        return stored or [next(name for name, one in self.fields.items() if one.is_readable)]

    def _weigh(self, table: pa.Table, names: Sequence[str]) -> pa.Table:
        if self._name not in names:
            return table
        weights = pa.array(self._weights[self.whole.classes(table)])
        return table.append_column(self._name, weights).select(names)
