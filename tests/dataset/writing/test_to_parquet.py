import datetime
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import ColumnSchema, Dataset, LoaderBase, Schema, Tags, Workflow
from merlin.loader.cli import main
from merlin.loader.dataset.writing import stored_rows
from tests.cli.test_convert import RICH, everything, write_arrow
from tests.dataset.reading import notes, read, write
from tests.storage.killing import check_every_kill, without_exchange

MANY = pa.concat_tables([RICH] * 20).set_column(0, "id", pa.array(range(60), pa.int16()))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


def check_same(written, source):
    assert list(written.schema) == list(source.schema)
    assert repr(read(written)) == repr(read(source))


def opened(kind, table, **options):
    if kind == "parquet":
        return Dataset(write(Path("in.parquet"), table, row_group_size=25), **options)
    if kind == "arrow":
        write_arrow("in.arrow", table)
        return Dataset("in.arrow", **options)
    return Dataset(table if kind == "table" else [table[:7], table[7:]], **options)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "table", "tables"])
@pytest.mark.parametrize(
    "choose",
    [
        lambda data: data,
        lambda data: data.head(31),
        lambda data: data.head(0),
        lambda data: data.split([0.3, 0.7], seed=1)[1].head(20),
    ],
)
def test_the_chosen_rows_keep_their_values_nulls_and_types(kind, choose, monkeypatch):
    monkeypatch.setattr(stored_rows, "_PIECE_BYTES", 2000)
    source = choose(opened(kind, MANY, filters=[("id", "not in", [0, 13, 14, 59])]))
    check_same(source.to_parquet("out"), source)
    expected = pq.read_table(write(Path("all.parquet"), MANY))
    assert pq.read_table("out").equals(expected.take(pa.array(read(source)["id"], pa.int64())))


def test_the_order_is_that_of_the_command():
    source = opened("parquet", MANY)
    assert main(["convert", "in.parquet", "command", "--shuffle", "--seed", "5"]) == 0
    ids = read(source.to_parquet("call", shuffle=True, seed=np.int64(5)))["id"]
    assert ids != sorted(ids) == list(range(60))
    assert pq.read_table("call") == pq.read_table("command")
    assert read(Dataset({"id": range(60)}).to_parquet("ids", shuffle=True, seed=5))["id"] == ids


def test_arguments_carry_over():
    columns = {"zip": [7, None], "pair": [[1, 2], [3, 4]], "label": [0, 1], "secret": [5, 6]}
    schema = Schema([ColumnSchema("pair", ["mine"], shape=(None, 2)), ColumnSchema("zip")])
    options = {"targets": "label", "dtypes": {"zip": str}, "fill_null": {"zip": "?", "secret": 1}}
    source = Dataset(columns, schema=schema, **options)
    written = pickle.loads(pickle.dumps(source.to_parquet("out")))
    check_same(written, source)
    features, labels = next(iter(LoaderBase(written, 2)))
    assert (features["zip"].values.tolist(), labels.tolist()) == (["7", "?"], [0, 1])
    expected = {"pair": columns["pair"], "zip": ["7", None], "label": [0, 1]}
    assert pq.read_table("out").to_pydict() == expected
    check_same(Dataset("out"), source)
    check_same(source.to_parquet("out.parquet"), source)
    check_same(Dataset("out.parquet"), source)


def test_a_schema_file_takes_the_other_columns_along_unless_the_user_chose():
    write(Path("in/a.parquet"), {"item": [1], "label": [0], "spare": [5]})
    Schema([ColumnSchema("item", [Tags.ITEM]), ColumnSchema("label")]).save("in")
    source = Dataset("in", dtypes={"spare": "int8"})
    check_same(source.head(1).to_parquet("all"), source)
    assert pq.read_table("all").schema.field("spare").type == pa.int8()
    source.schema = source.schema.excluding_by_name(["label"])
    source.to_parquet("edited")
    Dataset("in", columns=["item"]).to_parquet("chosen")
    assert pq.read_table("edited").column_names == pq.read_table("chosen").column_names == ["item"]


