"""Adds columns that are made from windows of events, and refuses those that would leak.

`Dataset`'s methods describe the arguments.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, reduce

from merlin.loader.dataset.contents import Contents
from merlin.loader.dataset.deriving import (
    _as_feature,
    _known_after,
    _refuse_labels_as_keys,
    _refuse_redraws,
    _refuse_taken,
    _refuse_unknown,
    _with_added,
)
from merlin.loader.events.aggregates import Aggregates, Latest, Outputs, outer_names
from merlin.loader.events.engine import EventEngine
from merlin.loader.events.lengths import Length, Moment, Window, exact_moment
from merlin.loader.events.pairs import common_keys, sorted_pair, unfinished_day
from merlin.loader.events.subsets import without_open_windows
from merlin.loader.events.windows import Windowed, last_time, windowed
from merlin.loader.expressions import Expr, Term, term_of
from merlin.loader.expressions.terms import aggregates, column_names
from merlin.loader.schema import ColumnSchema, Tags
from merlin.loader.schema.facts import Fill, History
from merlin.loader.schema.merging import common_history
from merlin.loader.schema.schema import Names, is_rider
from merlin.loader.sources.source import Source
from merlin.loader.sources.specs import ColumnSpec, complete_field
from merlin.loader.sources.views.filters import Filters
from merlin.loader.sources.views.keys import Keys

Lengths = Length | Mapping[str, Length | None] | None


class Merge:
    """One call's rows and the events that they look at: `other`, or the rows themselves."""

    def __init__(
        self,
        method: str,
        rows: Contents,
        other: Contents | None,
        by: Names,
        order_by: str,
        where: Filters | None,
        engine: EventEngine,
    ) -> None:
        self.method, self.rows, self.other, self.events = method, rows, other, other or rows
        self.where, self.engine = where, engine
        _refuse_redraws(rows, method)
        _refuse_redraws(self.events, method)
        self._log, self._other_log = rows.typed(), other.typed() if other else None
        self.event_log = self._other_log or self._log
        self._own_keys = Keys.timed(self._log, by, order_by)
        self.keys = common_keys(self._log, self._other_log, self._own_keys)

    def aggregates(self, terms: Mapping[str, Term], ahead: bool) -> Aggregates:
        if self.other is None:
            self.rows.splits.refuse_own_windows(self.method, self.keys.by, ahead)
        for term in terms.values():
            for column in outer_names(term):
                complete_field(self.rows.fields, column)
            for column in _inner_names(term):
                complete_field(self.events.fields, column)
        return Aggregates(terms, self._log.stored_schema, self.event_log.stored_schema)

    def used(self, names: Iterable[str]) -> list[str]:
        """The events' columns that decide what is made from `names`."""
        return [*names, *self.keys.names, *(self.where.names if self.where else ())]

    def source(self, windows: Mapping[str, Window], outputs: Outputs) -> Windowed:
        """Each of `windows` adds the `outputs` with its own suffix."""
        for window in windows.values():
            window.check_days(self.keys)
        added = [name + suffix for suffix in windows for name in outputs.schema.names]
        for at, name in enumerate(added):
            if name in self.rows.opened or name in added[:at]:
                raise ValueError(f"There is a column {name!r} already. Choose another name.")
        names, needed = [*self.rows.schema.column_names, *outputs.row_names], outputs.event_names
        rows, events = sorted_pair(
            self._log, names, self._other_log, needed, self._own_keys, self.where, self.engine
        )
        return windowed(rows, events, self.keys, windows, outputs, self.engine)

    def result(
        self, source: Source, added: Sequence[ColumnSchema], copied: Mapping[str, str]
    ) -> Contents:
        """`copied` are the new columns that hold values of one of the events', with its name."""
        like: dict[str, ColumnSpec] = {new: self.events.specs[old] for new, old in copied.items()}
        return _with_added(self.rows, self.events, source, added, {**self.rows.specs, **like})

    def marked(
        self, column: ColumnSchema, outer: Iterable[str], inner: Iterable[str], ahead: bool = False
    ) -> ColumnSchema:
        """With what it holds of other rows, so that a split which would leak that is refused."""
        found = _own_rows(self.rows, outer)
        if _first_source(self.events) is _first_source(self.rows):
            order_by = None if ahead else self.keys.order_by
            found += [History(by=self.keys.by, order_by=order_by, of_own_rows=True)]
            found += _own_rows(self.events, self.used(inner))
        history = column.facts.history and replace(column.facts.history, of_own_rows=False)
        summed_up = reduce(common_history, found) if found else None
        column = column.with_facts(looks_ahead=None, looked_up_by=(), without_events=None)
        return column.with_facts(history=history, summed_up=summed_up)

    def servable(self, column: ColumnSchema, without_events: Fill | None) -> ColumnSchema:
        """With what a side table gives a key that it lacks, as training did for a new key."""
        return column.with_facts(looked_up_by=self.keys.by, without_events=without_events)


