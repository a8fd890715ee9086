import datetime
import pickle
import shutil
import sys
from decimal import Decimal

import fsspec
import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase, Workflow, ops
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.sources.parquet.source import ParquetSource
from tests.dataset.reading import ids, read, write
from tests.lakehouse import tables
from tests.lakehouse.tables import add_file, by_id, delta_rows, live_adds, set_vector

deltalake = pytest.importorskip("deltalake")
COUNTRIES = ["NZ", "São Tomé/%20", None]
WITH_VECTORS = {"delta.enableDeletionVectors": "true"}


def append(path, start, stop, **options):
    numbers = range(start, stop)
    table = pa.table({"id": numbers, "country": [COUNTRIES[n % 3] for n in numbers]})
    deltalake.write_deltalake(path, table, mode="append", partition_by="country", **options)


def rows(columns):
    return sorted(zip(*(columns[name] for name in sorted(columns)), strict=True), key=repr)


def create(path, schema, **options):
    deltalake.DeltaTable.create(path, pa.schema(schema), **options)
    return path


def epoch(dataset, **options):
    return [id for batch, _ in LoaderBase(dataset, 4, **options) for id in batch["id"].to_list()]


@pytest.fixture
def path(tmp_path):
    append(tmp_path / "a table", 0, 30)
    append(tmp_path / "a table", 30, 40)
    return tmp_path / "a table"


def test_each_version_has_the_rows_that_deltalake_reads(path):
    deltalake.DeltaTable(path).delete("id % 4 = 0")
    deltalake.DeltaTable(path).update({"id": "id + 100"}, predicate="id < 10")
    deltalake.DeltaTable(path).optimize.compact()
    for version in range(5):
        table = deltalake.DeltaTable(path, version)
        expected = rows(table.to_pyarrow_table(engine="datafusion").to_pydict())
        for dataset in Dataset(path, version=version), Dataset(table):
            assert dataset.version == version
            assert rows(read(pickle.loads(pickle.dumps(dataset)))) == expected
    assert (Dataset(path).version, Dataset(path).num_rows) == (4, 30)
    assert Dataset(path, "parquet").num_rows == Dataset([path]).num_rows == 30


def test_a_job_outlives_a_compaction_and_resumes_on_its_version(path):
    dataset = Dataset(path, columns="id")
    whole = [batch["id"].to_list() for batch, _ in LoaderBase(dataset, 8, shuffle=True)]
    loader = LoaderBase(dataset, 8, shuffle=True)
    next(loader)
    state = loader.state_dict()
    deltalake.DeltaTable(path).delete("id < 20")
    deltalake.DeltaTable(path).optimize.compact()
    assert [next(loader)[0]["id"].to_list() for _ in whole[1:]] == whole[1:]
    resumed = LoaderBase(Dataset(path, columns="id", version=dataset.version), 8, shuffle=True)
    resumed.load_state_dict(state)
    assert [batch["id"].to_list() for batch, _ in resumed] == whole[1:]


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["12", "34"]),
        pa.array(["true", "False"]),
        pa.array(["café", "a%20b"]),
        pa.array([1, None], pa.int16()),
        pa.array([1.0, 2.0]),
        pa.array([Decimal("1.10"), Decimal("2.25")]),
        pa.array([datetime.date(2024, 3, day) for day in (1, 2)]),
        pa.array([datetime.datetime(2024, 3, 1, hour) for hour in (9, 10)]),
        pa.array([0, 1_500_000], pa.timestamp("us", "UTC")),
    ],
    ids=lambda values: f"{values.type}",
)
def test_a_partition_column_is_what_it_would_be_in_the_files(tmp_path, values):
    table = pa.table({"id": [1, 2], "key": values})
    deltalake.write_deltalake(tmp_path / "parts", table, partition_by="key")
    deltalake.write_deltalake(tmp_path / "whole", table)
    parts, whole = Dataset(tmp_path / "parts"), Dataset(tmp_path / "whole")
    assert parts.schema == whole.schema
    assert rows(read(parts)) == rows(read(whole))
    assert by_id(parts) == table.to_pylist()
    first = values[0].as_py()
    for filters in [("key", "=", first)], [("key", "in", [first])]:
        chosen = Dataset(tmp_path / "parts", filters=filters)
        assert (ids(chosen), len(contents_of(chosen).source.files())) == ([1], 1)


