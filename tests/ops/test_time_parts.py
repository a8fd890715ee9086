from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase, Workflow, ops
from tests.graph.running import apply, load, make_loader, with_nulls

SECONDS = np.random.default_rng(0).integers(-(2**31), 2**31, 500)
PARTS = ["year", "quarter", "month", "day", "dayofyear", "weekday", "hour", "minute", "second"]


@pytest.mark.parametrize(
    ("column", "unit"),
    [
        (SECONDS.astype("int32"), "s"),
        (SECONDS + 0.5, "s"),
        (SECONDS * 1000 + 999, "ms"),
        (pa.array(SECONDS * 1000, pa.timestamp("ms")), "s"),
        (pa.array(SECONDS * 10**9, pa.timestamp("ns", "Asia/Tokyo")), None),
        (pa.array(SECONDS, pa.timestamp("s", "-03:30")), None),
    ],
)
def test_parts_are_those_of_pandas(column, unit):
    zone = getattr(getattr(column, "type", None), "tz", None) or "UTC"
    times = pd.Series(pd.to_datetime(SECONDS, unit="s", utc=True)).dt.tz_convert(zone).dt
    graph = ["t"] >> ops.TimeParts([*PARTS, "week"], unit=unit)
    result, schema = load({"t": column}, graph), make_loader({"t": column}, graph).output_schema
    assert result["t_week"].to_list() == times.isocalendar()["week"].tolist()
    for part in PARTS:
        theirs = {"weekday": "day_of_week", "dayofyear": "day_of_year"}.get(part, part)
        assert result[f"t_{part}"].to_list() == getattr(times, theirs).tolist()
        assert result[f"t_{part}"].values.max() <= schema[f"t_{part}"].int_domain.max


def test_lists_of_dates_and_nulls():
    days = pa.array([[0, None], [], [19_782]], pa.list_(pa.date32()))
    result = load(
        {"t": days, "x": [0.0, np.nan, 1.0]}, ["t", "x"] >> ops.TimeParts("day", unit="D")
    )
    assert with_nulls(result["t_day"]) == [[1, None], [], [29]]
    assert with_nulls(result["x_day"]) == [1, None, 2]


def test_a_saved_workflow_takes_a_datetime(tmp_path):
    dataset = Dataset({"t": pa.array([0], pa.timestamp("ms", "UTC"))})
    Workflow(["t"] >> ops.TimeParts("hour")).fit(dataset).save(tmp_path / "saved")
    request = {"t": datetime(2024, 5, 1, 9, tzinfo=timezone(timedelta(hours=2)))}
    assert Workflow.load(tmp_path / "saved").transform(request)["t_hour"].to_list() == [7]
    assert (["t"] >> ops.TimeParts("hour")).transform({"t": [request["t"]]})["t_hour"][0] == 9


def test_a_zone_can_be_chosen():
    noons = {"t": [1_704_110_400, 1_719_835_200]}  # In UTC, in January and July.
    graph = ["t"] >> ops.TimeParts("hour", unit="s", zone="Europe/Oslo")
    assert graph.transform(noons)["t_hour"].to_list() == [13, 14]
    with pytest.raises(ValueError, match="zone must be"):
        ops.TimeParts("hour", zone="Europe/Osloo")


@pytest.mark.parametrize(
    ("values", "parts", "unit", "message"),
    [
        ([1], "hour", None, "with unit="),
        ([1_700_000_000_000], "hour", "s", "outside the years"),
        (["2024-05-01"], "hour", "s", "datetime64"),
        ([1], "hours", "s", "parts must be one of"),
        ([1], "hour", "days", "unit must be one of"),
    ],
)
def test_what_is_no_time_is_refused(values, parts, unit, message):
    with pytest.raises((TypeError, ValueError), match=message):
        apply(ops.TimeParts(parts, unit=unit), values)


@pytest.mark.parametrize("batch_size", [1, 10, 40])
def test_a_time_has_the_same_parts_whatever_is_beside_it(batch_size):
    """Milliseconds since the start of a log look like recent seconds from its second week on."""
    hours = np.arange(0, 360, 9)
    data = Dataset({"t": hours * 3_600_000})
    workflow = Workflow(["t"] >> ops.TimeParts("hour", unit="ms")).fit(data)
    loader = LoaderBase(data, batch_size, transforms=workflow)
    assert [hour for batch, _ in loader for hour in batch["t_hour"].to_list()] == [*hours % 24]
    served = workflow.transform({"t": hours[-batch_size:] * 3_600_000})
    assert served["t_hour"].to_list() == [*hours[-batch_size:] % 24]