def test_filters_on_partitions_and_on_columns_that_are_not_written():
    for day in 1, 2:
        write(Path(f"in/day={day}/a.parquet"), {"id": [day, 1000, day + 2], "keep": [1, 0, 1]})
    options = {"filters": [("day", "==", 2), ("keep", "==", 1)], "dtypes": {"id": "int8"}}
    Dataset("in", columns=["day", "id"], **options).to_parquet("out")
    assert pq.read_table("out").to_pydict() == {"day": [2, 2], "id": [2, 4]}
    Dataset("in", columns=["day"], **options).to_parquet("days")
    assert pq.read_table("days").to_pydict() == {"day": [2, 2]}


def test_a_subset_of_encodings_that_arrow_cannot_filter():
    runs = pa.RunEndEncodedArray.from_arrays([2, 3], ["a", None])
    lists = pa.array([[1], None, [2, 3]], pa.list_view(pa.int8()))
    table = pa.table({"id": [0, 1, 2], "runs": runs, "lists": lists})
    Dataset(table, filters=[("id", ">", 0)]).to_parquet("out")
    assert pq.read_table("out").to_pylist() == table.to_pylist()[1:]


def test_text():
    Path("in.csv").write_text("id,genres\n1,a|b\n2,\n3,c\n")
    source = Dataset("in.csv", list_sep={"genres": "|"}, filters=[("id", "!=", 2)])
    check_same(source.to_parquet("out.parquet"), source)
    assert pq.read_table("out.parquet").to_pydict() == {"id": [1, 3], "genres": [["a", "b"], ["c"]]}


def test_arrays_of_several_axes():
    source = Dataset({"image": np.arange(24, dtype=np.float16).reshape(2, 3, 4), "on": [True] * 2})
    check_same(source.to_parquet("out.parquet"), source)
    check_same(Dataset("out.parquet"), source)


@pytest.mark.parametrize("library", ["pandas", "polars", "dask.dataframe"])
def test_frames(library):
    module = pytest.importorskip(library)
    columns = {"id": [1, 2, 3], "name": ["a", None, "c"], "price": [0.5, None, 2.0]}
    if library == "dask.dataframe":
        frame = module.from_dict(columns, npartitions=2)
    else:
        frame = module.DataFrame(columns)
    source = Dataset(frame, filters=[("id", ">", 1)])
    check_same(source.to_parquet("out"), source)
    assert pq.read_table("out").to_pydict() == {name: one[1:] for name, one in columns.items()}


def test_a_member_of_a_struct_in_one_part_and_a_column_in_another():
    source = Dataset([pa.table({"user": [{"age": 1}]}), pa.table({"user.age": [2]})])
    check_same(source.to_parquet("out"), source)
    assert pq.read_table("out").to_pydict() == {"user.age": [1, 2]}


@pytest.mark.parametrize("kind", [pa.timestamp("s", "UTC"), pa.time32("s"), pa.date64()])
def test_a_unit_that_parquet_lacks_is_kept(kind):
    source = Dataset({"at": pa.array([86_400_000 if kind == pa.date64() else 7], kind)})
    check_same(source.to_parquet("out.parquet"), source)
    check_same(Dataset("out.parquet"), source)


def test_times_in_different_units_become_the_numbers_that_a_loader_gives():
    parts = [pa.table({"at": pa.array([1], pa.timestamp(unit))}) for unit in ("ms", "us")]
    Dataset(parts, dtypes={"at": "float64"}).to_parquet("out")
    assert pq.read_table("out").to_pydict() == {"at": [1000.0, 1.0]}


@pytest.mark.parametrize(
    "derive",
    [
        lambda data: data,
        lambda data: data.sample(1, weight="weight"),
        lambda data: data.with_history("item", "user", "item", 2),
        lambda data: Workflow(["at", "item"]).transform(data),
    ],
)
@pytest.mark.parametrize("cache", [None, "memory"])
def test_int96_times_of_any_year_are_kept(derive, cache):
    times = {"at": [datetime.datetime(9999, 1, 1)], "user": [1], "item": [7]}
    write(Path("in.parquet"), times, use_deprecated_int96_timestamps=True, store_schema=False)
    data = Dataset("in.parquet", cache=cache, cache_dir="cache")
    list(LoaderBase(data, 1))
    derive(data).to_parquet("out")
    assert pq.read_table("out")["at"].to_pylist() == times["at"]