def test_partition_values_come_from_the_log_alone(tmp_path):
    path = create(
        tmp_path / "t",
        {"id": pa.int64(), "k": pa.string(), "n": pa.int64()},
        partition_by=["k", "n"],
    )
    add_file(path, "k=old/n=7/a.parquet", {"id": [1]}, {"k": "new", "n": "1"})
    add_file(path, "k=caf%25C3%25A9/a.parquet", {"id": [2]}, {"k": "café", "n": ""})
    add_file(path, "b.parquet", {"id": [3], "k": ["stored"]}, {"k": "logged", "n": None})
    cloned = write(tmp_path / "k=prod" / "c.parquet", {"id": [4]})
    add = {"path": cloned.as_uri(), "partitionValues": {"k": "web", "n": "4"}, "dataChange": True}
    tables.commit(path, {"add": add | {"size": cloned.stat().st_size, "modificationTime": 0}})
    expected = [(1, "new", 1), (2, "café", None), (3, "logged", None), (4, "web", 4)]
    assert rows(read(Dataset(path))) == expected
    assert ids(Dataset(path, filters=[("k", "in", ["old", "stored", "web"])])) == [4]
    assert read(Dataset(path, columns="n", dtypes={"n": "str"}, filters=[("n", "=", "4")])) == {
        "n": ["4"]
    }


def test_a_time_partition_is_compared_as_a_time_however_it_is_written(tmp_path):
    create(tmp_path, {"id": pa.int64(), "at": pa.timestamp("us", "UTC")}, partition_by="at")
    for id, text in enumerate(
        ["01 09:00:00", "01 10:00:00", "01 10:00:00.000000", "01T10:00:00.000000Z", "01 11:00:00"]
    ):
        add_file(tmp_path, f"{id}.parquet", {"id": [id]}, {"at": f"2024-03-{text}"})
    ten = datetime.datetime(2024, 3, 1, 10)
    for value in ten, ten.isoformat(), "2024-03-01T11:00:00+01:00":
        found = [ids(Dataset(tmp_path, filters=[("at", one, value)])) for one in ("=", "<=", ">")]
        assert found == [[1, 2, 3], [0, 1, 2, 3], [4]]


def test_times_are_microseconds_however_files_store_them(tmp_path):
    kind, day = pa.timestamp("us", "UTC"), 1709251200
    create(tmp_path, {"id": pa.int64(), "at": kind, "seen": pa.list_(pa.struct({"at": kind}))})
    for id, (unit, is_int96) in enumerate([("ns", True), ("ms", False), ("us", False)]):
        at = pa.array([day], pa.timestamp("s")).cast(pa.timestamp(unit))
        seen = pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays([at], ["at"]))
        options = {"use_deprecated_int96_timestamps": is_int96, "store_schema": False}
        add_file(tmp_path, f"{id}.parquet", {"id": [id], "at": at, "seen": seen}, **options)
        found = read(Dataset(tmp_path, filters=[("at", "=", "2024-03-01")]))
        assert found["at"] == [day * 10**6] * (id + 1)
        assert found["seen.at"] == [[day * 10**6]] * (id + 1)


def test_widened_columns_have_their_new_types_before_any_file_does(tmp_path):
    old = {"id": pa.array([1, 2], pa.int32()), "day": pa.array([1, 2], pa.date32())}
    old |= {
        "price": pa.array([3, 4], pa.int32()),
        "items": pa.array([[5], []], pa.list_(pa.int8())),
    }
    deltalake.write_deltalake(tmp_path, pa.table(old))

    def widen(fields):
        fields[0]["type"], fields[1]["type"] = "long", "timestamp_ntz"
        fields[2]["type"], fields[3]["type"]["elementType"] = "decimal(12,2)", "integer"

    tables.change_schema(tmp_path, widen, ["typeWidening", "timestampNtz"])
    dataset = Dataset(tmp_path, filters=[("id", "<", 2**40), ("day", ">", "1970-01-02 12:00")])
    assert [column.dtype for column in dataset.schema] == ["int64", "int64", "float64", "int32"]
    assert read(dataset) == {"id": [2], "day": [2 * 86_400 * 10**6], "price": [4.0], "items": [[]]}


