"""Conditions on rows, in the form that pyarrow and pandas take for Parquet."""

import datetime
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from merlin.loader.io.conditions import Condition
from merlin.loader.io.source import Bounds
from merlin.loader.kernels.memory import HostArray

_FORM = (
    "filters is a list of (column, operator, value) that must all hold, such as "
    "[('day', '>=', 3)], or a list of such lists of which one must hold"
)


@dataclass(frozen=True)
class Filters:
    """A row passes if it meets every condition of any one of the `alternatives`."""

    alternatives: tuple[tuple[Condition, ...], ...]

    @classmethod
    def parse(cls, filters: Any) -> Self | None:
        if filters is None or (isinstance(filters, list | tuple) and not filters):
            return None
        groups = [filters] if _is_condition(filters) else filters
        if isinstance(groups, list | tuple) and all(map(_is_condition, groups)):
            groups = [groups]
        if not isinstance(groups, list | tuple) or not all(
            isinstance(group, list | tuple) and group and all(map(_is_condition, group))
            for group in groups
        ):
            raise TypeError(f"{_FORM}; got {filters!r}.")
        return cls(tuple(tuple(Condition.of(*one) for one in group) for group in groups))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(one.name for group in self.alternatives for one in group))

    def mask(self, columns: Mapping[str, pa.Array]) -> HostArray:
        return self._combine(lambda one: one.mask(columns[one.name]))

    def possible_rows(self, table: pa.Table) -> list[int]:
        """The rows that could pass, whatever is in the columns that `table` lacks."""
        unknown = np.ones(table.num_rows, bool)
        mask = self._combine(
            lambda one: one.mask(table[one.name]) if one.name in table.column_names else unknown
        )
        return [int(row) for row in np.flatnonzero(mask)]

    def judge(
        self, bounds: Mapping[str, Sequence[Bounds | None]], kinds: Mapping[str, pa.DataType]
    ) -> tuple[HostArray, HostArray]:
        """From their bounds alone: the groups where some row could pass, and where all must."""
        verdicts = {
            id(one): one.judge(bounds[one.name], kinds[one.name])
            for group in self.alternatives
            for one in group
        }
        some = self._combine(lambda one: verdicts[id(one)][0])
        return some, self._combine(lambda one: verdicts[id(one)][1])

    def identity(self) -> Any:
        return sorted(
            sorted([one.name, one.operator, _canonical(one.value)] for one in group)
            for group in self.alternatives
        )

    def _combine(self, test: Callable[[Condition], HostArray]) -> HostArray:
        each = (functools.reduce(operator.and_, map(test, group)) for group in self.alternatives)
        return functools.reduce(operator.or_, each)


def _is_condition(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 3 and isinstance(entry[0], str)


def _canonical(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(sorted(map(_canonical, value)))
    return value.isoformat() if isinstance(value, datetime.date) else str(value)