def with_aggregates(
    merge: Merge, columns: Mapping[str, Expr], lengths: Lengths, lag: Length
) -> Contents:
    terms = _terms(columns)
    windows = {
        end: Window.of("window", one, lag, merge.keys) for end, one in _named(lengths).items()
    }
    outputs, delay = merge.aggregates(terms, ahead=False), next(iter(windows.values())).lag
    _refuse_unknown(merge.events, merge.used(outputs.event_names), float(delay), "Give a lag=")
    _refuse_labels_as_keys(merge.rows, merge.keys)
    known = merge.rows.known
    for name, term in terms.items():
        for own in (known[one] for one in outer_names(term) if one in known):
            if is_rider(own) or own.facts.looks_ahead:
                raise ValueError(
                    f"{name!r} uses the row's own {own.name!r}, which is a target or a weight and "
                    f"would leak. For its earlier values, write such as col({own.name!r}).sum()."
                )
    made = [_described(merge, name, term, ahead=False) for name, term in terms.items()]
    values = outputs.without_events()
    made = [merge.servable(one, values[one.name]) if one.name in values else one for one in made]
    added = [one.with_name(one.name + suffix) for suffix in windows for one in made]
    terms = {name + suffix: term for suffix in windows for name, term in terms.items()}
    return merge.result(merge.source(windows, outputs), added, _copied(terms))


def with_labels(
    merge: Merge, columns: Mapping[str, Expr], within: Length, until: Moment | None
) -> Contents:
    terms, keys = _terms(columns), merge.keys
    window = Window.within(within, keys)
    outputs = merge.aggregates(terms, ahead=True)
    unfinished = unfinished_day(merge.event_log, keys)
    given = None if until is None else exact_moment("until", until, keys) - unfinished

    @cache
    def last() -> Fraction:
        if (found := last_time(merge.event_log, keys)) is None and any(
            merge.rows.source.group_rows
        ):
            raise ValueError(
                "There are no events, so nothing says up to when they are complete. Give until=."
            )
        return (found or 0) - unfinished

    was_cut = any(one.facts.looks_ahead for one in merge.events.known.values())
    if was_cut and given is not None and given > last():
        raise ValueError(
            "An earlier with_labels dropped the latest of these events, so they are not complete "
            f"up to until={until!r}. Pass the log from before that call as events=."
        )
    added = []
    for name, term in terms.items():
        inner = _known_after(merge.events, merge.used(_inner_names(term)))
        own = _known_after(merge.rows, [*outer_names(term), *keys.names])
        ahead = max(float(window.length or 0) + inner, own)
        column = _described(merge, name, term, ahead=True).with_facts(looks_ahead=ahead)
        added.append(replace(column, tags=column.tags | {Tags.TARGET}))
    source = without_open_windows(
        merge.source({"": window}, outputs),
        keys,
        window,
        last if given is None else lambda: given,
        ["known", str(window.length), str(given)],
        given is None and merge.event_log.version(keys.names[-1:]),
        merge.engine,
    )
    return merge.result(source, added, _copied(terms))


def join_asof(merge: Merge, tolerance: Length | None, lag: Length, suffix: str) -> Contents:
    window = Window.of("tolerance", tolerance, lag, merge.keys)
    given = [one for one in merge.events.schema.column_names if one not in merge.keys.names]
    if not given:
        raise ValueError(f"other has no column to add, only {merge.keys.names}.")
    names = {f"{name}{suffix}": name for name in given}
    _refuse_taken(merge.rows, names, "suffix")
    _refuse_unknown(merge.events, merge.used(given), float(window.lag), "Give a lag=")
    _refuse_labels_as_keys(merge.rows, merge.keys)
    added = [
        merge.servable(merge.marked(_as_feature(column).with_name(name), [], [column.name]), None)
        for name, column in zip(names, merge.events.columns(given), strict=True)
    ]
    source = merge.source({"": window}, Latest(names, merge.event_log.stored_schema))
    return merge.result(source, added, names)


def _terms(columns: Mapping[str, Expr]) -> dict[str, Term]:
    if not (isinstance(columns, Mapping) and columns and all(isinstance(n, str) for n in columns)):
        raise TypeError(
            "columns must be a dict of names and expressions, such as {'views': count(), "
            f"'clicks': col('click').sum()}}; got {columns!r}."
        )
    return {name: term_of(expression, repr(name)) for name, expression in columns.items()}


def _named(lengths: Lengths) -> Mapping[str, Length | None]:
    """By the suffix of their columns."""
    if not isinstance(lengths, Mapping):
        return {"": lengths}
    if not (lengths and all(isinstance(name, str) for name in lengths)):
        raise TypeError(
            "Several windows are a dict of names and lengths, such as {'1d': timedelta(days=1), "
            f"'ever': None}}; got {lengths!r}."
        )
    return {f"_{name}": length for name, length in lengths.items()}


def _inner_names(term: Term) -> list[str]:
    return [name for one in aggregates(term) for name in column_names(one)]


def _copied(terms: Mapping[str, Term]) -> dict[str, str]:
    """The columns that are just one of the events' values, each with that column's name."""
    return {
        name: term.operands[0].value
        for name, term in terms.items()
        if term.function in ("min", "max", "last") and term.operands[0].function == "col"
    }


def _described(merge: Merge, name: str, term: Term, ahead: bool) -> ColumnSchema:
    """The last item is an item, with the tags and facts of one."""
    column = ColumnSchema(name)
    for copied in _copied({name: term}).values():
        column = (
            _as_feature(merge.events.columns([copied])[copied]).with_name(name).with_dtype(None)
        )
    return merge.marked(column, outer_names(term), _inner_names(term), ahead)


def _first_source(rows: Contents) -> Source:
    return rows.source if rows.unsorted is None else rows.unsorted


def _own_rows(rows: Contents, names: Iterable[str]) -> list[History]:
    columns = (rows.known[name] for name in names if name in rows.known)
    return [history for column in columns if (history := column.facts.own_rows)]
