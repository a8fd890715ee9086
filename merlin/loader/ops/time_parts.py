"""Times to their hour, weekday and so on."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arguments import check_choice
from merlin.loader.arrow.times import on_clocks
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import to_host
from merlin.loader.columns.leaves import all_offsets, nest, valid_values
from merlin.loader.graph import Columns
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.base import Derived, DerivingOperator, as_codes, host_values
from merlin.loader.ops.codes import Buckets
from merlin.loader.ops.schemas import derived
from merlin.loader.program import Emit, Nulls, Step, Value
from merlin.loader.schema import ColumnSchema
from merlin.loader.schema.column_schema import TIME_UNIT, TIME_ZONE
from merlin.loader.schema.schema import each_name

PARTS = {
    "year": (pc.year, 9999),
    "quarter": (pc.quarter, 4),
    "month": (pc.month, 12),
    "week": (pc.iso_week, 53),
    "day": (pc.day, 31),
    "dayofyear": (pc.day_of_year, 366),
    "weekday": (pc.day_of_week, 6),
    "hour": (pc.hour, 23),
    "minute": (pc.minute, 59),
    "second": (pc.second, 59),
}
"""The function that gives each part, and its greatest value."""
_FROM_ZERO = "weekday", "hour", "minute", "second"
DAY = 86_400
PER_DAY = {"D": 1, "s": DAY, "ms": DAY * 10**3, "us": DAY * 10**6, "ns": DAY * 10**9}
FIRST_DAY, LAST_DAY = -719_162, 2_932_896  # Of the years 1 and 9999.


class TimeParts(DerivingOperator, builtin=True):
    """Gives `<column>_<part>` for each part of each time, as int64.

    Args:
        parts: any of "year", "quarter", "month", "week" (of ISO 8601), "day" and "dayofyear",
            which count from 1, and "weekday" (from Monday), "hour", "minute" and "second", which
            count from 0.
        unit: what plain numbers count since 1970: "D", "s", "ms", "us" or "ns". One that is too
            fine puts them all into 1970. A column of timestamps or dates has its own unit.
        columns: the names or tags of the columns of times, which then stay beside their parts. By
            default the parts take the place of all that are selected.
        null_code: what nulls and padding hold. By default it is 0 in the parts that count from 1,
            and the code after the last in the others, such as 24 for the hour.
        zone: the zone whose clocks are read, such as "Asia/Tokyo". By default it is the column's
            own. Times without one, and plain numbers, count from 1970 in UTC.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["time"] >> ops.TimeParts(["hour", "weekday"], unit="s")
        >>> result = graph.transform({"time": [1_700_000_000]})
        >>> result["time_hour"].to_list(), result["time_weekday"].to_list()
        ([22], [1])
    """

    nulls = Nulls.CHOSEN
    unshown = ("unit", "columns", "null_code", "zone")

    def __init__(
        self,
        parts: str | Sequence[str],
        *,
        unit: str | None = None,
        columns: Columns | None = None,
        null_code: int | None = None,
        zone: str | None = None,
    ) -> None:
        super().__init__(columns, parts=parts, unit=unit, null_code=null_code, zone=zone)
        self._parts, self._unit, self._zone = each_name(parts), unit, zone
        for part in self._parts or [""]:
            check_choice("Each of parts", part, PARTS)
        if unit is not None:
            check_choice("unit", unit, PER_DAY)
        if zone is not None:
            _check_zone(zone)
        self._codes = {part: _codes_of(part, null_code) for part in self._parts}

    @property
    def codes(self) -> dict[str, Buckets]:
        """Those of each part, in the order of the columns that it makes."""
        return self._codes

    def _derive(
        self, selected: Mapping[str, Value], columns: Mapping[str, Value], emit: Emit
    ) -> Iterator[Derived]:
        for name, x in selected.items():
            self.unit_of(x.schema)
            parts = [
                codes.describe(derived(x.schema, f"{name}_{part}", None))
                for part, codes in self._codes.items()
            ]
            yield from ((part, [x]) for part in emit.step(self, [x], parts))

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        described, column = step.reads[0].schema, to_host(columns[0])
        seconds, valid = _seconds(host_values(column), self.unit_of(described), described.name)
        times, parts = pa.array(seconds.ravel(), pa.timestamp("s")), []
        if zone := self.zone_of(described):
            times = on_clocks(times, zone)
        for part, codes in self._codes.items():
            found = np.array(PARTS[part][0](times)).reshape(seconds.shape)
            parts.append(nest(as_codes(found, valid, codes.null), all_offsets(column)))
        return parts

    def zone_of(self, column: ColumnSchema) -> str | None:
        if self.unit_of(column) == "D":  # A date is the same in every zone.
            return None
        own = column.properties.get(TIME_ZONE) if TIME_UNIT in column.properties else None
        return self._zone or own

    def unit_of(self, column: ColumnSchema) -> str:
        if column.dtype is not None and column.dtype.kind not in "iuf":
            raise TypeError(
                f"Column {column.name!r} holds neither times nor numbers. To parse text, read it "
                f"with Dataset(dtypes={{{column.name!r}: 'datetime64[s]'}}), or with "
                "time_format= if a text file's times are not ISO."
            )
        if (unit := column.properties.get(TIME_UNIT, self._unit)) is None:
            raise ValueError(
                f"Column {column.name!r} is not known to hold times. Say what its numbers count "
                f"since 1970 with unit=, one of {list(PER_DAY)}."
            )
        return str(unit)


def _check_zone(zone: str) -> None:
    try:
        on_clocks(pa.array([0], pa.timestamp("s")), zone)
    except (pa.ArrowInvalid, TypeError):
        raise ValueError(
            f"zone must be a name such as 'Asia/Tokyo', or an offset like '+09:00'; got {zone!r}."
        ) from None


def _codes_of(part: str, null_code: int | None) -> Buckets:
    is_zero_free = null_code is None and part not in _FROM_ZERO
    return Buckets.of(PARTS[part][1] + 1, 0 if is_zero_free else null_code)


def _seconds(values: ScalarColumn, unit: str, name: str) -> tuple[HostArray, HostArray | None]:
    """Whole seconds since 1970, and which are valid. NaN is a null."""
    data, valid, per_day = values.numbers, valid_values(values), PER_DAY[unit]
    if data.dtype.kind == "f" and (missing := np.isnan(data)).any():
        valid = ~missing if valid is None else valid & ~missing
    if valid is not None:
        data, valid = np.where(valid, data, 0), valid.copy()
    for extreme in data.min(initial=0).item(), data.max(initial=0).item():
        if not FIRST_DAY <= extreme / per_day < LAST_DAY + 1:
            raise ValueError(
                f"Column {name!r} has the time {extreme}, which in the unit {unit!r} is outside "
                "the years 1 to 9999. Check unit=."
            )
    data = data if data.dtype.itemsize == 8 else data.astype(np.float64)
    seconds = data * DAY // 1 if unit == "D" else data // (per_day // DAY)
    return seconds.astype(np.int64), valid
