"""Makes one data set's contents from another's. `Dataset`'s methods describe the arguments."""

import math
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from merlin.loader.arguments import check_integer
from merlin.loader.arrow.fields import is_list
from merlin.loader.dataset.contents import Contents
from merlin.loader.events import subsets as log_subsets
from merlin.loader.events.engine import EventEngine
from merlin.loader.events.histories import histories
from merlin.loader.events.lengths import Length
from merlin.loader.events.sequences import sequences as sequence_source
from merlin.loader.expressions import Expr
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.facts import History
from merlin.loader.schema.schema import Names, each_name, is_rider
from merlin.loader.sources.source import Source
from merlin.loader.sources.specs import ColumnSpec, comparable_kinds
from merlin.loader.sources.views import sampling, subsets
from merlin.loader.sources.views.earlier_splits import refuse_leaks
from merlin.loader.sources.views.filters import Filters
from merlin.loader.sources.views.keys import Keys, column_names


def head(rows: Contents, n: int) -> Contents:
    _refuse_redraws(rows, "head")
    return rows.with_rows(subsets.Head(rows.source, n))


def filtered(rows: Contents, conditions: Filters | None) -> Contents:
    if not conditions:
        return rows
    _refuse_redraws(rows, "filter")
    kinds = comparable_kinds(rows.final_fields, conditions.names)
    return _chosen_by(rows, conditions.names).with_rows(
        subsets.Filtered(rows.source, conditions, kinds)
    )


def split(
    rows: Contents, fractions: Iterable[float], seed: int, by: Names | None, blind: bool
) -> list[Contents]:
    shares = list(map(float, fractions)) if isinstance(fractions, Iterable) else []
    if not (math.isclose(sum(shares), 1, abs_tol=1e-6) and min(shares) >= 0):
        raise ValueError(
            f"fractions must be shares that add up to 1, such as [0.8, 0.2]; got {fractions}."
        )
    _refuse_redraws(rows, "split")
    seed = operator.index(seed)
    checked = Schema() if blind else rows.schema
    if by is None:
        refuse_leaks(checked)
        return list(
            map(_thinned(rows, "split").with_rows, subsets.split(rows.source, shares, seed))
        )
    log = rows.typed()
    keys = replace(Keys.of(log.fields, by), is_blind=blind)
    refuse_leaks(checked, keys.by)
    earlier = replace(rows.splits, draws=frozenset()) if blind else rows.splits
    seeds = earlier.fresh_seeds(keys.by, seed)
    while (parts := sampling.split_by_key(log, keys, shares, fresh := next(seeds))) is None:
        if not rows.splits.has_drawn(fresh):  # If it has, it was under another name for the key.
            raise ValueError(
                f"The values of {list(keys.by)} were chosen by an earlier split with seed={seed}, "
                "so the same draws would not give these shares. Give this split another seed."
            )
    return list(map(replace(rows, splits=rows.splits.after(keys.by, fresh)).with_rows, parts))


def sample(
    rows: Contents,
    fraction: float | Mapping[Any, float],
    by: str | None,
    weight: str | None,
    redraw: bool,
    seed: int,
) -> Contents:
    if isinstance(fraction, Mapping) != isinstance(by, str) or not isinstance(by, str | None):
        raise TypeError(
            "Give one share, as in sample(0.1), or shares by the values of one column, as in "
            f"sample({{0: 0.1}}, by='label'); got {fraction!r} and by={by!r}."
        )
    given, rest = (fraction, 1.0) if isinstance(fraction, Mapping) else ({}, fraction)
    shares = {value: _share(share) for value, share in given.items()}
    _refuse_redraws(rows, "sample")
    _refuse_taken(rows, [] if weight is None else [weight], "weight")
    log = rows.typed()
    if by is not None and is_list(comparable_kinds(log.fields, [by])[by]):
        raise TypeError(f"by must name a column of single values, but {by!r} holds lists.")
    drawn = sampling.Sample(log, by, shares, _share(rest), operator.index(seed), bool(redraw))
    if min([rest, *shares.values()]) < 1:
        rows = _thinned(_chosen_by(rows, [] if by is None else [by]), "sample")
    if weight is None:
        return rows.with_rows(drawn)
    weighted = sampling.Weighted(drawn, rows.fields, log.fields, weight)
    column = ColumnSchema(weight).with_facts(is_weight=True)
    return rows.with_columns(weighted, [*rows.schema, column], rows.specs)


