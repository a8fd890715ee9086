"""Finds the table row of each key, which may have several columns of ids."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from merlin.loader.columns import Column, ScalarColumn
from merlin.loader.columns.leaves import leaf
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.frames import to_arrow
from merlin.loader.tables.ids import as_ids
from merlin.loader.tables.index import IdIndex


class KeyIndex:
    """Row `i` has the key of the `i`th ids of `columns`.

    `parts` has an index for each column. If there are several, each numbers its distinct ids, and
    those numbers are the digits of a code, which `whole` looks up.
    """

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self.whole: IdIndex | None = None
        is_one = len(columns) == 1
        self.parts = [
            IdIndex(ids if is_one else to_arrow(ids).unique(), f"the table's column {name!r}")
            for name, ids in columns.items()
        ]
        if is_one:
            return
        if math.prod(map(len, self.parts)) >= 2**63:
            raise ValueError(
                f"The ids of the table's columns {list(columns)} have too many combinations to "
                "number. Make one column of ids from some of them."
            )
        codes = self.codes(self._digits([as_ids(leaf(ids), name) for name, ids in columns.items()]))
        ordered = np.sort(codes)
        if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
            first, second = np.flatnonzero(codes == repeats[0])[:2].tolist()
            key = {name: to_arrow(ids)[first].as_py() for name, ids in columns.items()}
            raise ValueError(
                f"The table has the key {key} twice, at rows {first} and {second}. Keep one."
            )
        self.whole = IdIndex(codes, "the table's keys")

    def codes(self, digits: Sequence[Any]) -> Any:
        """Of the rows that `parts` have found, as arrays or as the tensors of an export."""
        codes = digits[0]
        for part, digit in zip(self.parts[1:], digits[1:], strict=True):
            codes = codes * len(part) + digit
        return codes

    def find(self, ids: Sequence[ScalarColumn]) -> HostArray:
        """The row of each key, `UNKNOWN`, or `ABSENT` where any of its ids is not valid."""
        digits = self._digits(ids)
        if self.whole is None:
            return digits[0]
        least = np.minimum.reduce(digits)
        return np.where(
            least < 0, least, self.whole.find(ScalarColumn.unchecked(self.codes(digits)))
        )

    def _digits(self, ids: Sequence[ScalarColumn]) -> list[HostArray]:
        return list(map(IdIndex.find, self.parts, ids))
