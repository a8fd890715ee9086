"""The columns that are made from each row's window of events: aggregates, or the latest event's."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import is_list, numpy_dtype
from merlin.loader.arrow.nested import whole_array
from merlin.loader.events.sliding import Choices, Sums, Totals, Values
from merlin.loader.events.stopping import check_not_stopped
from merlin.loader.expressions import Evaluator, Term
from merlin.loader.expressions.terms import aggregates, column_names, replaced, to_json
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import Source, located

Summarize = Callable[[pa.Table | None, HostArray, HostArray], list[pa.Array]]
"""From a group's `row_names`, if there are any, and its windows' firsts and stops: its columns."""

_CHOICES = ("min", "max", "last")
_EVENTS = Term("count")


class Outputs(Protocol):
    """New columns of the types `schema`, from the `event_names` and the rows' own `row_names`.

    `rule` is JSON that changes whenever their values would.
    """

    schema: pa.Schema
    event_names: Sequence[str]
    row_names: Sequence[str] = ()
    rule: Any

    def over(self, events: Source, windows: int) -> list[Summarize]:
        """For each length of window, what makes them for one group after another."""


class Latest(Outputs):
    """The columns of the last event in each window. `names` has each under its new name."""

    def __init__(self, names: Mapping[str, str], events: pa.Schema) -> None:
        self.schema = pa.schema({new: events.field(name).type for new, name in names.items()})
        self.event_names = list(names.values())
        self.rule = ["latest", self.event_names]

    def over(self, events: Source, windows: int) -> list[Summarize]:
        pairs = zip(self.event_names, self.schema.types, strict=True)
        columns = [_values(events, _Stored(name, kind)) for name, kind in pairs]

        def summarize(_: pa.Table | None, firsts: HostArray, stops: HostArray) -> list[pa.Array]:
            positions = np.where(firsts < stops, stops - 1, -1)
            return [column.take(positions) for column in columns]

        return [summarize] * windows


class Aggregates(Outputs):
    """Named `terms`. A column within an aggregate is the events', and any other the row's own."""

    def __init__(self, terms: Mapping[str, Term], rows: pa.Schema, events: pa.Schema) -> None:
        self._inputs: dict[Term, Evaluator | _Stored] = {}
        self._users: dict[Term, str] = {}  # Each aggregate, and the first column that has it.
        for name, term in terms.items():
            for one in _checked_aggregates(name, term):
                self._users.setdefault(one, name)
                for operand in one.operands:
                    self._inputs[operand] = _evaluator(operand, events, name)
        # An aggregate becomes a column that is named as it is written.
        columns = {one: Term("col", value=repr(one)) for one in self._users}
        self._kinds = {one: self._type_of(one) for one in self._users}
        outer = {name: replaced(term, columns) for name, term in terms.items()}
        made = {repr(one): kind for one, kind in self._kinds.items()}
        schema = pa.schema(dict(zip(rows.names, rows.types, strict=True)) | made)
        self._outer = [_evaluator(term, schema, name) for name, term in outer.items()]
        self.schema = pa.schema(zip(terms, (one.type for one in self._outer), strict=True))
        self.event_names = list(dict.fromkeys(n for one in self._inputs for n in column_names(one)))
        self.row_names = list(dict.fromkeys(n for one in terms.values() for n in outer_names(one)))
        self.rule = ["aggregates", list(map(to_json, terms.values()))]

    def over(self, events: Source, windows: int) -> list[Summarize]:
        values = {term: _values(events, one) for term, one in self._inputs.items()}
        return [self._summarizer(values) for _ in range(windows)]

    def without_events(self) -> dict[str, Any]:
        """What an empty window gives those columns that do not depend on their row."""
        made = {
            repr(one): pa.array([0 if one.function in ("count", "sum") else None], kind)
            for one, kind in self._kinds.items()
        }
        values = {}
        for name, outer in zip(self.schema.names, self._outer, strict=True):
            if set(outer.names) <= made.keys():
                # It may be an error, such as 0 / 0 as an integer, which no row needs to meet.
                with suppress(ValueError, ArithmeticError):
                    value = outer.arrow(pa.table(made))[0]
                    values[name] = getattr(value, "value", value.as_py())  # A time is its number.
        return values

    def _summarizer(self, values: Mapping[Term, Values]) -> Summarize:
        summed = {one.operands[0] for one in self._users if _is_summed(one)}
        sums = {term: Sums(values[term]) for term in summed}
        choices = {
            one: Choices(values[one.operands[0]], one.function)
            for one in self._users
            if one.function in _CHOICES
        }

        def summarize(rows: pa.Table | None, firsts: HostArray, stops: HostArray) -> list[pa.Array]:
            totals = {term: of(firsts, stops) for term, of in sums.items()}
            columns = dict(zip(rows.column_names, rows.columns, strict=True)) if rows else {}
            for one in self._users:
                if one == _EVENTS:
                    columns[repr(one)] = pa.array(stops - firsts)
                elif one in choices:
                    columns[repr(one)] = choices[one](firsts, stops)
                else:
                    columns[repr(one)] = self._from_totals(one, totals[one.operands[0]])
            table = pa.table(columns)
            return [one.arrow(table) for one in self._outer]

        return summarize

    def _type_of(self, aggregate: Term) -> pa.DataType:
        if (function := aggregate.function) == "count":
            return pa.int64()
        kind = self._inputs[aggregate.operands[0]].type
        if pa.types.is_null(kind):  # An empty log may have no types.
            kind = pa.int64()
        is_whole = pa.types.is_integer(kind) or kind == pa.bool_()
        is_time = pa.types.is_temporal if function in _CHOICES else pa.types.is_duration
        if not (function == "last" or is_whole or pa.types.is_floating(kind) or is_time(kind)):
            hint = "Sum up each list first, as with list.sum()." if is_list(kind) else ""
            raise TypeError(
                f"{self._users[aggregate]!r} has {aggregate}, but {function} needs numbers and "
                f"{aggregate.operands[0]} is {kind}. {hint or 'last() and count() take any type.'}"
            )
        if function not in _CHOICES and kind == pa.uint64():
            raise TypeError(
                f"{self._users[aggregate]!r} has {aggregate}, but sums are signed and "
                f"{aggregate.operands[0]} is uint64. Put cast('int64') or cast('float64') first."
            )
        if function in _CHOICES or not is_whole:
            return pa.float32() if kind == pa.float16() and function not in _CHOICES else kind
        return pa.int64() if function == "sum" else pa.float64()

    def _from_totals(self, aggregate: Term, totals: Totals) -> pa.Array:
        counts, rounded, wrapped = totals
        if aggregate.function == "count":
            return pa.array(counts)
        kind, is_mean = self._kinds[aggregate], aggregate.function == "mean"
        values, nulls = (
            (rounded / np.maximum(counts, 1), counts == 0) if is_mean else (rounded, None)
        )
        if pa.types.is_floating(kind):
            with np.errstate(over="ignore"):
                return pa.array(values.astype(numpy_dtype(kind), copy=False), mask=nulls)
        if is_mean:
            wrapped = np.clip(values, -(2.0**63), 2.0**63 - 1024).astype(np.int64)
        elif max(rounded.max(), -rounded.min()) >= 2**63 and _any_wrapped(totals):
            raise OverflowError(
                f"{self._users[aggregate]!r} has {aggregate}, which does not fit in int64 for some "
                "window. Sum floats instead, with cast('float64') before sum()."
            )
        return pa.array(wrapped, mask=nulls).view(kind)


def outer_names(term: Term) -> list[str]:
    """The columns that are in no aggregate."""
    return column_names(replaced(term, dict.fromkeys(aggregates(term), _EVENTS)))


def _any_wrapped(totals: Totals) -> bool:
    return bool((np.abs(totals.rounded - totals.wrapped) > 2**62).any())


class _Stored:
    """In place of an `Evaluator`, a column as it is, whatever its type and shape."""

    def __init__(self, name: str, kind: pa.DataType) -> None:
        self.names, self.type = [name], kind

    def arrow(self, table: pa.Table) -> pa.Array:
        return whole_array(table[self.names[0]])


def _evaluator(term: Term, schema: pa.Schema, user: str) -> "Evaluator | _Stored":
    if term.function == "col" and term.value in schema.names:
        kind = schema.field(term.value).type
        if not (pa.types.is_decimal(kind) or pa.types.is_null(kind)):
            return _Stored(term.value, kind)
    return Evaluator(term, schema, repr(user))


def _values(events: Source, evaluator: "Evaluator | _Stored") -> Values:
    def read(group: int) -> pa.Array:
        check_not_stopped()
        with located(events, group):
            if not evaluator.names:
                return evaluator.arrow(pa.table({"": pa.nulls(events.group_rows[group])}))
            return evaluator.arrow(events.read(group, evaluator.names))

    return Values(read, evaluator.type, np.cumsum([0, *events.group_rows]))


def _checked_aggregates(name: str, term: Term) -> list[Term]:
    if not (found := aggregates(term)):
        raise TypeError(
            f"{name!r} is {term}, which sums up no events. Use sum(), mean(), min(), max(), last() "
            "or count(). For a column that needs only its own row, use ops.Compute."
        )
    for one in found:
        if inner := aggregates(one)[1:]:
            raise TypeError(
                f"{name!r} has {inner[0]} within {one}. Make the inner one a column first, with "
                "a call of its own."
            )
    return found


def _is_summed(aggregate: Term) -> bool:
    return bool(aggregate.operands) and aggregate.function not in _CHOICES