def k_core(rows: Contents, columns: Names, k: int, engine: EventEngine) -> Contents:
    names, k = column_names("columns", columns), check_integer("k", k, 1)
    _refuse_redraws(rows, "k_core")
    return rows.with_rows(log_subsets.k_core(rows.typed(), names, k, engine))


def split_last(
    rows: Contents, n: int, by: Names, order_by: str, engine: EventEngine, blind: bool
) -> tuple[Contents, Contents]:
    n = check_integer("n", n, 1)
    _refuse_redraws(rows, "split_last")
    log = rows.typed()
    keys = Keys.timed(log, by, order_by)
    refuse_leaks(Schema() if blind else rows.schema, keys.by, order_by)
    rest, last = map(rows.with_rows, log_subsets.split_last(log, keys, n, engine))
    return _thinned(rest, "split_last"), replace(last, splits=replace(last.splits, is_last=True))


def with_history(
    rows: Contents,
    columns: Names,
    by: Names,
    order_by: str,
    length: int,
    where: Expr | Sequence[Any] | None,
    events: Contents | None,
    strict: bool,
    suffix: str,
    engine: EventEngine,
) -> Contents:
    owner = rows if events is None else events
    _refuse_redraws(rows, "with_history")
    _refuse_redraws(owner, "with_history")
    if events is None:
        rows.splits.refuse_own_histories()
    log, listed = rows.typed(), owner.columns(column_names("columns", columns))
    lists = {f"{column.name}{suffix}": column.name for column in listed}
    _refuse_taken(rows, lists, "suffix")
    keys, length = Keys.timed(log, by, order_by), check_integer("length", length, 1)
    _refuse_labels_as_keys(rows, keys)
    conditions = Filters.parse(where)
    used = [*listed.column_names, *(conditions.names if conditions else ())]
    _refuse_unknown(owner, used, 0, "Use with_aggregates or join_asof, with a lag=")
    source = histories(
        log,
        rows.schema.column_names,
        lists,
        keys,
        length,
        where=conditions,
        other=None if events is None else events.typed(),
        strict=strict,
        engine=engine,
    )
    # No other call can have made a list of this name, so it serves to name the events.
    history = History(min(lists), length, by=keys.by, order_by=order_by, of_own_rows=events is None)
    added = [
        _as_list(_as_feature(column).with_name(name), replace(history, column=column.name))
        for name, column in zip(lists, listed, strict=True)
    ]
    like = {**rows.specs, **{name: owner.specs[column] for name, column in lists.items()}}
    return _with_added(rows, owner, source, added, like)


def sequences(
    rows: Contents,
    by: Names,
    order_by: str | None,
    min_length: int,
    max_length: int | None,
    gap: Length | None,
    constants: Names,
    stride: int | None,
    engine: EventEngine,
) -> Contents:
    least = check_integer("min_length", min_length, 1)
    most = 2**62 if max_length is None else check_integer("max_length", max_length, least)
    if stride is not None and (max_length is None or check_integer("stride", stride, 1) > most):
        raise ValueError(
            f"stride={stride} needs a max_length that is at least as large, so that every event "
            f"is in a window; got max_length={max_length}."
        )
    if gap is not None and order_by is None:
        raise ValueError("gap is a pause between times. Name their column with order_by.")
    _refuse_redraws(rows, "sequences")
    log, named = rows.typed(), rows.columns(each_name(constants)).column_names
    given = rows.columns(list(dict.fromkeys([*rows.schema.column_names, *named])))
    keys = Keys.of(log.fields, by) if order_by is None else Keys.timed(log, by, order_by)
    singles, step = [name for name in named if name not in keys.by], stride and int(stride)
    source = sequence_source(log, given.column_names, keys, least, most, gap, singles, step, engine)
    # A constant, such as a user's label, is in every window, even if they share no event.
    overlaps = step is not None and (step < most or bool(singles))
    length = None if max_length is None else most
    history = History("sequences", length, by=keys.by, of_own_rows=overlaps)
    columns = [one if one.name in (*keys.by, *singles) else _as_list(one, history) for one in given]
    return replace(rows.with_columns(source, columns, rows.specs), unsorted=None)


