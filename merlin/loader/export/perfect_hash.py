"""Hash tables of plain arrays, in which any id is found, or not, by two reads and no branch.

An id is multiplied by an odd number, so no two have one hash. The high bits of the hash choose a
bucket. That has a *pilot*, chosen so that `(hash ^ pilot) % slots` is a slot of its own for each
known id. The slot holds `hash ^ value`, where the value fits in the low bits.

So the id need not be stored. Hashes with the same high bits have one pilot, and therefore
different slots. Any other hash that comes to the slot leaves some of its high bits in the value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from merlin.loader.export.shaping import take_from
from merlin.loader.export.tensor import INT64, UINT64, Tensor, constant, where
from merlin.loader.kernels.memory import HostArray

_SLOTS_PER_ID, _IDS_PER_BUCKET = 1.25, 4
_TRIES = 2**11
_SIGN = -(2**63)
"""With this bit flipped, the values are the least of all integers, and one comparison tells."""


@dataclass(frozen=True, eq=False)
class PerfectHash:
    """`hash >> shift` is the bucket. The values count from `least`, and are fewer than `span`."""

    factor: int
    shift: int
    least: int
    span: int
    pilots: HostArray
    slots: HostArray


def fits(values: HostArray) -> bool:
    """Whether they are close enough together. A table has a slot for all that the low bits hold."""
    return int(values.max()) - int(values.min()) < _SLOTS_PER_ID * len(values) + 256


def build(ids: HostArray, values: HostArray) -> PerfectHash:
    """For distinct int64 `ids`, and `values` of which `fits` holds."""
    least = int(values.min())
    span = int(values.max()) - least + 1
    lows = np.arange(1 << span.bit_length())
    shift = 64 - max(1, (len(ids) // _IDS_PER_BUCKET).bit_length())
    rng, room, pilots = np.random.default_rng(0), _SLOTS_PER_ID * len(ids), None
    while pilots is None:
        size, factor = int(max(room, len(lows))) | 1, int(rng.integers(2**63)) | 1
        hashes = ids * factor
        buckets = (hashes.view(UINT64) >> np.uint64(shift)).view(INT64)
        pilots, room = _pilots(hashes, buckets, 1 << 64 - shift, size, rng), 1.1 * size
    slots = np.full(size, _SIGN)
    slots[_place(lows, pilots[0], size)] ^= lows ^ span  # These hashes would match a free slot.
    slots[_place(hashes, pilots[buckets], size)] = hashes ^ (values - least) ^ _SIGN
    return PerfectHash(factor, shift, least, span, pilots, slots)


def find(ids: Tensor, tables: Sequence[PerfectHash], defaults: Sequence[int]) -> Tensor:
    """The value of each id, or the default. Each row of `ids` has a table and a default."""

    def each(number: Callable[[PerfectHash], int]) -> Tensor:
        return _by_row([number(table) for table in tables])

    def read(array: Callable[[PerfectHash], HostArray], places: Tensor) -> Tensor:
        arrays = {table: array(table) for table in tables}  # Columns may share a table.
        starts = dict(zip(arrays, np.cumsum([0, *map(len, arrays.values())]), strict=False))
        return take_from(np.concatenate([*arrays.values()]), places + each(starts.__getitem__))

    hashes = ids * each(lambda table: table.factor)
    buckets = hashes.viewed_as(UINT64) >> each(lambda table: table.shift).viewed_as(UINT64)
    pilots = read(lambda table: table.pilots, buckets.viewed_as(INT64))
    places = _place(hashes, pilots, each(lambda table: len(table.slots)))
    found = read(lambda table: table.slots, places) ^ hashes
    is_known = found < each(lambda table: table.span + _SIGN)
    return where(is_known, found + each(lambda table: table.least ^ _SIGN), _by_row(defaults))


def _by_row(numbers: Sequence[int]) -> Tensor:
    """A scalar is broadcast in less time than a column."""
    return constant(numbers[0] if len(set(numbers)) == 1 else np.array(numbers)[:, None], INT64)


def _place(hashes: Any, pilots: Any, size: Any) -> Any:
    """For arrays and tensors alike. A runtime takes thrice as long to divide numbers with signs."""
    return ((hashes ^ pilots) & ~_SIGN) % size


def _pilots(
    hashes: HostArray, buckets: HostArray, total: int, size: int, rng: np.random.Generator
) -> HostArray | None:
    """None if a bucket finds no pilot.

    Large buckets choose first, while most slots are free. Those of one size try a pilot together,
    and one claim on each slot is left standing.
    """
    counts, hashes = np.bincount(buckets, minlength=total), np.sort(hashes.view(UINT64)).view(INT64)
    starts, pilots = np.cumsum(counts) - counts, np.zeros(total, np.uint16)
    is_free, claims = np.ones(size, bool), np.empty(size, np.min_scalar_type(len(hashes)))
    for count in np.unique(counts[counts > 0])[::-1]:
        waiting = np.flatnonzero(counts == count)
        members = hashes[starts[waiting] + np.arange(count)[:, None]]
        for pilot in rng.integers(2**16, size=_TRIES):
            places = _place(members, pilot, size)
            hopeful = np.flatnonzero(is_free[places].all(axis=0))
            places = places[:, hopeful]
            claims[places] = claimants = np.arange(places.size).reshape(places.shape)
            has_won = (claims[places] == claimants).all(axis=0)
            is_free[places[:, has_won]], pilots[waiting[hopeful[has_won]]] = False, pilot
            left = np.delete(np.arange(len(waiting)), hopeful[has_won])
            waiting, members = waiting[left], members.take(left, axis=1)
            if not len(waiting):
                break
        else:
            return None
    return pilots
