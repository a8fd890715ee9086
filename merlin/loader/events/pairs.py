"""Rows and the events that they look at, sorted alike so that one pass can merge them."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import pyarrow as pa

from merlin.loader.arrow.fields import Field
from merlin.loader.arrow.widen import merge_fields
from merlin.loader.events.engine import EventEngine
from merlin.loader.events.lengths import tick
from merlin.loader.events.sorting import sorted_log
from merlin.loader.sources.source import Source
from merlin.loader.sources.specs import comparable_kinds
from merlin.loader.sources.views.filters import Filters
from merlin.loader.sources.views.keys import Keys
from merlin.loader.sources.views.subsets import Filtered
from merlin.loader.sources.views.typed import Typed


def sorted_pair(
    log: Typed,
    names: Sequence[str],
    other: Typed | None,
    needed: Sequence[str],
    keys: Keys,
    where: Filters | None,
    engine: EventEngine,
) -> tuple[Source, Source]:
    """The columns `names` of `log`, and those `needed` of the events: `other`, or else `log`."""
    needed = [*needed, *(where.names if where else ())]
    kinds = comparable_kinds((other or log).fields, where.names) if where else {}
    if other is None:
        events = rows = sorted_log(log, keys, [*names, *needed], engine)
    else:
        rows = sorted_log(log, keys, names, engine)
        events = sorted_log(other, Keys.timed(other, keys.by, keys.names[-1]), needed, engine)
    return rows, Filtered(events, where, kinds) if where else events


def common_keys(log: Typed, other: Typed | None, ours: Keys) -> Keys:
    """Keys that compare the times of both. Only keys of one type, or integers, hash alike."""
    if other is None:
        return ours
    try:
        theirs = Keys.timed(other, ours.by, ours.names[-1])
    except KeyError as error:
        error.add_note("The other data set needs the rows' key and time, under the same names.")
        raise
    if not (any(other.group_rows) and any(log.group_rows)):
        return ours
    kinds = []
    for name, one, another in zip(ours.names, ours.kinds, theirs.kinds, strict=True):
        if name == ours.order_by and _is_day_and_time(one, another):
            kinds.append(pa.date32())  # As midnight, a day's total would come before its rows.
            continue
        field = merge_fields([("", {name: Field(one)}), ("", {name: Field(another)})])[name]
        alike = one == another or (pa.types.is_integer(one) and pa.types.is_integer(another))
        if field.conflict or not (alike or name == ours.order_by):
            raise TypeError(
                f"Column {name!r} is {one} in the rows but {another} in events. Give both one "
                f"type, with dtypes={{{name!r}: ...}}."
            )
        kinds.append(field.arrow_type)
    return replace(ours, kinds=tuple(kinds)).scaled_for(log, other)


def unfinished_day(events: Typed, keys: Keys) -> Fraction:
    """Times that are compared by day are complete only up to the day before their last one."""
    own = events.fields[keys.names[-1]].arrow_type
    is_by_day = pa.types.is_date(keys.kinds[-1]) and pa.types.is_timestamp(own)
    return tick(keys) if is_by_day else Fraction(0)


def _is_day_and_time(*kinds: pa.DataType) -> bool:
    return any(map(pa.types.is_date, kinds)) and any(map(pa.types.is_timestamp, kinds))
