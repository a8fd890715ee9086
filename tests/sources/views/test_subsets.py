import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from merlin.loader import Dataset
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.sources.parquet.source import ParquetSource
from tests.dataset.reading import ids, read, write


def grouped(sizes):
    rows = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return Dataset([{"id": part} for part in rows])


layouts = st.lists(st.integers(0, 20), min_size=1, max_size=6)


@given(layouts, st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any), st.integers(0, 9))
def test_a_split_has_every_row_once_in_parts_of_exact_size(sizes, weights, seed):
    fractions = [weight / sum(weights) for weight in weights]
    parts = list(map(ids, grouped(sizes).split(fractions, seed)))
    assert sorted(row for part in parts for row in part) == list(range(sum(sizes)))
    for part, fraction in zip(parts, fractions, strict=True):
        assert abs(len(part) - fraction * sum(sizes)) <= 1
        assert part == sorted(part)


def test_a_split_is_the_same_in_every_release():
    assert ids(grouped([7, 1, 12]).split([0.75, 0.25], seed=3)[1]) == [2, 7, 9, 11, 15]


def test_a_split_depends_on_the_seed_even_when_groups_are_single_rows():
    dataset = grouped([1] * 30)
    assert len({tuple(ids(dataset.split([0.8, 0.2], seed)[1])) for seed in range(4)}) == 4


@pytest.mark.parametrize("fractions", [[0.5, 0.2], [1.5, -0.5], [], 0.8, [np.nan]])
def test_fractions_must_add_up_to_one(fractions):
    with pytest.raises(ValueError, match="add up to 1"):
        grouped([3]).split(fractions)


@given(layouts, st.integers(0, 70))
def test_head_is_the_first_rows(sizes, n):
    assert ids(grouped(sizes).head(n)) == list(range(sum(sizes)))[:n]


def test_subsets_compose(tmp_path):
    path = write(
        tmp_path / "a.parquet", {"id": range(100), "x": np.arange(100) % 2}, row_group_size=30
    )
    first, second = Dataset(path, columns="id", filters=[("x", "=", 1)]).head(40).split([0.5, 0.5])
    assert sorted(ids(first) + ids(second)) == list(range(1, 80, 2))
    assert ids(first.head(11)) == ids(first)[:11]


def test_repartition_changes_no_rows():
    dataset = grouped([3, 4])
    assert (dataset.npartitions, dataset.repartition(5).npartitions) == (2, 5)
    assert ids(dataset.repartition(npartitions=1)) == list(range(7))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    columns = {
        "id": range(12),
        "i": [0, 0, 0, 0, None, 0, 1, 2, 3, None, None, None],
        "f": [0, np.nan, 0, 1, 1, 1, None, 2, 3, np.nan, np.nan, np.nan],
        "s": ["0", "0", "0", "1", "3", None, "2", "2", None, "1", "2", "3"],
    }
    return write(tmp_path_factory.mktemp("filters") / "a.parquet", columns, row_group_size=3)


def conditions(name, kind):
    value = st.integers(1, 4).map(kind) | st.just(kind(0))
    single = st.tuples(st.just(name), st.sampled_from(["=", "!=", "<", "<=", ">", ">="]), value)
    several = st.lists(value, min_size=1, max_size=3)
    return single | st.tuples(st.just(name), st.sampled_from(["in", "not in"]), several)


condition = conditions("i", int) | conditions("f", float) | conditions("s", str)


@given(st.lists(st.lists(condition, min_size=1, max_size=2), min_size=1, max_size=2))
def test_filters_keep_the_rows_that_pyarrow_keeps(mixed, filters):
    expected = pq.read_table(mixed).filter(pq.filters_to_expression(filters))["id"].to_pylist()
    assert ids(Dataset(mixed, columns="id", filters=filters)) == expected


TIMES = [dt.datetime(2024, 1, day) for day in (1, 2, 3)]