def _with_added(
    rows: Contents,
    events: Contents,
    source: Source,
    added: Iterable[ColumnSchema],
    like: Mapping[str, ColumnSpec],
) -> Contents:
    """`rows` as `source` has sorted them, with columns that are made from `events`."""
    result = rows.with_columns(source, [*rows.schema, *added], like)
    unsorted = rows.unsorted if rows.source.origin_limit else rows.source
    return replace(result, places=[*rows.places, *events.places], unsorted=unsorted)


def _thinned(rows: Contents, method: str) -> Contents:
    """What `split_last` leaves out matters less than what the others do."""
    earlier = rows.splits.thinned_by
    method = earlier if earlier and method == "split_last" else method
    return replace(rows, splits=replace(rows.splits, thinned_by=method))


def _chosen_by(rows: Contents, names: Iterable[str]) -> Contents:
    """That a row is among those which a label chose tells as much as the label."""
    return replace(rows, splits=replace(rows.splits, looks_ahead=_known_after(rows, names)))


def _known_after(rows: Contents, names: Iterable[str]) -> float:
    """How long after a row's time these columns of it are known."""
    columns = (rows.known[name] for name in names if name in rows.known)
    return max([rows.splits.looks_ahead, *(one.facts.looks_ahead or 0 for one in columns)])


def _refuse_unknown(events: Contents, names: Sequence[str], lag: float, remedy: str) -> None:
    """An earlier row's label may come from what happened after the row that would see it."""
    if (needed := _known_after(events, names)) > lag:
        labels = [name for name in names if name in events.known]
        labels = [name for name in labels if events.known[name].facts.looks_ahead == needed]
        what = f"Column {labels[0]!r} is a label" if labels else "The events were chosen by a label"
        raise ValueError(
            f"{what} from with_labels, which is not known until its window is over, so a row "
            f"would see its own future. {remedy} at least as long as that call's within=, or use "
            "the events that the label was made from."
        )


def _refuse_labels_as_keys(rows: Contents, keys: Keys) -> None:
    """Which events a row sees would tell what its label is."""
    for column in (rows.known[name] for name in keys.names if name in rows.known):
        if column.facts.looks_ahead or (column.name in keys.by and is_rider(column)):
            raise ValueError(
                f"Column {column.name!r} is a target or a weight, so features that are looked up "
                "by it would give it away. To choose events by it, use where=. If it is an item "
                "whose own features are meant, make it a target after this call."
            )


def _refuse_redraws(rows: Contents, method: str) -> None:
    if rows.source.redraws:
        raise ValueError(
            f"{method} cannot follow sample(redraw=True), whose rows change with the epoch. "
            f"Call {method} first, and sample last."
        )


def _refuse_taken(rows: Contents, names: Iterable[str], argument: str) -> None:
    for name in names:
        if name in rows.opened:
            raise ValueError(f"There is a column {name!r} already. Choose another {argument}=.")


def _share(value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise ValueError(f"A share of the rows is a number from 0 to 1, got {value!r}.")
    return float(value)


def _as_feature(column: ColumnSchema) -> ColumnSchema:
    """Earlier rows' labels and weights are no longer those of the row that lists them."""
    column = replace(column, tags=column.tags - {Tags.TARGET})
    return column.with_facts(is_weight=False, ignored=None)


def _as_list(column: ColumnSchema, history: History) -> ColumnSchema:
    """A column of lists of `column`'s values. What it said of its own lists' lengths goes."""
    if inner := column.facts.own_rows:  # Its items can leak as before.
        by = tuple(name for name in history.by if name in inner.by)
        order_by = inner.order_by if inner.order_by == history.order_by else None
        history = replace(history, by=by, order_by=order_by, of_own_rows=True)
    properties = {key: value for key, value in column.properties.items() if key != "value_count"}
    tags = column.tags | {Tags.LIST, Tags.SEQUENCE}
    lists = ColumnSchema(column.name, tags, properties, column.dtype, (None, *column.shape))
    lists = lists.with_facts(looked_up_by=(), without_events=None)
    return lists.with_facts(history=history, summed_up=None, is_padded=False, fixed_sizes=())
