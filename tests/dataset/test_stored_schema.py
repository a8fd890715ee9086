"""The schema that is stored with files is found however they are opened."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import ColumnSchema, Dataset, Schema, Tags
from merlin.loader.schema.schema import target_names
from tests.dataset.reading import notes, read, write

ROWS = {"a": [1.0, 2.0], "y": [0.0, 1.0]}
SCHEMA = Schema(["a", ColumnSchema("y", Tags.TARGET)])


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def roles(*arguments, **options):
    schema = Dataset(*arguments, **options).schema
    return schema.excluding_by_tag(Tags.TARGET).column_names, target_names(schema)


@pytest.fixture(params=["ours", "only the files", "only the schema file"])
def store(request, tmp_path):
    """Writes a folder in one of the ways that keep a schema."""

    def store(folder, targets="y"):
        dataset = Dataset(ROWS, targets=targets)
        if request.param == "only the schema file":
            dataset.schema.save(write(tmp_path / folder / "part-00000.parquet", ROWS).parent)
            return
        dataset.to_parquet(folder)
        if request.param == "only the files":
            shutil.rmtree(tmp_path / folder / ".merlin")

    return store


@pytest.mark.parametrize(
    "source", ["all", ["all/day1", "all/day2"], "all/day*", "all/*/*.parquet", "all/day1"]
)
def test_the_schemas_of_several_folders_apply(store, source):
    store("all/day1"), store("all/day2")
    assert roles(source) == (["a"], ["y"])


def test_folders_that_are_partitions_keep_that_column(store):
    store("all/day=1"), store("all/day=2")
    assert roles("all") == (["a", "day"], ["y"])


def test_a_folder_without_a_schema_takes_that_of_the_others(store, tmp_path):
    write(tmp_path / "all" / "day1" / "a.parquet", ROWS)
    store("all/day2")
    assert roles("all") == (["a"], ["y"])


def test_folders_whose_targets_differ_need_a_choice(store):
    store("all/day1"), store("all/day2", "a")
    with pytest.raises(ValueError, match=r"day1.* \['y'\], but that of .*day2.* \['a'\].*targets="):
        Dataset("all")
    assert roles("all", targets="y") == ([], ["y"])
    assert roles("all", schema=SCHEMA) == (["a"], ["y"])


def test_folders_whose_columns_differ_need_a_choice(tmp_path):
    for day, names in (1, ["a", "y"]), (2, ["y"]):
        SCHEMA[names].save(write(tmp_path / "all" / f"day{day}" / "a.parquet", ROWS).parent)
    with pytest.raises(ValueError, match=r"only one has \['a'\].*columns="):
        Dataset("all")
    assert roles("all", columns=["a", "y"]) == (["a"], ["y"])


@pytest.mark.parametrize("source", ["hive/day=1", "hive/day=1/h=2", "hive/day=1/h=2/a.parquet"])
def test_a_partition_has_the_schema_of_its_table(source, tmp_path):
    write(tmp_path / "hive/day=1/h=2/a.parquet", ROWS | {"secret": [3, 4]})
    (SCHEMA + Schema(["day"])).save("hive")
    assert roles(source) == (["a"], ["y"])


def test_a_single_file_keeps_the_schema_and_the_splits():
    dataset = Dataset({"v": [[1, 2]] * 999, "user": range(999), "y": [0] * 999}, targets="y")
    dataset.schema["v"] = dataset.schema["v"].with_shape((None, 2)).with_tags("mine")
    part = dataset.split([0.8, 0.2], by="user")[0]
    for path in "one.parquet", "folder":
        for written in part.to_parquet(path), Dataset(path):
            assert list(written.schema) == list(dataset.schema)
            again, expected = (one.split([0.8, 0.2], by="user")[1] for one in (written, part))
            assert read(again, 999) == read(expected, 999)


def test_a_single_file_hides_what_its_source_hid(tmp_path):
    SCHEMA.save(write(tmp_path / "in" / "a.parquet", ROWS | {"secret": [3, 4]}).parent)
    Dataset("in").to_parquet("one.parquet")
    assert roles("one.parquet") == (["a"], ["y"])
    assert read(Dataset("one.parquet", columns="secret")) == {"secret": [3, 4]}


def test_the_last_rows_are_known_as_such_when_reopened(tmp_path):
    pytest.importorskip("duckdb")
    log = Dataset({"user": [1, 1], "item": [7, 8], "time": [1, 2]}, cache_dir=tmp_path / "cache")
    log.split_last(1, "user", "time")[1].to_parquet("last.parquet")
    with pytest.raises(ValueError, match="events="):
        Dataset("last.parquet").with_history("item", "user", "time", 3)


def test_metadata_that_another_tool_copied_hides_no_new_column():
    Dataset(ROWS, targets="y").to_parquet("one.parquet")
    table = pq.read_table("one.parquet").drop_columns("a").append_column("b", pa.array([5, 6]))
    pq.write_table(table, "other.parquet")
    assert roles("other.parquet") == (["b"], ["y"])


def test_a_schema_that_was_changed_is_written_in_place_of_the_old():
    dataset = Dataset(ROWS, targets="y").to_parquet("one.parquet")
    dataset.schema = Schema(["a", "y"])
    dataset.to_parquet("two.parquet")
    assert roles("two.parquet") == (["a", "y"], [])


def test_a_schema_file_prevails_but_takes_no_single_files_target_away():
    Dataset(ROWS, targets="y").to_parquet("folder")
    Dataset(ROWS, targets="y").to_parquet("single/one.parquet")
    for folder in "folder", "single":
        Schema([ColumnSchema("a", "mine"), SCHEMA["y"]]).save(folder)
        assert Dataset(folder).schema["a"].tags == {"mine"}
        Schema(["a", "y"]).save(folder)
    assert roles("folder") == (["a", "y"], [])
    with pytest.raises(ValueError, match=r"one\.parquet has \['y'\]"):
        Dataset("single/one.parquet")


@pytest.mark.parametrize(
    "content", ['{"feature": [', "", "{}", '{"feature": [], "merlinLoader": {"version": 99}}']
)
def test_a_schema_file_that_cannot_be_read_is_an_error(content, tmp_path):
    write(tmp_path / "out" / "a.parquet", ROWS)
    (tmp_path / "out" / ".merlin").mkdir()
    (tmp_path / "out" / ".merlin" / "schema.json").write_text(content)
    for source in "out", ".":
        with pytest.raises(ValueError, match=r"out/\.merlin/schema\.json") as error:
            Dataset(source)
        assert "schema= or targets=" in notes(error)
    assert roles("out", schema=SCHEMA) == (["a"], ["y"])
    with pytest.warns(UserWarning, match="read without it"):
        assert roles("out", targets="y") == (["a"], ["y"])


@pytest.mark.parametrize("content", ["{", "[]", json.dumps({"version": 99})])
def test_metadata_that_cannot_be_read_names_its_file(content):
    table = pa.table(ROWS).replace_schema_metadata({"merlin_loader": content})
    pq.write_table(table, "one.parquet")
    with pytest.raises(ValueError, match=r"'merlin_loader' metadata of .*one\.parquet"):
        Dataset("one.parquet")


def test_a_schema_file_for_other_data_is_an_error(tmp_path):
    Schema(["y", "gone"]).save(write(tmp_path / "out" / "a.parquet", ROWS).parent)
    with pytest.raises(ValueError, match=r"names \['gone'\].*leaves out \['a'\].*columns="):
        Dataset("out")
    assert roles("out", columns=["a", "y"]) == (["a", "y"], [])


@pytest.mark.parametrize("path", ["one.parquet", "folder"])
def test_times_are_read_back_in_their_unit(path):
    kinds = {"at": pa.timestamp("s", "UTC"), "clock": pa.time32("s"), "span": pa.duration("s")}
    columns = {name: pa.array([5, 6], kind) for name, kind in kinds.items()}
    columns["day"] = pa.array([0, 86_400_000], pa.date64())
    columns["lists"] = pa.array([[5], []], pa.list_(pa.timestamp("s")))
    dataset = Dataset(pa.table(columns))
    for written in dataset.to_parquet(path), Dataset(path), Dataset(path).to_parquet("again"):
        assert read(written) == read(dataset)
        assert written.schema == dataset.schema
    assert read(Dataset(path, dtypes={"at": "datetime64[ms]"}))["at"] == [5000, 6000]
    assert read(Dataset(path, filters=[("at", ">", np.datetime64(5, "s"))]))["at"] == [6]


def test_seconds_beside_milliseconds_are_milliseconds(tmp_path):
    Dataset({"at": np.array([5], "M8[s]")}).to_parquet("all/a.parquet")
    write(tmp_path / "all" / "b.parquet", {"at": np.array([5], "M8[ms]")})
    assert read(Dataset("all")) == {"at": [5000, 5]}


def test_metadata_of_version_1_keeps_its_meaning():
    stored = """{"version": 1, "columns": ["y", "at", "user"], "omitted": ["secret"],
        "schema": {"feature": [{"name": "y", "annotation": {"tag": ["target"]}}]},
        "single_file": true, "time_units": {"at": "s"}, "key_splits": [[["user"], 0]],
        "last_rows": false}"""
    columns = {"user": range(99), "secret": range(99), "y": [0] * 99}
    table = pa.table(columns | {"at": np.full(99, 5000, "M8[ms]")})
    pq.write_table(table.replace_schema_metadata({"merlin_loader": stored}), "one.parquet")
    assert roles("one.parquet") == (["at", "user"], ["y"])
    second = Dataset(table).split([1], by="user")[0].split([0.5, 0.5], by="user")[0]
    found = read(Dataset("one.parquet").split([0.5, 0.5], by="user")[0])
    assert (found["user"], set(found["at"])) == (read(second)["user"], {5})
