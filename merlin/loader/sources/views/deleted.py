"""The rows of a file that its table has not deleted."""

import hashlib
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import Source, ValueRange
from merlin.loader.sources.views.subsets import Masked


class Undeleted(Masked):
    """The rows of a file other than those at the positions `deleted`, which may repeat."""

    def __init__(self, file: Source, deleted: HostArray) -> None:
        starts = list(accumulate(file.group_rows, initial=0))
        if not 0 <= deleted.min() <= deleted.max() < starts[-1]:
            raise ValueError(
                f"The table deletes rows {deleted.min()} to {deleted.max()} of "
                f"{file.files()[0].file.name}, which has {starts[-1]} rows. The table is damaged: "
                "read another version of it."
            )
        kept = np.ones(starts[-1], bool)
        kept[deleted] = False
        masks = [kept[start:stop] for start, stop in pairwise(starts)]
        super().__init__(file, [int(np.count_nonzero(mask)) for mask in masks])
        self._bits = [np.packbits(mask) for mask in masks]
        self._digest = hashlib.sha256(b"".join(bits.tobytes() for bits in self._bits)).hexdigest()

    def bounds(self, group: int, name: str) -> ValueRange | None:
        return self._whole.bounds(self._groups[group], name)

    def _kept(self, group: int) -> HostArray:
        return self._positions(group)  # The bits need no notes, and cannot change.

    def _mask(self, number: int) -> HostArray:
        return np.unpackbits(self._bits[number], count=self._whole.group_rows[number]).view(bool)

    def _rule(self) -> Any:
        return ["undeleted", self._digest]
