from datetime import UTC, date, datetime, timedelta, timezone

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset
from merlin.loader.dataset.dataset import contents_of
from tests.dataset.reading import ids, write

HOURS = [datetime(2024, 3, 1, hour) for hour in (9, 10, 11)]
BERLIN = timezone(timedelta(hours=1))


def chosen(source, *condition):
    """The same, whether a filter can skip files or comes later."""
    found = ids(Dataset(source, filters=[condition]))
    assert found == ids(Dataset(source).filter([condition]))
    return found


def write_hours(folder, spelling):
    for id, hour in enumerate(HOURS, 1):
        write(folder / f"hour={hour:{spelling}}" / "a.parquet", {"id": [id]})


@pytest.mark.parametrize(
    "spelling", ["%F %T", "%F %T.000000", "%F %T.000000000", "%FT%T.%fZ", "%F %T+00", "%FT%H"]
)
def test_times_in_the_names_of_folders_are_compared_as_times(tmp_path, spelling):
    write_hours(tmp_path, spelling)
    for ten in HOURS[1], "2024-03-01T10:00:00", "2024-03-01 10:00":
        found = [chosen(tmp_path, "hour", sign, ten) for sign in ("=", "<=", ">", ">=", "!=")]
        assert found == [[2], [1, 2], [3], [2, 3], [1, 3]]
        assert chosen(tmp_path, "hour", "in", [ten, None]) == [2]
    assert len(contents_of(Dataset(tmp_path, filters=[("hour", "=", ten)])).source.files()) == 1


def test_a_folder_of_a_day_stands_for_its_midnight(tmp_path):
    for day in 1, 2, 3:
        write(tmp_path / f"day=2024-03-0{day}" / "a.parquet", {"id": [day]})
    for value in datetime(2024, 3, 2), date(2024, 3, 2), "2024-03-02", "2024-03-01T12:00":
        assert chosen(tmp_path, "day", ">=", value) == [2, 3]
    assert chosen(tmp_path, "day", ">=", "2024-03") == [1, 2, 3]
    assert ids(Dataset(tmp_path).sample({date(2024, 3, 2): 0}, by="day")) == [1, 3]


def test_zones_count_and_are_never_guessed(tmp_path):
    write_hours(tmp_path / "zoned", "%F %T+01:00")
    write_hours(tmp_path / "naive", "%F %T")
    nine = HOURS[0].replace(tzinfo=UTC)
    assert chosen(tmp_path / "zoned", "hour", "=", nine) == [2]
    for folder, value, lacks in ("zoned", HOURS[0], "without"), ("naive", nine, "with"):
        with pytest.raises(TypeError, match=f"'hour'.*not an ISO date or time {lacks} a zone"):
            Dataset(tmp_path / folder, filters=[("hour", "=", value)])


def test_a_partition_that_the_files_store_too_has_their_type(tmp_path):
    for id, hour in enumerate(HOURS, 1):
        at = pa.array([hour.replace(tzinfo=BERLIN)], pa.timestamp("us", "Europe/Berlin"))
        folder = tmp_path / f"hour={at[0].as_py().astimezone(UTC)}" / f"code={id}"
        write(folder / "a.parquet", {"id": [id], "hour": at, "code": [str(id)]})
    assert chosen(tmp_path, "hour", "=", HOURS[1]) == [2]
    assert chosen(tmp_path, "code", "<", "10") == [1]


def test_partitions_that_pyarrow_wrote_are_found_by_their_times(tmp_path):
    pq.write_to_dataset(pa.table({"id": [1, 2, 3], "hour": HOURS}), tmp_path, ["hour"])
    assert chosen(tmp_path, "hour", "<=", HOURS[1]) == [1, 2]


def test_stored_text_is_compared_with_a_date_only_if_it_is_iso(tmp_path):
    texts = ["2024-03-01T09:00", "2024-03-01 11:00", "2024-03-01 10:00", None]
    path = write(tmp_path / "a.parquet", {"id": range(4), "at": texts, "us": ["03/14/2021"] * 4})
    assert chosen(path, "at", "<", HOURS[1]) == [0]
    assert chosen(path, "at", "=", "2024-03-01T10:00") == []  # It is still text.
    with pytest.raises(TypeError, match=r"'us' holds values of type string.*'03/14/2021'"):
        Dataset(path, filters=[("us", ">", date(2020, 1, 1))])