def test_a_member_added_later_is_null_in_each_older_struct(tmp_path):
    pairs = pa.map_(pa.string(), pa.struct({"a": pa.int64()}))
    old = {"id": [1, 2], "ev": [[{"item": 7}, {"item": 8}], None], "u": [{"a": 1}, None]}
    old["m"] = pa.array([[("x", {"a": 1})], []], pairs)
    new = {"id": [3], "ev": [[{"item": 9, "dwell": 1.5}]], "u": [{"a": 2, "b": 3}], "w": [{"c": 4}]}
    pairs = pa.map_(pa.string(), pa.struct({"a": pa.int64(), "b": pa.int64()}))
    new["m"] = pa.array([[("y", {"a": 2, "b": 3})]], pairs)
    for columns in old, new:
        deltalake.write_deltalake(
            tmp_path / "t", pa.table(columns), mode="append", schema_mode="merge"
        )
    expected = {"ev.dwell": [[None, None], [], [1.5]], "m.value.b": [[None], [], [3]]}
    for name, values in (expected | {"u.b": [None, None, 3], "w.c": [None, None, 4]}).items():
        dataset = Dataset(tmp_path / "t", columns=name)
        assert sorted(read(dataset)[name], key=repr) == sorted(values, key=repr)
    copy = Dataset(tmp_path / "t").to_parquet(tmp_path / "copy")
    first, second, third = by_id(copy)
    assert first["ev"] == [{"item": 7, "dwell": None}, {"item": 8, "dwell": None}]
    assert (first["u"], first["m"]) == ({"a": 1, "b": None}, [("x", {"a": 1, "b": None})])
    assert second == {"id": 2, "ev": None, "u": None, "m": [], "w": None}
    assert third == pa.table(new).to_pylist()[0]
    assert len(Dataset(tmp_path / "t").compute()) == 3


def test_a_column_added_later_is_null_in_older_files(path, tmp_path):
    newer = pa.table({"id": [40], "country": ["NZ"], "tags": [[7]], "price": [0.5]})
    deltalake.write_deltalake(path, newer, mode="append", schema_mode="merge")
    for dataset in Dataset(path), Dataset(path).to_parquet(tmp_path / "copy"):
        found = read(dataset)
        by_id = dict(zip(found["id"], zip(found["tags"], found["price"], strict=True), strict=True))
        assert by_id == dict.fromkeys(range(40), ([], None)) | {40: ([7], 0.5)}


def test_a_remote_table_is_read_from_its_checkpoints(path, tmp_path):
    for start in range(40, 44):
        append(path, start, start + 1)
        deltalake.DeltaTable(path).create_checkpoint()
    deltalake.DeltaTable(path).delete("id < 10")
    for file in filter(lambda one: one.is_file(), path.rglob("*")):
        fsspec.filesystem("memory").pipe_file(str(file), file.read_bytes())
    for version in None, 0, 3, 5:
        remote = Dataset(f"memory://{path}", version=version)
        assert read(remote) == read(Dataset(path, version=version))


def test_an_emptied_table_has_its_columns(path):
    deltalake.DeltaTable(path).delete()
    assert read(Dataset(path)) == {"id": [], "country": []}


@pytest.fixture
def thinned(tmp_path):
    """A table of the ids below 40 with a vector of each kind, and the ids that are left."""
    pytest.importorskip("pyroaring")
    path = tmp_path / "a table"
    create(path, {"id": pa.int64(), "items": pa.list_(pa.int64())}, configuration=WITH_VECTORS)
    for first in range(0, 40, 10):
        numbers = range(first, first + 10)
        columns = {"id": numbers, "items": [[id] * (id % 3) for id in numbers]}
        add_file(path, f"{first}.parquet", columns, row_group_size=4)
    deleted = {"0": ("u", [0, 4, 5, 6, 7]), "10": ("i", [9]), "20": ("p", range(10))}
    for add in live_adds(path):
        if name := deleted.get(add["path"].removesuffix(".parquet")):
            set_vector(path, add, name[1], name[0])
    return path, [1, 2, 3, 8, 9, *range(10, 19), *range(30, 40)]


def test_rows_in_deletion_vectors_are_gone_from_everything(thinned, tmp_path):
    path, left = thinned
    dataset = pickle.loads(pickle.dumps(Dataset(path)))
    assert by_id(dataset) == by_id(delta_rows(path))
    assert dataset.num_rows == len(left)
    assert read(dataset) == {"id": left, "items": [[id] * (id % 3) for id in left]}
    assert ids(Dataset(path, filters=[("id", "<", 25)])) == left[:14]
    assert sorted(id for part in dataset.split([0.5, 0.5]) for id in ids(part)) == left
    assert ids(dataset.to_parquet(tmp_path / "copy")) == left
    ranks = [epoch(dataset, shuffle=True, global_size=2, global_rank=rank) for rank in (0, 1)]
    assert sorted(ranks[0] + ranks[1]) == left


