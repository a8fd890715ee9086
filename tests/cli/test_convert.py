import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import ColumnSchema, Dataset, Schema, Tags
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.dataset.writing import shuffle
from merlin.loader.sources.parquet import writer
from tests.dataset.reading import read, write

EVENT = pa.struct({"at": pa.timestamp("us", "UTC"), "price": pa.decimal128(30, 4)})
RICH = pa.table(
    {
        "id": pa.array([0, 1, 2], pa.int16()),
        "big": pa.array([2**64 - 1, None, 3], pa.uint64()),
        "text": ["né", None, ""],
        "when": pa.array([1, None, 2**62], pa.timestamp("ns", "UTC")),
        "day": [datetime.date(1, 1, 1), None, datetime.date(2024, 2, 29)],
        "price": pa.array([Decimal("12345678901234567890.1234"), None, 0], pa.decimal128(30, 4)),
        "items": [[1, None], None, []],
        "vector": pa.array([[1, 2], [3, None], [5, 6]], pa.list_(pa.float32(), 2)),
        "user": [{"age": 3, "tags": ["a"]}, None, {"age": None, "tags": None}],
        "events": pa.array([[{"at": 5, "price": 1}, None], None, []], pa.list_(EVENT)),
        "counts": pa.array([[("a", 1), ("b", None)], None, []], pa.map_(pa.string(), pa.int8())),
        "nothing": pa.nulls(3),
    }
)


def write_arrow(path, table):
    with pa.ipc.new_file(path, table.schema) as file:
        file.write_table(table)


def everything(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("source", ["in.parquet", "in.arrow"])
@pytest.mark.parametrize("flags", [[], ["--shuffle"]])
def test_values_nulls_and_types_are_kept(run, monkeypatch, source, flags):
    monkeypatch.setattr(shuffle, "MEMORY_BYTES", 1)
    pq.write_table(RICH, "in.parquet", row_group_size=2)
    write_arrow("in.arrow", pa.Table.from_batches(RICH.to_batches(2)))
    result = run("convert", source, "out", *flags)
    assert result.out.startswith("Wrote 3 rows (1 file, 1 row group, ")
    assert result.err == ""
    assert pq.read_table("out").sort_by("id").equals(pq.read_table("in.parquet"))


@pytest.mark.skipif(pa.cpp_version_info.major < 18, reason="it cannot cast string views")
def test_encodings_that_parquet_lacks_become_values(run):
    views = pa.array(["a", None, "a long text that is not inlined"], pa.string_view())
    table = pa.table(
        {
            "id": [0, 1, 2],
            "view": views,
            "category": pa.DictionaryArray.from_arrays([2, None, 0], views),
            "runs": pa.RunEndEncodedArray.from_arrays([2, 3], [7, None]),
            "lists": pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())),
            "inner": pa.StructArray.from_arrays(
                [views], ["text"], mask=pa.array([True, False, False])
            ),
        }
    )
    write_arrow("in.arrow", table)
    run("convert", "in.arrow", "out", "--shuffle")
    assert pq.read_table("out").sort_by("id").to_pydict() == table.to_pydict()


def test_a_unit_that_parquet_lacks_is_kept(run):
    table = pa.table({"at": pa.array([1], pa.timestamp("s"))})
    write_arrow("in.arrow", table)
    run("convert", "in.arrow", "out")
    assert Dataset("out").schema == Dataset("in.arrow").schema
    assert pq.read_table("out").to_pydict() == table.to_pydict()


def test_int96_times_of_any_year_are_kept(run):
    times = {"at": [datetime.datetime(9999, 1, 1)]}
    write(Path("in.parquet"), times, use_deprecated_int96_timestamps=True, store_schema=False)
    run("convert", "in.parquet", "out")
    assert pq.read_table("out").to_pydict() == times


def test_files_that_differ_are_widened_and_partitions_become_columns(run):
    def user(kind):
        return pa.array(
            [{"age": 1, "name": "a"}, None], pa.struct({"age": kind, "name": pa.string()})
        )

    def counts(kind):
        return pa.array([None, [("k", 2)]], pa.map_(pa.string(), kind))

    first = {"x": pa.array([1, 2], pa.int32()), "user": user(pa.int8()), "items": [None, None]}
    second = {"items": [[1], None], "user": user(pa.int64()), "x": [2**40, None]}
    write(Path("in/day=1/a.parquet"), first | {"counts": counts(pa.int8())})
    write(Path("in/day=2/a.parquet"), second | {"counts": counts(pa.int32())})
    run("convert", "in", "out")
    assert pq.read_table("out").to_pydict() == {
        "x": [1, 2, 2**40, None],
        "user": [{"age": 1, "name": "a"}, None] * 2,
        "items": [None, None, [1], None],
        "counts": [None, [("k", 2)]] * 2,
        "day": [1, 1, 2, 2],
    }
    assert Dataset("out").schema == Dataset("in").schema
    run("convert", "in", "days", "--columns", "day")
    assert pq.read_table("days").to_pydict() == {"day": [1, 1, 2, 2]}


