import datetime
import pickle

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, ListColumn, LoaderBase
from merlin.loader.dataset.dataset import contents_of
from tests.dataset.reading import read


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


def test_groups_are_views_whatever_the_chunks_and_columns():
    values = np.arange(70_000)
    table = pa.table({"a": values, "b": pa.chunked_array([values[:5], values[5:]])})
    for dataset in Dataset(table), Dataset(table, columns="a"):
        reader = contents_of(dataset).reader(dataset.schema)
        assert reader.group_rows == [65_536, 4_464]
        assert np.shares_memory(reader.read(1)["a"].values, values)


@pytest.mark.parametrize("cache", [None, "memory"])
def test_writing_to_a_batch_changes_neither_the_frame_nor_the_next_epoch(pd, cache):
    frame = pd.DataFrame({"x": range(5)})
    loader = LoaderBase(Dataset(frame, cache=cache), 5)
    for _ in range(2):
        for features, _ in loader:
            assert features["x"].to_list() == frame["x"].tolist() == list(range(5))
            features["x"].values[:] = -1


def test_wide_rows_make_smaller_groups():
    dataset = Dataset({"id": np.arange(5_000), "x": np.zeros((5_000, 8_192), "u1")}, columns="id")
    assert contents_of(dataset).reader(dataset.schema).group_rows == [2_048, 2_048, 904]