@pytest.mark.parametrize(
    ("values", "condition", "expected"),
    [
        ([1, None, 3], ("is", None), [1]),
        ([1, None, 3], ("is not", None), [0, 2]),
        ([1, None, 3], ("in", {None, 3}), [1, 2]),
        ([1, 2, 3], ("in", []), []),
        ([1, 2, 3], ("in", np.array([1.5, 2])), [1]),
        ([1, 2, 2**60 + 1], (">", 1.5), [1, 2]),
        (pa.array([1, 2**64 - 1, 2], pa.uint64()), (">", 2**63), [1]),
        (pa.array([1, 2, None], pa.uint8()), (">", -5), [0, 1]),
        (pa.array([0.1, 0.2, 0.3], pa.float32()), ("=", 0.1), [0]),
        ([True, True, False], ("=", False), [2]),
        ([Decimal("0.1"), Decimal("0.2"), None], (">", Decimal("0.1")), [1]),
        (pa.array(["b", "a", "c"]).dictionary_encode(), (">=", "b"), [0, 2]),
        (TIMES, (">=", TIMES[1]), [1, 2]),
        (TIMES, ("<", "2024-01-02"), [0]),
        (TIMES, ("in", [dt.date(2024, 1, 3)]), [2]),
        (pa.array(TIMES, pa.timestamp("ns", "UTC")), (">", np.datetime64("2024-01-02T00:00")), [2]),
        ([time.date() for time in TIMES], ("!=", "2024-01-02"), [0, 2]),
    ],
)
def test_filters_take_values_as_people_write_them(tmp_path, values, condition, expected):
    path = write(tmp_path / "a.parquet", {"id": range(3), "x": values}, row_group_size=2)
    assert ids(Dataset(path, columns="id", filters=[("x", *condition)])) == expected


@pytest.mark.parametrize("filters", [None, [("id", "not in", [3, 4, 21]), ("day", "!=", 1)]])
def test_a_group_resolves_to_the_stored_rows_that_it_reads(tmp_path, filters):
    for day in range(3):
        rows = {"id": range(10 * day, 10 * day + 10)}
        write(tmp_path / f"day={day}" / "a.parquet", rows, row_group_size=6)
    whole = Dataset(tmp_path, filters=filters)
    most = whole.split([0.8, 0.2], seed=1)[0]
    for dataset in whole, most, most.split([0.5, 0.5])[1], most.head(7):
        source, found = contents_of(dataset).source, {"id": [], "day": []}
        for group in range(len(source.group_rows)):
            leaf, number, rows, constants, _ = source.resolve(group)
            assert leaf in source.files()
            stored = pq.ParquetFile(leaf.file.path).read_row_group(number)["id"].to_numpy()
            kept = stored if rows is None else stored[rows]
            found["id"] += kept.tolist()
            found["day"] += [constants["day"].as_py()] * len(kept)
        assert found["id"]
        assert found == read(dataset)


def test_filters_read_only_the_groups_that_statistics_leave_in_doubt(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", {"id": range(100)}, row_group_size=10)
    touched, stream = [], ParquetSource.stream
    monkeypatch.setattr(
        ParquetSource, "stream", lambda *args: touched.append(args[1]) or stream(*args)
    )
    dataset = Dataset(path, filters=[("id", ">=", 75)])
    assert (dataset.num_rows, dataset.npartitions, touched) == (25, 3, [7])


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ("id > 1", "list of .column, operator, value."),
        ([("id", "~", 1)], "operator is one of"),
        ([("idd", "=", 1)], "Did you mean 'id'"),
        ([("id", "=", "1")], "compares values of type int64 with '1'"),
        ([("id", "in", ["1"])], "compares values of type int64"),
        ([("id", "in", 1)], "a list of values"),
        ([("id", "=", None)], "'is', None"),
        ([("list", "=", 1)], "holds lists"),
    ],
)
def test_a_bad_filter_is_explained(filters, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(Dataset({"id": [1], "list": [[1]]}, filters=filters))


@pytest.mark.parametrize(
    ("kind", "finer"),
    [(pa.date32(), dt.timedelta(hours=12)), (pa.timestamp("ms"), dt.timedelta(microseconds=5))],
)
def test_a_time_finer_than_its_column_is_in_no_row(tmp_path, kind, finer):
    days = [dt.datetime(2024, 1, day) for day in (1, 2, 3)]
    table = pa.table({"id": range(3), "day": pa.array(days).cast(kind)})
    for source in (table, write(tmp_path / "a.parquet", table)):
        members = [days[0], days[1] + finer]
        assert ids(Dataset(source, filters=[("day", "in", members)])) == [0]
        assert ids(Dataset(source, filters=[("day", "not in", members)])) == [1, 2]