def test_a_seed_must_be_an_integer():
    with pytest.raises(TypeError, match="seed must be an integer, got None"):
        Dataset({"id": [1]}).to_parquet("out", shuffle=True, seed=None)


def test_what_arrow_could_not_read_back_is_refused(tmp_path):
    with pytest.raises(ValueError, match="fixed-size lists of column 'none'"):
        Dataset({"none": np.zeros((2, 0))}).to_parquet("out")
    assert everything(tmp_path) == {}


@pytest.mark.parametrize(
    ("path", "cause"),
    [("in", "replace the source"), ("in/day=1", "within the source"), ("in/new", "twice")],
)
def test_a_derived_data_set_spares_its_source_from_any_folder(tmp_path, monkeypatch, path, cause):
    for day in 1, 2:
        write(Path(f"in/day={day}/a.parquet"), {"id": [day]})
    source = Dataset("in", filters=[("day", "==", 2)]).head(1)
    monkeypatch.chdir("in")
    before = everything(tmp_path)
    with pytest.raises(ValueError, match=cause):
        source.to_parquet(tmp_path / path, overwrite=True)
    assert everything(tmp_path) == before


def test_an_earlier_result_is_replaced_only_on_request_and_only_by_a_whole_one(tmp_path):
    Dataset({"id": [1]}).to_parquet("out")
    before = everything(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        Dataset({"id": [2]}).to_parquet("out")
    with pytest.raises(ValueError, match="1000") as error:
        Dataset({"id": [1000]}, dtypes={"id": "int8"}).to_parquet("out", overwrite=True)
    assert "'id'" in notes(error)
    assert everything(tmp_path) == before
    assert read(Dataset({"id": [2]}).to_parquet("out", overwrite=True)) == {"id": [2]}


@pytest.mark.parametrize("name", ["README.md", "LICENSE", ".env", "_labels.csv", "state.json"])
def test_overwriting_deletes_no_file_of_the_user_that_readers_pass_over(name):
    Dataset({"id": [1]}).to_parquet("out")
    for each in name, "_SUCCESS", "._SUCCESS.crc", "_common_metadata", "_committed_12":
        Path("out", each).touch()
    with pytest.raises(FileExistsError, match=f"also holds .*{name}"):
        Dataset({"id": [2]}).to_parquet("out", overwrite=True)
    Path("out", name).unlink()
    assert read(Dataset({"id": [2]}).to_parquet("out", overwrite=True)) == {"id": [2]}


def values_in(path):
    return Dataset(path).compute()["a"].tolist()


@pytest.mark.parametrize(
    ("path", "can_exchange"), [("out", True), ("out", False), ("out.parquet", True)]
)
def test_a_kill_at_any_point_leaves_the_old_rows_or_the_new(path, can_exchange, monkeypatch):
    if not can_exchange:
        without_exchange(monkeypatch)
    saves = (partial(Dataset({"a": [n]}).to_parquet, path, overwrite=True) for n in (1, 2))
    check_every_kill(*saves, partial(values_in, path), Path())


def test_a_lost_file_is_named_and_not_passed_over(monkeypatch):
    monkeypatch.setattr("merlin.loader.sources.parquet.writer.GROUP_ROWS", 1)
    monkeypatch.setattr("merlin.loader.sources.parquet.writer.FILE_BYTES", 1)
    Dataset({"a": [1, 2, 3]}).to_parquet("days/monday")
    Path("days/monday/part-00001.parquet").unlink()
    for path in "days/monday", "days", "days/*":
        with pytest.raises(FileNotFoundError, match=r"1 of the 3 files.*part-00001.*manifest.json"):
            Dataset(path)
    Path("days/monday/.merlin/manifest.json").unlink()
    assert values_in("days") == [1, 3]
