"""Which rows are wanted: an expression, or the lists that pyarrow and pandas take for Parquet.

Both spellings become one tree of "all" and "any". Its leaves say only where they are true, since
each `~` has been moved down to them. So a null needs no third value here.
"""

import contextlib
import json
import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from merlin.loader.expressions import Evaluator, Expr, Term, term_of, terms
from merlin.loader.expressions.expr import When
from merlin.loader.expressions.functions import MIRRORED
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import ValueRange
from merlin.loader.sources.views.conditions import Condition

_FORM = (
    "filters is an expression of merlin.loader's, such as col('day') >= 3; or a list of (column, "
    "operator, value) that must all hold, such as [('day', '>=', 3)]; or a list of such lists of "
    "which one must hold"
)

Columns = Mapping[str, pa.Array | pa.ChunkedArray]
Bounds = Mapping[str, Sequence[ValueRange | None]]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Failed:
    """The rows that have a value, and do not meet `condition`. A NaN is among them."""

    condition: Condition

    def mask(self, array: pa.Array | pa.ChunkedArray) -> HostArray:
        return self._has_value.mask(array) & ~self.condition.mask(array)

    def judge(
        self, bounds: Sequence[ValueRange | None], kind: pa.DataType
    ) -> tuple[HostArray, HostArray]:
        some, every = self.condition.judge(bounds, kind)
        return ~every, ~some & self._has_value.judge(bounds, kind)[1]

    def with_times(self) -> Self:
        return type(self)(self.condition.with_times())

    def identity(self, write: Callable[[Any], str]) -> list[str]:
        name, symbol, value = self.condition.identity(write)
        return [name, f"~{symbol}", value]

    @property
    def name(self) -> str:
        return self.condition.name

    @property
    def _has_value(self) -> Condition:
        return Condition(self.name, "is not", None)


