import os
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSchema, Dataset, Schema, Tags
from merlin.loader.dataset.dataset import contents_of
from tests.dataset.reading import ids, read, write

COLUMNS = {"id": range(10), "x": [[0.5, 1.5]] * 10, "y": [1] * 10}


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "data" / "a.parquet", COLUMNS, row_group_size=4)


def targets_of(dataset):
    return dataset.schema.select_by_tag(Tags.TARGET).column_names


def test_columns_choose_the_order_and_targets_are_always_read(path):
    dataset = Dataset(path, columns=["x", "id"], targets="y", cpu=True, part_size="1GB")
    assert list(read(dataset)) == ["x", "id", "y"]
    assert (targets_of(dataset), dataset.num_rows, dataset.npartitions) == (["y"], 10, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"columns": ["ix"]},
        {"targets": "ix"},
        {"dtypes": {"ix": int}},
        {"fill_null": {"ix": 0}},
        {"schema": Schema(["ix"])},
    ],
)
def test_an_unknown_column_is_an_error(path, options):
    with pytest.raises(ValueError, match="no column 'ix'"):
        Dataset(path, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"engine": "avro"},
        {"cache": True},
        {"sep": ";"},
        {"header": False},
        {"dtypes": "f4"},
        {"dtypes": {"x": "?!"}},
        {"schema": 3},
        {"fill_null": [0]},
    ],
)
def test_a_bad_argument_is_named(path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Dataset(path, **options)


def test_an_edited_schema_is_followed_and_completed(path):
    dataset = Dataset(path)
    dataset.schema = Schema([ColumnSchema("y", dtype="int8"), "x"])
    schema = contents_of(dataset).reader(dataset.schema).schema
    assert [(one.dtype, one.shape) for one in schema] == [("i1", (None,)), ("f8", (None, None))]
    assert read(dataset) == {"y": COLUMNS["y"], "x": COLUMNS["x"]}


def test_no_column_need_be_read(path):
    assert read(Dataset(path, columns=[])) == {}


def test_a_derived_data_set_has_its_own_schema(path):
    dataset = Dataset(path)
    dataset.head(2).schema["y"] = ColumnSchema("y", tags=Tags.TARGET)
    assert targets_of(dataset) == []


def test_a_schema_beside_the_data_selects_and_tags_but_changes_no_value(path):
    stale = [
        ColumnSchema("y", Tags.TARGET, dtype="float32"),
        ColumnSchema("x", dtype="int8", shape=(None, 3)),
        ColumnSchema("id"),
        ColumnSchema("gone"),
    ]
    Schema(stale).save(path.parent)
    for location in path, path.parent:
        dataset = Dataset(location)
        assert repr(read(dataset)) == repr({name: [*COLUMNS[name]] for name in ("y", "x", "id")})
        assert targets_of(dataset) == ["y"]
    assert targets_of(Dataset(path, targets="id")) == ["id"]
    Schema(stale[:2]).save(path.parent)
    assert Dataset(path).schema.column_names == ["y", "x"]


def test_a_schema_beside_the_data_makes_lists_dense(path):
    Schema([ColumnSchema("x", shape=(None, 2))]).save(path.parent)
    assert Dataset(path).schema["x"].shape == (None, 2)


def test_a_schema_can_be_given_as_a_path(path, tmp_path):
    Schema([ColumnSchema("id", dtype="int16")]).save(tmp_path / "mine.json")
    schema = Dataset(path, schema=tmp_path / "mine.json").schema
    assert schema == Schema([ColumnSchema("id", dtype="int16")])


def test_the_cache_serves_every_reader_without_the_files(path):
    dataset = Dataset(path, cache="memory")
    expected, size = read(dataset), len(pickle.dumps(Dataset(path, cache="memory")))
    assert len(pickle.dumps(dataset)) < size + 80  # Less than the values of one column.
    first = contents_of(dataset).reader(dataset.schema).read(1)["x"]
    path.unlink()
    assert contents_of(dataset).reader(dataset.schema.select_by_name("x")).read(1)["x"] is first
    assert contents_of(dataset).reader(dataset.schema).read(2)["id"].to_list() == expected["id"][8:]


def test_the_cache_keeps_types_and_subsets_apart(path):
    dataset = Dataset(path, cache="memory")
    read(dataset)
    assert ids(dataset.head(3)) == [0, 1, 2]
    dataset.schema["id"] = ColumnSchema("id", dtype=str)
    assert ids(dataset) == list("0123456789")


def test_a_pickled_data_set_reads_the_same(path):
    dataset = Dataset(path, filters=[("id", ">", 0)]).split([0.5, 0.5])[0].head(3)
    expected = read(dataset)
    copy = pickle.loads(pickle.dumps(dataset))
    assert (read(copy), contents_of(copy).fingerprint()) == (
        expected,
        contents_of(dataset).fingerprint(),
    )


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_beside_its_parent(path):
    dataset = Dataset(path)
    expected = read(dataset)
    if (child := os.fork()) == 0:
        try:
            os._exit(int(any(read(dataset) != expected for _ in range(20))))
        finally:
            os._exit(2)
    assert all(read(dataset) == expected for _ in range(20))
    assert os.waitpid(child, 0)[1] == 0


def test_the_fingerprint_survives_a_move_and_a_choice_of_columns(path, tmp_path):
    moved = shutil.copytree(path.parent, tmp_path / "moved", copy_function=shutil.copy)
    assert (
        contents_of(Dataset(moved, columns="x")).fingerprint()
        == contents_of(Dataset(path)).fingerprint()
    )


def test_the_fingerprint_tells_rows_apart(path, tmp_path):
    dataset = Dataset(path)
    datasets = [
        dataset,
        dataset.head(9),
        *dataset.split([0.5, 0.5]),
        *dataset.split([0.5, 0.5], seed=1),
        Dataset(path, filters=[("id", "=", 1)]),
        Dataset(path, filters=[("id", "=", 2)]),
        Dataset(write(tmp_path / "b.parquet", COLUMNS, row_group_size=5)),
        Dataset(write(tmp_path / "c.parquet", COLUMNS | {"id": range(1, 11)}, row_group_size=4)),
        *(Dataset({"x": values}) for values in ([1, 2], [2, 1], ["a", "b"], ["a", "c"])),
    ]
    assert len({contents_of(one).fingerprint() for one in datasets}) == len(datasets)


def test_the_fingerprint_is_the_same_in_every_release(path):
    subset = Dataset(path, filters=[("id", "in", {1, 5, 6})]).split([0.5, 0.5])[0].head(1)
    memory = Dataset({"id": np.arange(9), "s": list("abcdefghi"), "f": np.ones(9)})
    assert [contents_of(one).fingerprint() for one in (Dataset(path), subset, memory)] == [
        "195cc06a2f42689e",
        "b9919dc78d98a4cb",
        "98e4c07d6f604684",
    ]


@pytest.mark.parametrize("stored", [True, False])
def test_row_bytes_sees_through_encodings(tmp_path, stored):
    table = pa.table(
        {
            "text": pa.array(["x" * 500] * 2000).dictionary_encode(),
            "list": [[1] * 100] * 2000,
            "n": np.zeros(2000, "i2"),
        }
    )
    dataset = Dataset(write(tmp_path / "a.parquet", table) if stored else table)
    sizes = [contents_of(dataset).reader(Schema([name])).row_bytes for name in table.column_names]
    assert sizes == [508, 808, 2]


def test_filters_compare_in_the_declared_type_however_it_was_declared():
    rows, small = {"id": ["9", "10", "11"]}, [("id", "<", 11)]
    declared, edited = Schema([ColumnSchema("id", dtype="int64")]), Dataset(rows)
    edited.schema["id"] = declared["id"]
    for dataset in (
        Dataset(rows, dtypes={"id": "int64"}, filters=small),
        Dataset(rows, schema=declared, filters=small),
        edited.filter(small),
    ):
        assert read(dataset) == {"id": [9, 10]}


def test_a_target_that_gives_way_is_left_out_unless_it_is_named(tmp_path):
    both = Dataset({"a": [1], "click": [0], "buy": [1]}, targets=["click", "buy"])
    both.to_parquet(tmp_path / "out")
    for source, options in (
        (tmp_path / "out", {}),
        ([both], {}),
        ({"a": [1], "click": [0], "buy": [1]}, {"schema": both.schema}),
    ):
        assert Dataset(source, targets="buy", **options).schema.column_names == ["a", "buy"]
        named = Dataset(source, columns=["a", "click"], targets="buy", **options)
        assert (named.schema.column_names, targets_of(named)) == (["a", "click", "buy"], ["buy"])


def test_the_head_shows_its_rows():
    at = np.array(["2024-01-02", "2024-01-03", "2024-01-04"], "M8[D]")
    dataset = Dataset(
        {"a": [0.1, None, 3], "h": [[1, 2], [], [3]], "s": ["x\n", "y" * 50, ""], "at": at}
    )
    assert repr(dataset) == "Dataset(3 rows, columns ['a', 'h', 's', 'at'])"
    assert [line.split() for line in repr(dataset.head(2)).splitlines()[1:]] == [
        ["a", "h", "s", "at"],
        ["0.1", "[1,", "2]", r"'x\n'", "'2024-01-02'"],
        ["None", "[]", "'" + "y" * 28 + "...", "'2024-01-03'"],
    ]
    assert repr(Dataset({"a": range(99)}).head(50)).splitlines()[-2:] == ["19", "..."]
    assert repr(dataset.head(0)).count("\n") == 0