def test_a_dict_takes_arrays_of_any_kind():
    grid = np.arange(12).reshape(2, 3, 2)
    columns = {
        "grid": grid[:, ::-1],
        "swapped": np.array([1, 2], ">i4"),
        "masked": np.ma.array([1, 2], mask=[False, True]),
        "words": np.array([["a"], ["bc"]]),
        "huge": [[2**64 - 1], [0]],
        "column": ListColumn([1, 2], [0, 0, 2], [True, False]),
        "flat__values": np.array([1, 2, 3]),
        "flat__offsets": np.array([0, 1, 3]),
    }
    dataset = Dataset(columns)
    assert dataset.schema["grid"].shape == (None, 3, 2)
    assert read(dataset) == {
        "grid": grid[:, ::-1].tolist(),
        "swapped": [1, 2],
        "masked": [1, None],
        "words": [["a"], ["bc"]],
        "huge": [[2**64 - 1], [0]],
        "column": [[], [1, None]],
        "flat": [[1], [2, 3]],
    }


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"a": [1], "b": [1, 2]}, "'a' has 1, 'b' has 2"),
        ({"a": 1}, "array or a list"),
        (3, "got a int"),
        ([], "empty"),
    ],
)
def test_what_is_not_a_table_is_refused(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dataset(source)


def test_a_pandas_frame_keeps_its_types(pd):
    columns = {
        "id": pd.array([2**60 + 1, None], "Int64"),
        "kind": pd.Categorical(["b", "a"]),
        "list": [np.array([1, 2], "i4"), np.array([], "i4")],
        "steps": [np.ones((1, 2)), np.zeros((2, 2))],
        "sparse": pd.arrays.SparseArray([0, 3]),
        7: [0.5, np.nan],
    }
    assert read(Dataset(pd.DataFrame(columns, index=[9, 4]))) == {
        "id": [2**60 + 1, None],
        "kind": ["b", "a"],
        "list": [[1, 2], []],
        "steps": [[[1, 1]], [[0, 0], [0, 0]]],
        "sparse": [0, 3],
        "7": [0.5, None],
    }


def test_only_a_named_index_is_a_column(pd, tmp_path):
    frame = pd.DataFrame({"x": [1, 2, 3]}, index=[9, 4, 5])
    frame.to_parquet(tmp_path / "a.parquet")
    assert read(Dataset(tmp_path / "a.parquet")) == {"x": [1, 2, 3]}
    assert read(Dataset(frame.rename_axis("user"))) == {"x": [1, 2, 3], "user": [9, 4, 5]}


def test_an_empty_frame_has_a_schema_and_no_rows(pd):
    assert read(Dataset(pd.DataFrame({"x": np.array([], "f4")}))) == {"x": []}
    assert Dataset(pd.DataFrame()).num_rows == 0


def test_a_column_of_mixed_objects_can_be_left_out(pd):
    frame = pd.DataFrame({"id": [1, 2], "mixed": [1, "a"]})
    with pytest.raises(ValueError, match=r"'mixed' cannot be read.*columns="):
        Dataset(frame)
    assert read(Dataset(frame, columns="id")) == {"id": [1, 2]}


COLUMNS = {"id": [0, 1, 2], "words": [["a"], [], ["b", "c"]], "s": [{"x": 0.5}] * 3}
FLAT = {"id": [0, 1, 2], "words": COLUMNS["words"], "s.x": [0.5] * 3}


def test_anything_that_streams_arrow_is_read():
    assert read(Dataset(pa.table(COLUMNS).to_reader())) == FLAT
    assert read(Dataset(pa.record_batch(COLUMNS))) == FLAT


@pytest.mark.heavy
def test_polars_frames_are_read(tmp_path):
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame(COLUMNS).with_columns(kind=polars.lit("k").cast(polars.Categorical))
    frame.write_ipc(tmp_path / "a.arrow")
    for source in frame, frame.lazy(), tmp_path / "a.arrow":
        assert read(Dataset(source)) == FLAT | {"kind": ["k"] * 3}
        assert read(Dataset(source, filters=[("id", ">", 1)]))["words"] == [["b", "c"]]


@pytest.mark.heavy
def test_hugging_face_data_sets_are_read_in_their_own_order(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict(COLUMNS)
    rows.save_to_disk(tmp_path)
    assert read(Dataset(rows)) == read(Dataset(tmp_path)) == FLAT
    chosen = pickle.loads(pickle.dumps(Dataset(rows.select([2, 0]).with_format("numpy"))))
    assert read(chosen)["id"] == [2, 0]
    assert read(Dataset(rows.filter(lambda row: False)))["id"] == []
    with pytest.raises(TypeError, match="Choose one of the splits"):
        Dataset(datasets.DatasetDict(train=rows))
    with pytest.raises(TypeError, match="no length"):
        Dataset(rows.to_iterable_dataset())


def test_tables_from_an_iterator_keep_their_order():
    assert read(Dataset(iter(pa.table({"a": [3, 1, 2]}).to_batches(1)))) == {"a": [3, 1, 2]}


@pytest.mark.parametrize("values", [{0: 5, 1: 6}, {5, 6}])
def test_keys_are_not_taken_for_values(values):
    with pytest.raises(TypeError, match="'a' must be an array or a list"):
        Dataset({"a": values})


def test_times_after_a_date_are_not_cut_to_days():
    with pytest.raises(ValueError, match="dates and times are mixed"):
        Dataset({"at": [datetime.date(2024, 1, 1), datetime.datetime(2024, 1, 1, 5)]})


def test_a_series_is_refused_with_a_remedy(pd):
    with pytest.raises(TypeError, match="to_frame"):
        Dataset(pd.Series([1]))


@pytest.mark.heavy
def test_polars_types_that_arrow_lacks_spoil_only_their_own_column():
    pl = pytest.importorskip("polars")
    objects = pl.Series([object()], dtype=pl.Object)
    frame = pl.DataFrame({"a": [1], "wide": pl.Series([1], dtype=pl.Int128), "objects": objects})
    assert read(Dataset(frame, columns="a")) == {"a": [1]}
    for name in "wide", "objects":
        with pytest.raises(ValueError, match=f"'{name}' cannot be read"):
            Dataset(frame, columns=name)


@pytest.mark.heavy
def test_what_hugging_face_does_on_the_side_is_not_taken_for_data(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"a": [1, 2]}).save_to_disk(tmp_path)
    saved = datasets.load_from_disk(tmp_path)
    saved.map(lambda row: {"a": row["a"] + 10})
    assert read(Dataset(tmp_path)) == {"a": [1, 2]}
    assert read(Dataset(tmp_path / "cache-*.arrow")) == {"a": [11, 12]}

    def transform(rows):
        return {"a": [value + 1 for value in rows["a"]]}

    rows = saved.with_transform(transform)
    with pytest.raises(ValueError, match="has a transform"):
        Dataset(rows)
    assert read(Dataset(rows.with_format(None))) == {"a": [1, 2]}
    assert read(Dataset(rows.with_format(None).map(transform, batched=True))) == {"a": [2, 3]}