@dataclass(frozen=True)
class Calculated:
    """Any other condition. Bounds decide it only if it is a column of booleans, or its `~`."""

    term: Term
    _evaluators: dict[pa.Schema, Evaluator] = field(default_factory=dict, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Calculated, (self.term,)

    def mask(self, columns: Columns) -> HostArray:
        table = pa.table({name: columns[name] for name in terms.column_names(self.term) or columns})
        return self.evaluator(table.schema).mask(table)

    def judge(
        self, bounds: Bounds, kinds: Mapping[str, pa.DataType]
    ) -> tuple[HostArray, HostArray]:
        self.evaluator(pa.schema({name: kinds[name] for name in _names(self)}))  # It checks.
        flags = self.term.operands[0] if self.term.function == "not" else self.term
        if flags.function == "col":
            name = flags.value
            return Condition(name, "==", flags is self.term).judge(bounds[name], kinds[name])
        groups = len(next(iter(bounds.values())))
        return np.ones(groups, bool), np.zeros(groups, bool)

    def evaluator(self, schema: pa.Schema) -> Evaluator:
        if schema not in self._evaluators:
            evaluator = Evaluator(self.term, schema)
            if evaluator.type not in (pa.bool_(), pa.null()):
                raise TypeError(
                    f"A filter must be true or false for each row, but {self.term} gives "
                    f"{evaluator.type}. Compare it with something, or ask about each list with "
                    "list.contains() or list.sum()."
                )
            self._evaluators[schema] = evaluator
        return self._evaluators[schema]

    def identity(self, write: Callable[[Any], str]) -> list[str]:
        return ["", "expression", json.dumps(terms.to_json(self.term))]


Test = Condition | Failed | Calculated


@dataclass(frozen=True)
class Filters:
    """A row passes if it meets every member of any one of the `alternatives`."""

    alternatives: tuple[tuple["Test | Filters", ...], ...]

    @classmethod
    def parse(cls, filters: Any) -> "Filters | None":
        if isinstance(filters, Expr | When):
            terms.check_rowwise(term := term_of(filters, "The filter"), "A filter")
            if not terms.column_names(term):
                raise ValueError(f"The filter {term} reads no column. Name one with col().")
            return _of_term(term, is_negated=False)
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
        return list(dict.fromkeys(name for test in self._tests() for name in _names(test)))

    def mask(self, columns: Columns) -> HostArray:
        return self.combine(lambda test: _mask(test, columns))

    def with_times(self, names: Container[str]) -> Self:
        """For columns `names` whose text stands for times: ISO text is then compared as such."""

        def timed(one: Test | Filters) -> Test | Filters:
            if isinstance(one, Filters):
                return one.with_times(names)
            return one if isinstance(one, Calculated) or one.name not in names else one.with_times()

        return replace(self, alternatives=tuple((*map(timed, g),) for g in self.alternatives))

    def possible_rows(self, columns: Columns, rows: int) -> list[int]:
        """The rows that could pass, whatever is in the columns that are not given."""

        def possible(test: Test) -> HostArray:
            if columns and all(name in columns for name in _names(test)):
                with contextlib.suppress(TypeError, ValueError):  # The final types decide.
                    return _mask(test, columns)
            return np.ones(rows, bool)

        return [int(row) for row in np.flatnonzero(self.combine(possible))]

    def judge(
        self, bounds: Bounds, kinds: Mapping[str, pa.DataType]
    ) -> tuple[HostArray, HostArray]:
        """From their bounds alone: the groups where some row could pass, and where all must."""

        def verdicts(test: Test) -> HostArray:
            if isinstance(test, Calculated):
                return np.stack(test.judge(bounds, kinds))
            return np.stack(test.judge(bounds[test.name], kinds[test.name]))

        some, every = self.combine(verdicts)
        return some, every

    def identity(self, write: Callable[[Any], str] = str) -> Any:
        def of(one: Test | Filters) -> list[str]:
            found: list[str] = one.identity(write)
            return ["", "any", json.dumps(found)] if isinstance(one, Filters) else found

        return sorted(sorted(map(of, group)) for group in self.alternatives)

    def combine(
        self,
        answer: Callable[[Test], Result],
        both: Callable[[Result, Result], Result] = operator.and_,
        either: Callable[[Result, Result], Result] = operator.or_,
    ) -> Result:
        """The `answer` of each test, joined as the tests are."""

        def of(one: Test | Filters) -> Result:
            return one.combine(answer, both, either) if isinstance(one, Filters) else answer(one)

        return reduce(either, (reduce(both, map(of, group)) for group in self.alternatives))

    def _tests(self) -> Iterator[Test]:
        for one in (one for group in self.alternatives for one in group):
            yield from one._tests() if isinstance(one, Filters) else [one]


def _names(test: Test) -> list[str]:
    return terms.column_names(test.term) if isinstance(test, Calculated) else [test.name]


def _mask(test: Test, columns: Columns) -> HostArray:
    return test.mask(columns) if isinstance(test, Calculated) else test.mask(columns[test.name])


def _is_condition(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 3 and isinstance(entry[0], str)


def _of_term(term: Term, is_negated: bool) -> Filters:
    if term.function == "not":
        return _of_term(term.operands[0], not is_negated)
    if term.function not in ("&", "|"):
        return Filters(((_test_of(term, is_negated),),))
    parts = [_of_term(each, is_negated) for each in term.operands]
    if (term.function == "|") != is_negated:
        return Filters(tuple(group for part in parts for group in part.alternatives))
    groups = (part.alternatives[0] if len(part.alternatives) == 1 else (part,) for part in parts)
    return Filters((tuple(one for group in groups for one in group),))


def _test_of(term: Term, is_negated: bool) -> Test:
    function, operands = term.function, term.operands
    if function in MIRRORED and operands[0].function == "lit":
        function, operands = MIRRORED[function], operands[::-1]
    if operands and operands[0].function == "col":
        name, last = operands[0].value, operands[-1]
        if function == "is_null":
            return Condition(name, "is not" if is_negated else "is", None)
        is_compared = function in MIRRORED and last.function == "lit" and last.value is not None
        if is_compared or function == "is_in":
            symbol, value = (function, last.value) if is_compared else ("in", term.value)
            condition = Condition.of(name, symbol, value)
            return Failed(condition) if is_negated else condition
    return Calculated(Term("not", (term,)) if is_negated else term)
