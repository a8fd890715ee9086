import datetime as dt
import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.sources.parquet import footers, handles
from tests.dataset.reading import ids, notes, read, write


@pytest.mark.parametrize("kept", [0, 3, 100])
def test_a_truncated_file_is_named_at_once(tmp_path, kept):
    write(tmp_path / "a.parquet", {"id": range(9)})
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"b\.parquet is not a whole Parquet file"):
        Dataset(tmp_path)


def test_a_damaged_page_names_the_file_the_group_and_the_column(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": range(9), "x": range(9)}, row_group_size=5)
    content = bytearray(path.read_bytes())
    start = pq.read_metadata(path).row_group(1).column(1).data_page_offset
    content[start : start + 16] = b"\xff" * 16
    path.write_bytes(content)
    with pytest.raises((OSError, ValueError)) as error:
        read(Dataset(path))
    assert "column 'x'" in notes(error)
    assert f"row group 1 of {path}" in notes(error)


@pytest.mark.parametrize("in_lists", [False, True])
def test_text_that_is_not_utf8_names_the_file_and_the_column(tmp_path, in_lists):
    names = pa.array([b"tea", "café".encode("latin-1")]).view(pa.string())
    names = pa.ListArray.from_arrays([0, 0, 2], names) if in_lists else names
    path = write(tmp_path / "a.parquet", {"id": range(2), "name": names})
    with pytest.raises(ValueError, match="not UTF-8") as error:
        list(LoaderBase(path, 2))
    assert "column 'name'" in notes(error)
    assert str(path) in notes(error)
    assert ids(Dataset(path, columns=["id"])) == [0, 1]


def test_rows_are_counted_by_group_not_by_the_footers_total(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": range(6)}, row_group_size=3)
    # In Thrift: the field num_rows, holding 6, and then the list of row groups.
    head, _, tail = path.read_bytes().rpartition(b"\x16\x0c\x19\x2c")
    path.write_bytes(head + b"\x16\x00\x19\x2c" + tail)
    assert pq.read_metadata(path).num_rows == 0
    assert ids(Dataset(path)) == list(range(6))


@pytest.mark.parametrize("rows", [9, 2])
def test_a_file_that_is_written_again_is_detected(tmp_path, rows):
    path = write(tmp_path / "a.parquet", {"id": range(9)})
    dataset = Dataset(path)
    read(dataset)
    copy = pickle.loads(pickle.dumps(dataset))
    os.utime(write(path, {"id": range(1, rows + 1)}), (0, 0))
    for stale in dataset, copy:
        with pytest.raises(OSError, match=r"a\.parquet has changed"):
            read(stale)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_open_files_are_bounded(tmp_path):
    count = 2 * handles.MAX_IDLE
    for number in range(count):
        write(tmp_path / f"{number}.parquet", {"id": [number]})
    gc.collect()
    before, dataset = len(os.listdir("/proc/self/fd")), Dataset(tmp_path)
    assert ids(dataset) == list(range(count))
    assert len(os.listdir("/proc/self/fd")) <= before + handles.MAX_IDLE
    del dataset
    assert len(os.listdir("/proc/self/fd")) <= before


def parsed_footers():
    gc.collect()
    return sum(type(one) is pq.FileMetaData for one in gc.get_objects())


@pytest.mark.parametrize(("protocol", "share"), [("file", 1 / 8), ("memory", 1)])
def test_parsed_footers_are_bounded(tmp_path, monkeypatch, protocol, share):
    """Small local footers are cheap to parse again, so they get less of the budget."""
    path, count = write(tmp_path / "0.parquet", {"id": [7]}), 60
    folder = f"{protocol}://{tmp_path}"
    for number in range(count):
        fsspec.filesystem(protocol).pipe(f"{folder}/{number}.parquet", path.read_bytes())
    monkeypatch.setattr(footers, "_KEPT_BYTES", 24 * pq.read_metadata(path).serialized_size)
    monkeypatch.setattr(handles, "MAX_IDLE", 0)  # An idle reader holds its file's footer.
    monkeypatch.setattr(handles.Handles, "_oldest_first", [])
    before, dataset = parsed_footers(), Dataset(folder)
    assert ids(dataset) == [7] * count
    # Beyond the budget: the latest one, and what this thread's reader holds.
    assert 24 * share <= parsed_footers() - before <= 24 * share + 4


def test_a_large_row_group_streams_in_little_memory(tmp_path):
    values = np.random.default_rng(0).random(2_000_000)
    options = {"row_group_size": len(values), "compression": None, "use_dictionary": False}
    dataset = Dataset(write(tmp_path / "a.parquet", {"x": values}, **options))
    before = pa.total_allocated_bytes()
    held = [
        pa.total_allocated_bytes()
        for _ in contents_of(dataset).reader(dataset.schema).stream(0, 50_000)
    ]
    assert len(held) == 40
    assert max(held) - before < values.nbytes / 3


def test_threads_share_one_file(tmp_path):
    dataset = Dataset(write(tmp_path / "a.parquet", {"id": range(20_000)}, row_group_size=100))
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(contents_of(dataset).reader(dataset.schema).read, range(200)))
    assert (np.concatenate([one["id"].values for one in batches]) == np.arange(20_000)).all()


def test_int96_times_are_microseconds_unless_nanoseconds_are_asked_for(tmp_path):
    times = [dt.datetime(1, 1, 1), dt.datetime(2024, 3, 1, 0, 0, 0, 7), dt.datetime(9999, 12, 31)]
    columns = {"id": range(3), "end": times, "seen": [[time] for time in times]}
    columns["fine"] = pa.array([1, 2, 3], pa.timestamp("ns"))
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    path = write(tmp_path / "a.parquet", columns, **options)
    expected, found = np.array(times, "M8[us]").view(np.int64).tolist(), read(Dataset(path))
    assert (found["end"], found["seen"]) == (expected, [[time] for time in expected])
    assert ids(Dataset(path, filters=[("end", ">", dt.datetime(2025, 1, 1))])) == [2]
    finer = {"fine": "datetime64[ns]"}
    assert read(Dataset(path, columns="fine", dtypes=finer)) == {"fine": [1, 2, 3]}
    with pytest.raises(ValueError, match=r"'end' .* outside the years 1678 to 2261"):
        read(Dataset(path, columns="end", dtypes=finer))


@pytest.mark.heavy
def test_what_duckdb_and_polars_write_is_read(tmp_path):
    duckdb, polars = pytest.importorskip("duckdb"), pytest.importorskip("polars")
    query = "SELECT i AS id, [i, 7] AS list, {'a': 'x' || i} AS s, i AS part FROM range(2) t(i)"
    duckdb.sql(f"COPY ({query}) TO '{tmp_path}/duck' (FORMAT parquet, PARTITION_BY part)")
    polars.from_arrow(duckdb.sql(query).arrow()).write_parquet(
        tmp_path / "polars", partition_by="part"
    )
    for writer in "duck", "polars":
        expected = {"id": [0, 1], "list": [[0, 7], [1, 7]], "s.a": ["x0", "x1"], "part": [0, 1]}
        assert read(Dataset(tmp_path / writer)) == expected


def test_a_group_that_ends_early_is_named(tmp_path):
    path = write(tmp_path / "a.parquet", {"text": ["a", "b", "c"]}, use_dictionary=False)
    content = bytearray(path.read_bytes())
    content[5] = 2  # The first page's type is now one that readers skip.
    path.write_bytes(content)
    with pytest.raises(OSError, match="3 rows before") as error:
        LoaderBase(path, 2)
    assert "a.parquet" in notes(error)


def test_each_file_has_its_own_range_index(tmp_path):
    pd = pytest.importorskip("pandas")
    for name, index in ("a", range(10, 15)), ("b", range(9, -1, -2)):
        frame = pd.DataFrame({"x": [2 * one for one in index]}, pd.RangeIndex(index, name="user"))
        write(tmp_path / "in" / f"{name}.parquet", frame, row_group_size=2)
    users, dataset = [10, 11, 12, 13, 14, 9, 7, 5, 3, 1], Dataset(tmp_path / "in")
    expected = {"x": [2 * one for one in users], "user": users}
    assert read(dataset, 1) == read(dataset.to_parquet(tmp_path / "out")) == expected
    assert read(Dataset(tmp_path / "in", columns="user")) == {"user": users}
    assert read(dataset.filter([("user", ">=", 7), ("user", "<", 11)]))["x"] == [20, 18, 14]
    features, _ = next(iter(LoaderBase(dataset, 10, shuffle=True)))
    assert (features["x"].values == 2 * features["user"].values).all()
    assert read(Dataset(pq.read_table(tmp_path / "in" / "b.parquet")))["user"] == users[5:]
    stale = pq.read_table(tmp_path / "in" / "a.parquet")[1:]
    assert list(read(Dataset(write(tmp_path / "stale.parquet", stale)))) == ["x"]


@pytest.mark.parametrize("as_column", [True, None])
def test_a_named_pandas_index_is_a_column(as_column, tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"x": [7, 8]}, pd.RangeIndex(1, 3, name="user"))
    frame.to_parquet(tmp_path / "a.parquet", index=as_column)
    assert read(Dataset(tmp_path / "a.parquet")) == {"x": [7, 8], "user": [1, 2]}