def test_columns_and_dtypes_reach_into_structs(run):
    pq.write_table(RICH, "in.parquet")
    run("convert", "in.parquet", "out", "--columns", "user.age,id", "--dtypes", "user.age=int8")
    table = pq.read_table("out")
    assert table.schema == pa.schema({"user": pa.struct({"age": pa.int8()}), "id": pa.int16()})
    assert table["user"].to_pylist() == [{"age": 3}, None, {"age": None}]
    error = run("convert", "in.parquet", "other", "--dtypes", "big=int8", status=1).err
    assert all(word in error for word in (str(2**64 - 1), "'big'", "in.parquet"))


def test_the_schema_goes_along_with_the_columns_that_it_omits(run):
    write(Path("in/a.parquet"), {"item": [1, 2], "label": [0, 1], "spare": [5, 6]})
    item = ColumnSchema("item", [Tags.ITEM, "mine"], {"domain": {"min": 0, "max": 9}})
    Schema([item, ColumnSchema("label", [Tags.TARGET])]).save("in")
    run("convert", "in", "out")
    assert Dataset("out").schema == Dataset("in").schema
    assert Dataset("out").schema["item"].tags == item.tags
    assert pq.read_table("out").column_names == ["item", "label", "spare"]
    run("convert", "in", "one.parquet")
    assert Dataset("one.parquet").schema == Dataset("in").schema


def test_text_leaves_nothing_but_the_result(run, tmp_path):
    Path("in.csv").write_text("id,day,name\n1,2024-01-31,Zoë\n,,李\n", "utf-8")
    run("convert", "in.csv", "out.parquet")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.parquet"]
    expected = {"id": [1, None], "day": [datetime.date(2024, 1, 31), None], "name": ["Zoë", "李"]}
    assert pq.read_table("out.parquet").to_pydict() == expected


@pytest.mark.parametrize("flags", [[], ["--shuffle"]])
def test_no_rows_keep_their_columns(run, flags):
    pq.write_table(RICH[:0], "in.parquet")
    run("convert", "in.parquet", "out", *flags)
    assert pq.read_table("out").equals(pq.read_table("in.parquet"))


def test_groups_and_files_are_cut_by_rows_and_by_bytes(run, monkeypatch):
    monkeypatch.setattr(writer, "GROUP_ROWS", 100)
    monkeypatch.setattr(writer, "GROUP_BYTES", 10_000)
    monkeypatch.setattr(writer, "FILE_BYTES", 1000)
    columns = {"id": list(range(1234)), "wide": ["x" * 996] * 1234}
    write(Path("in.parquet"), columns, row_group_size=77)
    run("convert", "in.parquet", "narrow", "--columns", "id")
    assert contents_of(Dataset("narrow")).source.group_rows == [100] * 12 + [34]
    assert len(list(Path("narrow").glob("*.parquet"))) > 2
    run("convert", "in.parquet", "wide")
    assert max(contents_of(Dataset("wide")).source.group_rows) == 9
    assert read(Dataset("wide"), 100) == columns


def test_an_existing_destination_is_replaced_only_on_request(run, tmp_path):
    write(Path("in.parquet"), {"id": [1]})
    write(Path("out/old.parquet"), {"id": [2]})
    before = everything(tmp_path)
    assert "--overwrite" in run("convert", "in.parquet", "out", status=1).err
    assert everything(tmp_path) == before
    run("convert", "in.parquet", "out", "--overwrite")
    assert pq.read_table("out").to_pydict() == {"id": [1]}
    Path("empty").mkdir()
    run("convert", "in.parquet", "empty")


@pytest.mark.parametrize(
    ("source", "destination", "cause"),
    [
        ("data/in", "data/in", "would replace the source"),
        ("data/in", "data", "would replace the source"),
        ("data/in", "link", "would replace the source"),
        ("links", "data/in", "would replace the source"),
        ("data/*/a.parquet", "data/in", "would replace the source"),
        ("data/in/a.parquet", "data/in/a.parquet", "would replace the source"),
        ("data/in", "data/in/new", "every row twice"),
        ("data/*", "data/new", "every row twice"),
        ("data/in", "work", "also holds"),
        ("data/in", "work/notes.py", "neither a folder nor"),
        ("data/in", "memory://out", "local path"),
    ],
)
def test_overwrite_spares_the_source_and_other_files(run, tmp_path, source, destination, cause):
    write(Path("data/in/a.parquet"), {"id": [1]})
    Path("link").symlink_to("data/in")
    for folder in "work", "links":
        Path(folder).mkdir()
    Path("work/notes.py").write_text("# mine")
    Path("links/a.parquet").symlink_to("../data/in/a.parquet")
    before = everything(tmp_path)
    assert cause in run("convert", source, destination, "--overwrite", status=1).err
    assert everything(tmp_path) == before


def test_a_failure_midway_changes_nothing(run, tmp_path):
    ids = np.arange(3000)
    path = write(Path("in.parquet"), {"id": ids}, row_group_size=1000, write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(2).column(0).data_page_offset + 100] ^= 0xFF
    path.write_bytes(content)
    write(Path("out/old.parquet"), {"id": [2]})
    before = everything(tmp_path)
    assert "row group 2" in run("convert", "in.parquet", "out", "--overwrite", status=1).err
    assert everything(tmp_path) == before


def test_pandas_gets_its_types_back_and_no_false_index(run):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"x": pd.array([2**60 + 1, None], "Int64")})
    frame.set_axis(pd.RangeIndex(1, 3, name="user")).to_parquet("in.parquet")
    run("convert", "in.parquet", "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), frame.assign(user=[1, 2]))
