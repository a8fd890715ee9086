"""Times of unlike types, and decimal times."""

import datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from merlin.loader import Dataset
from tests.dataset.reading import read

DAYS = [datetime.date(2024, 1, day) for day in (1, 2)]


def log(times, kind, **columns):
    rows = range(len(times))
    return Dataset(
        {"user": [1] * len(rows), "item": rows, "time": pa.array(times, kind), **columns}
    )


def histories(rows, **options):
    found = read(rows.with_history("item", "user", "time", 9, **options))
    return dict(zip(found["item"], found["item_history"], strict=True))


@pytest.mark.parametrize("day", [pa.date32(), pa.date64()])
@pytest.mark.parametrize("unit", ["s", "ns"])
def test_dates_and_timestamps_are_compared_by_day(day, unit):
    moments = [datetime.datetime(2024, 1, 1, 23), datetime.datetime(2024, 1, 2, 9)]
    dated, timed = log(DAYS, day), log(moments, pa.timestamp(unit))
    for rows, events in (timed, dated), (dated, timed):
        assert histories(rows, events=events) == {0: [], 1: [0]}
        assert histories(rows, events=events, strict=False) == {0: [0], 1: [0, 1]}


def test_the_day_is_that_of_the_columns_zone():
    evening = datetime.datetime(2024, 1, 1, 20, tzinfo=datetime.UTC)
    for zone, expected in ("+09:00", [0]), ("-05:00", []):
        rows = log([evening], pa.timestamp("us", zone))
        assert histories(rows, events=log(DAYS, pa.date32())) == {0: expected}


@pytest.mark.parametrize(
    ("kind", "start"),
    [
        (pa.decimal128(19, 9), 1_700_000_000),
        (pa.decimal128(18, 9), -170_000_000),
        (pa.decimal128(38, 18), 1_700_000_000),
        (pa.decimal256(50, 12), 1_700_000_000),
    ],
)
def test_decimal_times_are_in_exact_order(kind, start, either_sort):
    tick = Decimal("1e-9")
    rows = log([start + tick * count for count in (5, 2, 1)], kind)
    assert histories(rows) == {2: [], 1: [2], 0: [2, 1]}
    assert read(rows.sequences("user", "time"))["item"] == [[2, 1, 0]]
    assert read(rows.sequences("user", "time", gap=2e-9))["item"] == [[2, 1], [0]]
    assert read(rows.sequences("user", "time", gap=3 * tick))["item"] == [[2, 1, 0]]
    assert read(rows.split_last(1, "user", "time")[1])["item"] == [0]
    events = log([start + 2 * tick], pa.decimal128(20, 10))
    assert histories(rows, events=events) == {2: [], 1: [], 0: [0]}


def test_decimal_times_that_are_too_fine_are_refused():
    rows = log([Decimal("1700000000.000000000001")], pa.decimal128(38, 18))
    with pytest.raises(ValueError, match=r"'time' have more than 18 .*dtypes="):
        histories(rows)
    assert histories(Dataset([rows], dtypes={"time": "float64"})) == {0: []}