def test_a_state_resumes_only_with_the_same_rows_deleted(thinned):
    path, _ = thinned
    whole, loader = epoch(Dataset(path), shuffle=True), LoaderBase(Dataset(path), 4, shuffle=True)
    next(loader)
    resumed = LoaderBase(Dataset(path), 4, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert [id for batch, _ in resumed for id in batch["id"].to_list()] == whole[4:]
    set_vector(path, next(one for one in live_adds(path) if one["path"] == "10.parquet"), [8])
    with pytest.raises(ValueError, match="other data"):
        LoaderBase(Dataset(path), 4, shuffle=True).load_state_dict(loader.state_dict())


def test_a_remote_table_has_its_vectors_beside_its_data(thinned):
    path, left = thinned
    for file in filter(lambda one: one.is_file(), path.rglob("*")):
        fsspec.filesystem("memory").pipe_file(str(file), file.read_bytes())
    assert ids(Dataset(f"memory://{path}")) == left


def test_a_damaged_or_missing_vector_is_an_error(thinned):
    path, _ = thinned
    for file in path.rglob("*.bin"):
        file.write_bytes(file.read_bytes()[:-6] + b"damage")
    with pytest.raises(ValueError, match=r"deletion vector of .*a table.* damaged"):
        Dataset(path)
    shutil.rmtree(path / "ab")
    with pytest.raises(FileNotFoundError, match=r"deletion_vector_.*vacuumed"):
        Dataset(path)


def test_a_vector_that_databricks_wrote_is_applied(shared_data):
    dataset = Dataset(shared_data / "lakehouse" / "table-with-dv-small")
    assert read(dataset) == {"value": list(range(1, 9))}


def swap_names(fields):
    fields[1]["name"], fields[2]["name"] = fields[2]["name"], fields[1]["name"]


@pytest.mark.parametrize("mode", ["name", "id"])
def test_mapped_columns_follow_their_renames(tmp_path, mode):
    columns = {"id": [1, 2], "a b": [10, 20], "c": [30, 40], "ev": [[{"x": 5, "y": 6}], []]}
    mapping = {"delta.columnMapping.mode": mode}
    table = pa.table(columns | {"day of week": ["1", "2"]})
    deltalake.write_deltalake(tmp_path, table, partition_by="day of week", configuration=mapping)
    assert by_id(Dataset(tmp_path)) == table.to_pylist()

    def rename(fields):
        swap_names(fields)
        fields[3]["type"]["elementType"]["fields"][0]["name"], fields[4]["name"] = "z", "day"

    tables.change_schema(tmp_path, rename)
    found = read(Dataset(tmp_path, filters=[("c", "<", 15), ("day", "=", "1")]))
    assert found == {"id": [1], "c": [10], "a b": [30], "ev.z": [[5]], "ev.y": [[6]], "day": ["1"]}


def test_renamed_columns_and_deleted_rows_are_left_to_the_page_decoder(tmp_path, monkeypatch):
    pytest.importorskip("pyroaring")
    table = pa.table({"id": [1, 2, 3], "a": [4, 5, 6], "b": [7, 8, 9], "day": [1, 1, 1]})
    options = WITH_VECTORS | {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake(tmp_path, table, partition_by="day", configuration=options)
    tables.change_schema(tmp_path, swap_names)
    set_vector(tmp_path, live_adds(tmp_path)[0], [1])
    monkeypatch.delattr(ParquetSource, "read_stored")
    monkeypatch.delattr(ParquetSource, "stream_stored")
    [(batch, _)] = LoaderBase(Dataset(tmp_path), 4)
    found = {name: column.to_list() for name, column in batch.items()}
    assert found == {"id": [1, 3], "b": [4, 6], "a": [7, 9], "day": [1, 1]}


@pytest.mark.parametrize("mmap", [False, True])
def test_an_embedding_table_is_made_of_the_live_rows(tmp_path, mmap):
    pytest.importorskip("pyroaring")
    path = tmp_path / "vectors"
    for mode, value in ("error", 1.0), ("overwrite", 2.0):
        rows = pa.table({"id": [7, 8], "vector": [[value], [value + 1]]})
        deltalake.write_deltalake(path, rows, mode=mode, configuration=WITH_VECTORS)

    def served():
        options = {"lookup_key": "id", "mmap": mmap, "cache_dir": tmp_path / "cache"}
        lookup = ops.EmbeddingOperator.from_file(path, unknown_value=0, **options)
        [(batch, _)] = LoaderBase(Dataset({"id": [7, 8]}), 2, transforms=[lookup])
        return batch["embeddings"].to_list()

    assert served() == [[2.0], [3.0]]
    set_vector(path, live_adds(path)[0], [0])
    assert served() == [[0.0], [3.0]]


def test_a_run_of_a_group_has_the_columns_of_the_table(tmp_path):
    old = {
        "id": pa.array(range(20), pa.int32()),
        "u": [{"a": id} for id in range(20)],
        "day": [1] * 20,
    }
    deltalake.write_deltalake(tmp_path, pa.table(old), partition_by="day")

    def change(fields):
        fields[0]["type"] = "long"
        fields[1]["type"]["fields"].append(fields[0] | {"name": "b"})

    tables.change_schema(tmp_path, change)
    source = contents_of(Dataset(tmp_path)).source
    for names in ["day", "u.a", "id"], ["u.b", "id"], ["day"]:
        assert source.take(0, names, np.array([3, 5])) == source.read(0, names).take([3, 5])


def test_files_that_cannot_be_matched_to_the_schema_are_refused(tmp_path):
    create(tmp_path / "ids", {"id": pa.int64()}, configuration={"delta.columnMapping.mode": "id"})
    add_file(tmp_path / "ids", "a.parquet", {"id": [1]})
    with pytest.raises(ValueError, match=r"a\.parquet has no field ids"):
        Dataset(tmp_path / "ids")
    add_file(create(tmp_path / "lists", {"id": pa.int64()}), "a.parquet", {"id": [[1]]})
    with pytest.raises(ValueError, match=r"'id' is int64, but .*a\.parquet stores it as list"):
        Dataset(tmp_path / "lists")


def test_a_table_that_needs_an_unknown_feature_is_refused(path):
    tables.change_schema(path, lambda _: None, ["someNewFeature"])
    with pytest.raises(ValueError, match="someNewFeature"):
        Dataset(path)


def test_versions_that_cannot_be_read_are_explained(path):
    with pytest.raises(ValueError, match=r"version 7 .* 0 to 1"):
        Dataset(path, version=7)
    with pytest.raises(ValueError, match="version= is for"):
        Dataset(path / "country=NZ", version=0)
    deltalake.DeltaTable(path).delete("id < 5")
    deltalake.DeltaTable(path).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(FileNotFoundError, match="vacuumed"):
        Dataset(path, version=0)


def test_without_the_extra_a_table_is_refused(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ValueError, match='pip install "deltalake'):
        Dataset(path)


def test_a_negative_version_is_refused_with_those_that_exist(path):
    with pytest.raises(ValueError, match=r"version -1 .* versions 0 to"):
        Dataset(path, version=-1)


NINE = datetime.datetime(2024, 3, 1, 9)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (NINE, "2024-03-01 09:00:00.000000"),
        (NINE.replace(tzinfo=datetime.UTC), "2024-03-01 09:00:00"),
        (NINE.replace(tzinfo=datetime.UTC), "2024-03-01T09:00:00.000000Z"),
        (NINE.date(), "2024-03-01"),
        (Decimal("1.10"), "1.10"),
        (1e20, "1.0E20"),
        (np.nan, "NaN"),
    ],
)
def test_a_workflow_that_took_a_partition_as_text_keeps_its_codes(tmp_path, value, text):
    path = create(tmp_path, pa.table({"id": [0], "k": [value]}).schema, partition_by=["k"])
    add_file(path, f"k={text}/a.parquet", pa.table({"id": [1]}), {"k": text})
    workflow = Workflow(["k"] >> ops.Categorify()).fit({"k": [text]})
    with pytest.raises(ValueError, match=r"other values. Read it with dtypes=\{'k': str\}"):
        workflow.transform(Dataset(path))
    as_text = Dataset(path, dtypes={"k": str}, filters=[("k", "=", text)])
    assert read(as_text) == {"id": [1], "k": [text]}
    assert read(workflow.transform(as_text)) == read(workflow.transform(Dataset({"k": [text]})))
    add_file(path, "k=2000-01-01/b.parquet", pa.table({"id": [2]}), {"k": text})
    with pytest.raises(ValueError, match=r"folder k=2000-01-01 where its log says.*dtypes="):
        Dataset(path, dtypes={"k": str})
